"""The accuracy of classifiers on inputs that have no labels. The method is ours."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import one_hot

from analysis import probing
from analysis.forecast import shares
from analysis.partition.decisions import classifier
from analysis.progress import progress
from analysis.runtime import generator, to_float64

# Both were set on noise, translation, contrast, blur, rotation, occlusion and brightness.
_LEAST_KEPT = 0.85  # Of the agreement. Below it, errors of over 10 points were no longer rare.
_UNSEEN = 2 / 3  # The error beyond sampling is this share of the estimated loss, and a point.
_WIDEST = 0.06  # Half of a sampling interval that leaves room for the method's own error.


def estimate_accuracy(
    models: Iterable[nn.Module],
    labelled: Any,
    unlabelled: Any,
    *,
    batch_size: int = 256,
    task: str | probing.Task | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """The models' mean `accuracy` on new inputs, from `low` to `high`, and whether it is `trusted`.

    `models` are two or more classifiers: an ensemble, or checkpoints of one run. `labelled` is
    held-out (x, y) like their training data. Shifted inputs make models fall for the same few
    classes, so they agree and are wrong. Each is therefore compared with the others' votes after
    those are balanced to the usual class shares. The estimate is the `labelled_accuracy` times the
    share of that agreement which is `kept`. If other class shares alone explain the new outputs, it
    is the labelled accuracy at those shares. The attribute `reason` says why it is trusted or not.
    Checkpoints that lie close together miss more of a shift than an ensemble does.
    """
    members = _members(models)
    known, labels, tasks = _logits(members, labelled, batch_size, task, "labelled")
    new = _logits(members, unlabelled, batch_size, tasks, "unlabelled")[0]
    y, votes = _classes(labels, known), known.argmax(2)
    right = (votes == y).double().mean(0)
    usual = shares.of_votes(known)
    before, after = (_balanced_agreement(logits, usual) for logits in (known, new))
    kept, n = (after.mean() / before.mean()).item(), len(after)

    weights = shares.explaining(known, y, new, generator(seed, "shares"))
    if weights is None:
        accuracy = min(right.mean().item() * kept, 1)
        noise = (right - before * right.mean() / before.mean()).var() * kept**2 / len(y)
        noise += after.var() * (right.mean() / before.mean()) ** 2 / n
        unseen = 0.01 + _UNSEEN * abs(right.mean().item() - accuracy)
    else:
        accuracy, unseen = (weights @ right).item(), 0.0
        noise = (weights.square() + weights / n) @ (right - accuracy).square()
    sampling = 1.96 * math.sqrt(noise + 1 / min(n, len(y)) ** 2)  # Not 0 if all are right.

    guessing = y.bincount().max().item() / len(y)
    doubts = {
        "The models never differ, so their agreement tells nothing. Give other seeds or steps.": (
            all((logits.argmax(2) == logits[0].argmax(1)).all() for logits in (known, new))
            and weights is None
        ),
        "The models hardly beat guessing on the labelled examples. Train them further.": (
            right.mean() < guessing + 2 * math.sqrt(guessing * (1 - guessing) / len(y))
        ),
        f"The shift is large: the models keep only {kept:.0%} of their agreement, and the true "
        "accuracy can be far from the estimate. Label some of the new inputs.": (
            weights is None and not kept >= _LEAST_KEPT
        ),
        f"With {len(y):,} labelled and {n:,} new examples, chance alone moves it by "
        f"{sampling:.0%}. Give more of both.": not sampling <= _WIDEST,
    }
    reason = f"The shift is mild: the models keep {min(kept, 1):.0%} of their agreement."
    if weights is not None:
        reason = "The outputs are those of the labelled examples, but for the classes' shares."
    found = [doubt for doubt, applies in doubts.items() if applies]
    return xr.Dataset(
        {
            "accuracy": accuracy,
            "low": max(accuracy - sampling - unseen, 0.0),
            "high": min(accuracy + sampling + unseen, 1.0),
            "trusted": not found,
            "labelled_accuracy": right.mean().item(),
            "kept": kept,
        },
        attrs={"reason": " ".join(found) or reason, "n_models": len(members), "n_examples": n},
    )


def _balanced_agreement(logits: Tensor, usual: Tensor) -> Tensor:
    """For each example, how often one model's vote is another's balanced vote."""
    votes = logits.argmax(2)
    balanced = torch.stack([shares.balanced_votes(own, usual) for own in logits])
    counts = one_hot(balanced, len(usual)).sum(0)
    others = counts.gather(1, votes.T).T - (votes == balanced).long()
    return others.double().mean(0) / (len(votes) - 1)


def _members(models: Any) -> list[nn.Module]:
    is_one = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    members = [
        *(models.values() if isinstance(models, Mapping) else [models] if is_one else models)
    ]
    if len(members) < 2:
        raise ValueError(
            f"It takes two or more models, not {len(members)}. Give an ensemble, or checkpoints "
            "of one run."
        )
    return members


def _logits(
    members: list[nn.Module], data: Any, size: int, task: Any, name: str
) -> tuple[Tensor, list[Any], list[probing.Task]]:
    """Centred, as (model, example, class). The data is read once, since a loader may shuffle."""
    parts, labels = [], []
    with ExitStack() as stack:
        members = [stack.enter_context(probing.borrowed(model)) for model in members]
        for x, y in progress(probing.batches(data, size, members[0]), name):
            if not isinstance(task, list):
                task = [classifier(m, x, probing.placed(y, m), task) for m in members]
            scores = [t.logits(probing.run(m, x)).cpu() for m, t in zip(members, task, strict=True)]
            if len(sizes := sorted({s.shape[1] for s in scores})) > 1:
                raise ValueError(f"The models have {sizes} classes. Give models of one task.")
            parts.append(to_float64(torch.stack(scores)))
            labels.append(y)
    logits = torch.cat(parts, dim=1)
    if not logits.isfinite().all():
        raise ValueError(
            f"An output on the {name} data is NaN or infinite. Check inputs and models."
        )
    if logits.shape[1] < 2:
        raise ValueError(f"The {name} data has one example. Give some hundreds.")
    return logits - logits.mean(2, keepdim=True), labels, task


def _classes(labels: list[Any], logits: Tensor) -> Tensor:
    if not all(isinstance(part, Tensor) for part in labels):
        raise ValueError("`labelled` has no labels. Give held-out (x, y), and then the new inputs.")
    y, n_classes = (
        torch.cat([part.cpu().reshape(len(part), -1) for part in labels]),
        logits.shape[2],
    )
    y = y[:, 0].long() if y.shape[1] == 1 else y.argmax(1)
    if y.min() < 0 or y.max() >= n_classes:
        raise ValueError(
            f"The labels run from {y.min()} to {y.max()}, and the models have {n_classes} classes. "
            "Number them from 0, and leave out examples that have none."
        )
    return y
