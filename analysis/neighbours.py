"""What the examples near an example say about it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_LANDMARKS = 512
_AT_ONCE = 2**22  # Distances.


def nearest(queries: Tensor, known: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The distances to the `k` nearest `known` rows, and their places, as (query, k)."""
    centre = known.mean(0)
    queries, known = queries - centre, known - centre
    squares, found = known.square().sum(1), []
    for some in queries.split(max(64, _AT_ONCE // len(known))):
        places = torch.addmm(squares, some, known.T, alpha=-2).topk(k, largest=False).indices
        # The product above rounds a distance of zero badly, so the few are measured again.
        distances, order = (known[places] - some[:, None]).norm(dim=2).sort(1)
        found.append((distances, places.gather(1, order)))
    distances, places = (torch.cat(parts) for parts in zip(*found, strict=True))
    return distances, places


def standardised(rows: Tensor) -> Tensor:
    """A unit that hardly varies is not blown up to the size of the others."""
    spread, mean = torch.std_mean(rows, 0)
    return (rows - mean) / (spread + spread.mean() / 10).clamp_min(1e-30)


def similarities(rows: Tensor) -> Tensor:
    """A Gaussian kernel between each row and the first few, which should be a random sample."""
    rows = rows - rows.mean(0)
    rows /= rows.square().sum(1).mean().sqrt().clamp_min(1e-30)
    kernel = torch.cdist(rows, rows[:_LANDMARKS]).square_().neg_().exp_()
    kernel -= kernel.mean(0)
    kernel /= (kernel.norm(dim=1).square().mean() / kernel.shape[1]).sqrt().clamp_min(1e-30)
    return pad(kernel, (0, 1), value=3.0)  # The constant is large, so that it is hardly penalised.


def left_out(design: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """A ridge regression's prediction for each row, had it been fitted without it; and the weights.

    That is (fit − h target) / (1 − h), where h is the row's leverage.
    """
    gram = (design.T @ design).double()
    gram.diagonal().add_(penalty * len(design))
    shares = design @ torch.linalg.inv(gram).to(design.dtype)
    leverage, weights = (shares * design).sum(1, keepdim=True), shares.T @ targets
    return (design @ weights).addcmul_(leverage, targets, value=-1).div_(1 - leverage), weights
