"""A two-sample test: could two sets of examples have come from one source?"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis import probing
from analysis.runtime import CPU

Views = dict[str, Tensor]  # Each is (example, column).

_WIDTH = 251  # Columns kept of each view. A prime, so that folding follows no image's rows.
_MOST_EXAMPLES = 4000
_DRAWS = 200


def views(model: nn.Module, inputs: Any, logits: Tensor) -> Views:
    """The inputs, the model's last features, and all models' `logits`.

    The outputs alone would not do: they can look as before on inputs of quite another kind.
    """
    real = probing.real_positions(model, inputs)
    found = {"inputs": torch.cat([_columns(x, real) for x in probing.tensors_in(inputs)], dim=1)}
    features = probing.traced(model, inputs)[1].received
    if features is not None and features.shape[:-1] == logits.shape[1:2]:
        found["features"] = _folded(features)
    votes, confidence = logits.argmax(2), logits.softmax(2).amax(2).mean(0)
    agreement = (votes == votes.mode(0).values).double().mean(0)
    found["outputs"] = _folded(logits.mean(0))
    found["confidence"] = torch.stack([agreement, confidence], dim=1)
    return {name: view.float().cpu().nan_to_num(0, 0, 0) for name, view in found.items()}


def differing(first: Views, weights: Tensor, second: Views, source: torch.Generator) -> list[str]:
    """The views in which the weighted `first` and the `second` differ more than by chance.

    It compares the mean and the spread of each column. Neither the largest difference nor their
    sum of squares may be beyond those between samples of both sets together.
    """
    rows = weights.nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=source, device=CPU)[:_MOST_EXAMPLES]]
    others = torch.randperm(len(second["inputs"]), generator=source, device=CPU)[:_MOST_EXAMPLES]
    weights = (weights[rows] / weights[rows].sum()).float()
    m, n = round(1 / weights.square().sum().item()), len(others)
    pooled = torch.cat([m * weights, weights.new_ones(n)]) / (m + n)

    def resampled(size: int) -> Tensor:
        drawn = pooled.multinomial(size, replacement=True, generator=source)
        return drawn.bincount(minlength=len(pooled)) / size

    observed = torch.cat([weights, weights.new_full((n,), -1 / n)])
    contrasts = torch.stack([observed, *(resampled(m) - resampled(n) for _ in range(_DRAWS))])

    def differs(name: str) -> bool:
        z = _standardised(torch.cat([first[name][rows], second[name][others]]), pooled)
        differences = contrasts @ torch.cat([z, _standardised(z.abs(), pooled)], dim=1)
        sizes = torch.stack([differences.abs().amax(1), differences.norm(dim=1)])
        return bool((sizes[:, 0] > sizes[:, 1:].amax(1)).any())

    return [*filter(differs, first)]


def _standardised(columns: Tensor, weights: Tensor) -> Tensor:
    centred = columns - columns[0]  # A constant column becomes exactly 0.
    centred = centred - weights @ centred
    return centred / (weights @ centred.square()).sqrt().clamp_min(1e-20)


def _columns(part: Tensor, real: Tensor | None) -> Tensor:
    """Numbers as they are, and of tokens how often each occurs."""
    is_real = torch.ones_like(part, dtype=torch.bool)
    if real is not None and real.shape == part.shape[:2]:
        is_real = real.to(part.device).reshape(*real.shape, *[1] * (part.ndim - 2)).expand_as(part)
    if part.is_floating_point():
        return _folded(part.where(is_real, 0))
    tokens, counts = (x.reshape(len(part), -1) for x in (part.long() % _WIDTH, is_real.float()))
    return counts.new_zeros(len(part), _WIDTH).scatter_add(1, tokens, counts)


def _folded(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1)
    return pad(rows, (0, -rows.shape[1] % _WIDTH)).unflatten(1, (-1, _WIDTH)).sum(1)
