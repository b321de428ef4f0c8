"""The classes' shares among some inputs: put them back as usual, or tell how they have moved.

Logits are (example, class) or (model, example, class), in float64 on the CPU.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_DRAWS = 20
_MOST_DIRECTIONS = 32


def of_votes(logits: Tensor) -> Tensor:
    votes = logits.argmax(-1).flatten()
    return votes.bincount(minlength=logits.shape[-1]).double() / len(votes)


def balanced_votes(logits: Tensor, shares: Tensor) -> Tensor:
    """Each example's class, once a bias for each class gives the votes these shares.

    That is the assignment with the highest sum of logits, by Sinkhorn's iteration as it cools.
    """
    scores = logits - logits.mean(0)
    scores = scores / scores.std().clamp_min(1e-300)
    for temperature in [0.3] * 15 + [0.1] * 15 + [0.03] * 15:
        found = (scores / temperature).softmax(1).mean(0)
        scores += temperature * ((shares + 1e-9) / (found + 1e-9)).log()
    return scores.argmax(1)


def explaining(known: Tensor, y: Tensor, new: Tensor, source: torch.Generator) -> Tensor | None:
    """Weights for the labelled examples, by class, under which their logits are like the new ones.

    The shares come from the confusion matrix (Lipton et al. 2018). They explain the new logits if
    the models' agreement, and the logits' mean and covariance, then differ only as much as between
    samples. If not, this is None.
    """
    from scipy.optimize import nnls

    members = one_hot(y.unique(return_inverse=True)[1]).double()
    members /= members.sum(0)
    confusion = torch.stack([of_votes(known[:, own > 0]) for own in members.T], dim=1)
    weights = members @ torch.from_numpy(nnls(confusion.numpy(), of_votes(new).numpy())[0])
    if not weights.any():
        return None
    weights /= weights.sum()
    effective = round(1 / weights.square().sum().item())
    before, after = _agreement(known), _agreement(new)
    variance = weights @ (before - weights @ before).square() / effective + after.var() / len(after)
    if abs(weights @ before - after.mean()) > 2.5 * variance.sqrt() + 1e-9:
        return None
    before, after = known.mean(0), new.mean(0)
    centre = weights @ before
    directions = torch.linalg.eigh(before.T.cov())[1][:, -_MOST_DIRECTIONS:]
    scale = (weights @ (before - centre).square()).sum().sqrt().clamp_min(1e-300)
    before, after = ((z - centre) @ directions / scale for z in (before, after))

    def resampled(n: int) -> Tensor:
        return _moments(before[weights.multinomial(n, replacement=True, generator=source)])

    by_chance = [(resampled(effective) - resampled(len(after))).norm() for _ in range(_DRAWS)]
    distance = (_moments(before, weights) - _moments(after)).norm()
    return weights if distance <= max(by_chance) else None


def _agreement(logits: Tensor) -> Tensor:
    """For each example, the share of the models that vote with the majority."""
    votes = logits.argmax(2)
    return (votes == votes.mode(0).values).double().mean(0)


def _moments(z: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = z.new_full((len(z),), 1 / len(z)) if weights is None else weights
    return torch.cat([weights @ z, ((z.T * weights) @ z).flatten()])
