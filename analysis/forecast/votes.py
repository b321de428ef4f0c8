"""What classifiers' votes say once the shares of the classes are allowed for."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from analysis import neighbours
from analysis.forecast.sets import Seen


def among_models(known: Seen, y: Tensor, new: Seen) -> tuple[float, float]:
    """The accuracy that their agreement suggests, and the share of that agreement which is kept."""
    before, after = (_agreement(seen.logits, shares(known.logits)) for seen in (known, new))
    kept = after / max(before, 1e-9)
    return kept * (known.logits.argmax(2) == y).double().mean().item(), kept


def of_one_model(known: Seen, y: Tensor, new: Seen) -> tuple[float, float]:
    """As `among_models`, or the accuracy that its confidence suggests, if that is lower.

    Its agreement with the labels is taken to fall as that with a second opinion does. Both count
    only what is beyond chance, as Cohen's κ does.
    """
    old, fresh = known.logits[0], new.logits[0]
    assert known.opinion is not None and new.opinion is not None
    before = _beyond_chance(old, balanced_votes(known.opinion, shares(old)))
    after = _beyond_chance(fresh, balanced_votes(new.opinion, shares(fresh)))
    kept, chance = max(after, 0) / max(before, 1e-3), shares(fresh).square().sum().item()
    by_agreement = chance + (1 - chance) * kept * _beyond_chance(old, y)
    accuracy = (old.argmax(1) == y).double().mean().item()
    return min(by_agreement, accuracy - _lost_confidence(old, y, fresh)), kept


def shares(logits: Tensor) -> Tensor:
    """Each class's share of the votes."""
    votes = logits.argmax(-1).flatten()
    return votes.bincount(minlength=logits.shape[-1]).double() / len(votes)


def _beyond_chance(logits: Tensor, classes: Tensor) -> float:
    chance = shares(logits)[classes].mean().item()
    return ((logits.argmax(1) == classes).double().mean().item() - chance) / max(1 - chance, 1e-9)


def _lost_confidence(known: Tensor, y: Tensor, new: Tensor) -> float:
    """How far the calibrated probability of the votes falls, when they keep their usual shares.

    It is the transport cost of Lu et al. 2023, less that on the labelled examples.
    """
    temperatures = torch.logspace(-1, 1.5, 26, device=y.device).tolist()
    best = min(temperatures, key=lambda t: cross_entropy(known[:2000] / t, y[:2000]).item())
    votes = balanced_votes(new, shares(known))
    before = (known / best).softmax(1).amax(1)
    after = (new / best).softmax(1).gather(1, votes[:, None])
    return (before.mean() - after.mean()).item()


def with_second_opinion(known: Seen, y: Tensor, new: Seen) -> tuple[Seen, Seen]:
    """Both sets, with a kernel regression's scores. No labelled example helps to predict itself.

    It reads the inputs, since it then errs in its own way. If they tell it too little, as the
    pixels of photographs do, it reads the model's last features.
    """
    guessing = y.bincount().max() / len(y)
    bar = (guessing + (known.logits.argmax(2) == y).float().mean()) / 2
    scores, others = _fitted(known, y, new, "inputs")
    if (scores.argmax(1) == y).float().mean() < bar:
        del scores, others  # Each is as large as the logits.
        scores, others = _fitted(
            known, y, new, "features" if "features" in new.views else "outputs"
        )
    return known.with_opinion(scores), new.with_opinion(others)


def _fitted(known: Seen, y: Tensor, new: Seen, view: str) -> tuple[Tensor, Tensor]:
    views = known.views[view], new.views[view]
    design = neighbours.similarities(neighbours.standardised(torch.cat(views)))
    targets = torch.zeros_like(known.logits[0]).scatter_(1, y[:, None], 1)
    scores, weights = neighbours.left_out(design[: len(y)], targets, penalty=0.01)
    del targets
    return scores, design[len(y) :] @ weights


def _agreement(logits: Tensor, usual: Tensor) -> float:
    """How often one model's vote is another's balanced vote."""
    votes = logits.argmax(2)
    balanced = torch.stack([balanced_votes(own, usual) for own in logits])
    matches = (votes[:, None] == balanced).double().mean(2)
    return ((matches.sum() - matches.trace()) / (len(votes) * (len(votes) - 1))).item()


def balanced_votes(logits: Tensor, wanted: Tensor) -> Tensor:
    """Each example's class, once a bias for each class gives the votes the `wanted` shares.

    That is the assignment with the highest sum of logits, by Sinkhorn's iteration as it cools.
    """
    scores = logits - logits.mean(0)
    scores /= scores.std().clamp_min(1e-30)
    for temperature in [0.3] * 15 + [0.1] * 15 + [0.03] * 15:
        found = sum((some / temperature).softmax(1).sum(0) for some in scores.split(256))
        found = found / len(scores)
        scores += temperature * ((wanted + 1e-9) / (found + 1e-9)).log().to(scores)
    return scores.argmax(1)


def reweighting(known: Tensor, y: Tensor, right: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Weights for the labelled examples that give their classes the shares of the new inputs.

    The shares come from the confusion matrix (Lipton et al. 2018). The accuracy at those shares
    is linear in the votes, and the second result is each example's residual under that line. Its
    spread gives the sampling error, with that of the shares.
    """
    from scipy.optimize import nnls

    _, classes, counts = y.unique(return_inverse=True, return_counts=True)
    votes, each, width = known.argmax(2), 1 / counts[classes].double(), known.shape[2]
    cells = (classes * width + votes).flatten()
    confusion = cells.bincount(each.repeat(len(votes)) / len(votes), len(counts) * width)
    confusion = confusion.view(-1, width)
    weights = each * torch.from_numpy(nnls(confusion.T.numpy(), shares(new).numpy())[0])[classes]
    weights = weights / weights.sum() if weights.any() else weights + 1 / len(y)
    centred = right - weights @ right
    line = confusion.pinverse() @ classes.bincount(each * centred)
    return weights, centred - line[votes].mean(0)
