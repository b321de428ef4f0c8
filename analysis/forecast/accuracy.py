"""The accuracy of classifiers on inputs that have no labels. The method is ours."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import one_hot

from analysis import probing
from analysis.forecast import likeness, shares
from analysis.partition.decisions import classifier
from analysis.progress import progress
from analysis.runtime import generator, to_float64

# Set on noise, translation, contrast, blur, rotation, occlusion and brightness.
_UNSEEN = 2 / 3  # The error beyond sampling is this share of the estimated loss, and a point.
_WIDEST = 0.06  # Half of the widest interval that is trusted.


class _Seen(NamedTuple):
    logits: Tensor  # Centred, as (model, example, class).
    views: likeness.Views

    def rows(self, chosen: Tensor) -> "_Seen":
        return _Seen(self.logits[:, chosen], {n: view[chosen] for n, view in self.views.items()})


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
    held-out (x, y) like their training data. It is trusted only if a two-sample test finds the
    new inputs like the labelled ones, but for the classes' shares, and it is then the labelled
    accuracy at those shares. The attribute `reason` says why it is trusted or not. No test can
    see a change in what the labels mean while the inputs stay as they were.

    Under any other shift it is a rough guide. If the outputs have changed, the models tend to fall
    for the same few classes, so they agree and are wrong. Each is therefore compared with the
    others' votes after those are balanced to the usual class shares. The estimate is then the
    `labelled_accuracy` times the share of that agreement which is `kept`.
    """
    members, source = _members(models), generator(seed, "shares")
    known, labels, tasks = _read(members, labelled, batch_size, task, "labelled")
    new = _read(members, unlabelled, batch_size, tasks, "unlabelled")[0]
    y, n_examples = _classes(labels, known.logits), new.logits.shape[1]
    right = (known.logits.argmax(2) == y).double().mean(0)
    labelled_accuracy, guessing = right.mean().item(), y.bincount().max().item() / len(y)
    is_guessing = labelled_accuracy < guessing + 2 * math.sqrt(guessing * (1 - guessing) / len(y))

    weights, residuals, unknown = torch.full_like(right, 1 / len(y)), right - right.mean(), 0.0
    lacks_classes = len(y.unique()) < known.logits.shape[2]
    # Where some classes have just one labelled example, others have none by chance alone.
    is_sparse = lacks_classes and 1 in y.bincount()
    if not is_sparse or likeness.differing(known.views, weights, new.views, source):
        # Nothing tells how often such a class is right, so its examples are set aside.
        stay, new_stay = (torch.isin(seen.logits.mean(0).argmax(1), y) for seen in (known, new))
        unknown = max((stay.double().mean() - new_stay.double().mean()).item(), 0)
        if min(int(stay.sum()), int(new_stay.sum())) > 1:
            known, new, y = known.rows(stay), new.rows(new_stay), y[stay]
            right = right[stay] * labelled_accuracy / right[stay].mean().clamp_min(1e-9)
        weights, residuals = shares.reweighting(known.logits, y, right, new.logits)
    differing = likeness.differing(known.views, weights, new.views, source)

    usual = shares.of_votes(known.logits)
    before, after = (_balanced_agreement(seen.logits, usual) for seen in (known, new))
    kept, n = (after.mean() / before.mean().clamp_min(1e-9)).item(), len(after)
    if is_explained := not {"outputs", "confidence"} & {*differing}:
        accuracy = min((weights @ right).item(), 1)
        noise = (weights.square() + weights / n) @ residuals.square()
        fewest = min(n, 1 / weights.square().sum().item())
    else:
        accuracy, ratio = min(labelled_accuracy * kept, 1), labelled_accuracy / before.mean()
        noise = (right - before * ratio).var() * kept**2 / len(y) + after.var() * ratio**2 / n
        noise, fewest = noise.nan_to_num(1), min(n, len(y))
    unseen = 0.01 + _UNSEEN * abs(labelled_accuracy - accuracy) if differing else 0.0
    sampling = 1.96 * math.sqrt(noise + 2 / fewest**2)  # Not 0 if all are right.

    never_differ = all((z.argmax(2) == z[0].argmax(1)).all() for z in (known.logits, new.logits))
    cause = ", perhaps only through a class without labels" if lacks_classes else ""
    doubts = {
        f"The new examples differ from the labelled ones in their {', '.join(differing)}{cause}. "
        "Under a shift, small or large, the true accuracy can lie far outside the interval. Label "
        "some of them.": differing,
        "The models never differ, so their agreement tells nothing. Give other seeds or steps.": (
            never_differ and not is_explained
        ),
        f"{unknown:.0%} of the new inputs go to classes that have no labelled example. Label "
        "some of each class.": unknown > 0.01,
        "The models hardly beat guessing on the labelled examples. Train them further.": (
            is_guessing
        ),
        f"With {len(y):,} labelled and {n:,} new examples, chance alone moves it by "
        f"{sampling:.0%}. Give more of both, and of each class.": sampling > _WIDEST,
    }
    found = [doubt for doubt, applies in doubts.items() if applies]
    reason = "A test finds the new inputs like the labelled ones, but for the classes' shares."
    return xr.Dataset(
        {
            "accuracy": accuracy,
            "low": (1 - unknown) * max(accuracy - sampling - unseen, 0.0),
            "high": 1 - (1 - unknown) * max(1 - accuracy - sampling - unseen, 0.0),
            "trusted": not found,
            "labelled_accuracy": labelled_accuracy,
            "kept": kept,
        },
        attrs={
            "reason": " ".join(found) or reason,
            "n_models": len(members),
            "n_examples": n_examples,
        },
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


def _read(
    members: list[nn.Module], data: Any, size: int, task: Any, name: str
) -> tuple[_Seen, list[Any], list[probing.Task]]:
    """The data is read once, since a loader may shuffle."""
    parts, views, labels = [], [], []
    with ExitStack() as stack:
        members = [stack.enter_context(probing.borrowed(model)) for model in members]
        for x, y in progress(probing.batches(data, size, members[0]), name):
            if not isinstance(task, list):
                task = [classifier(m, x, probing.placed(y, m), task) for m in members]
            scores = [t.logits(probing.run(m, x)).cpu() for m, t in zip(members, task, strict=True)]
            if len(sizes := sorted({s.shape[1] for s in scores})) > 1:
                raise ValueError(f"The models have {sizes} classes. Give models of one task.")
            logits = to_float64(torch.stack(scores))
            parts.append(logits - logits.mean(2, keepdim=True))
            views.append(likeness.views(members[0], x, parts[-1]))
            labels.append(y)
    logits = torch.cat(parts, dim=1)
    if not logits.isfinite().all():
        raise ValueError(
            f"An output on the {name} data is NaN or infinite. Check inputs and models."
        )
    if logits.shape[1] < 2:
        raise ValueError(f"The {name} data has one example. Give some hundreds.")
    joined = {name: torch.cat([part[name] for part in views]) for name in views[0]}
    return _Seen(logits, joined), labels, task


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
    if y.min() == y.max():
        raise ValueError(f"Every labelled example is of class {y[0]}. Label some of each class.")
    return y
