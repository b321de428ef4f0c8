"""The labels that are likeliest to be wrong, without training the model again. The method is ours.

A model that has memorised a wrong label no longer doubts it, but the example's neighbours do.
"""

from itertools import accumulate
from typing import Any

import xarray as xr
from scipy.stats import beta
from torch import Tensor
from torch.nn.functional import one_hot

from analysis.inspection import gallery
from analysis.inspection.scanning import Scan, scan
from analysis.inspection.subject import Subject, once
from analysis.neighbours import left_out, similarities, standardised

_FEWEST = 20  # Examples.
_PENALTY = 0.005
_LEAST_VOTE = 0.02  # So that no layer has a veto.
_PAGES = 8


def labels(subject: Subject) -> xr.Dataset:
    """The `suspicion` of each training label, from 0 to 1, and the label that is `likely` instead.

    Of the fifth of the examples whose neighbours agree most, `clear_errors` have another label.
    Where that share is clearly above zero, and hardly grows in the next fifth, it `is_noisy`.
    Without training examples, all this is of the test examples.
    """
    own = scan(subject, "train")
    suspicion, likely, noise = judged(subject, own)
    given, names = subject.named(own.examples.y), subject.named(likely)
    found = (
        own.table(suspicion=suspicion, label=given, likely=names).sortby("example").assign(noise)
    )
    rows = gallery.highest(suspicion, _PAGES * gallery.PAGE)
    remarks = [f"or {names[i]}?" if names[i] != given[i] else "seems right" for i in rows.tolist()]
    shown = gallery.shelf(subject, own, rows, "suspect labels", remarks)
    return found.merge(shown).assign_attrs(split=own.split, score_name=subject.score_name)


@once
def judged(subject: Subject, own: Scan) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Each label's suspicion, the likeliest label, and the evidence that some labels are wrong.

    The neighbours vote among the inputs and in each layer, by a kernel regression that leaves out
    the example's own label. The suspicion is 1 less the geometric mean of all votes for that
    label, with the model's own.
    """
    y, outputs = own.examples.y, own.outputs.float()
    if len(y) < _FEWEST:
        raise ValueError(f"It needs at least {_FEWEST} examples.")
    inputs = own.numbers(subject)
    views = [standardised(inputs) if subject.is_table else inputs, *map(standardised, own.layers)]
    if subject.data.targets:
        y = y.reshape(outputs.shape)
        centred = (left_out(similarities(view), y - y.mean(0), _PENALTY)[0] for view in views)
        likely = (outputs + y.mean(0) + sum(centred) / len(views)) / 2
        errors = ((y - likely) / y.std(0)).norm(dim=1)
        return errors / (errors + 3 * errors.median()).clamp_min(1e-30), likely, {}
    given = one_hot(y, outputs.shape[1]).float()
    each = (left_out(similarities(view), given, _PENALTY)[0] for view in views)
    votes = [*accumulate(vote.clamp(_LEAST_VOTE, 1).log() for vote in each)]
    together = (votes[-1] + outputs.log_softmax(1).clamp_min(-20)) / (len(views) + 1)
    suspicion, n = 1 - together.gather(1, y[:, None])[:, 0].exp(), len(subject.data.classes)
    # The deeper a layer, the more it knows of the classes, and of the wrong labels too.
    evidence = [_noise(subject, vote[:, :n], y) for vote in votes[1:-1] or votes[:1]]
    noise = max(evidence, key=lambda own: (own["is_noisy"], -own["clear_errors"]))
    return suspicion, together[:, :n].argmax(1), noise


def _noise(subject: Subject, votes: Tensor, y: Tensor) -> dict[str, Any]:
    """Hard examples become rarer as the vote gets clearer, but wrong labels stay as common."""
    top = votes.topk(2)
    order = (top.values[:, 0] - top.values[:, 1]).argsort(descending=True, stable=True)
    voted, y = top.indices[order, 0], y[order]
    clear, next_clear = (voted != y).float().tensor_split(5)[:2]
    found: dict[str, Any] = {"clear_errors": clear.mean().item(), "n_clear": len(clear)}
    is_noisy = clear.mean() < 0.25 and _is_level(clear, next_clear, least=0.015, doubt=0.05)
    # One class may have been given another's label, which lowers the votes for both.
    mixed = []
    are_others_clear = clear.mean() < 0.04 and next_clear.mean() < 0.1
    for label in voted.unique().tolist() if are_others_clear and not is_noisy else ():
        own = y[voted == label]
        if len(own) >= _FEWEST and (wrong := own[own != label]).numel():
            other = int(wrong.mode().values)
            first, second = (own == other).float().tensor_split(3)[:2]
            if _is_level(first, second, least=0.1, doubt=0.01 / votes.shape[1]):
                mixed.append((first.mean().item(), len(first), label, other))
    if mixed:
        found["clear_errors"], found["n_clear"], *pair = max(mixed)
        found["mixed"] = "pair", [subject.data.classes[label] for label in pair]
    return found | {"is_noisy": bool(is_noisy or mixed)}


def _is_level(first: Tensor, second: Tensor, least: float, doubt: float) -> bool:
    """Whether errors are surely commoner than `least` in the first part, and about as in both."""
    count, rate = first.sum().item(), first.mean().item()
    lowest = beta.ppf(doubt, count, len(first) - count + 1) if count else 0
    return bool(lowest > least and second.mean() < min(2 * rate, rate + 0.07))
