"""The accuracy of classifiers on inputs that have no labels. The method is ours."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import probing
from analysis.forecast import sets, votes
from analysis.runtime import generator

_BY_CHANCE = 0.06  # The largest sampling error that is trusted.


def estimate_accuracy(
    models: nn.Module | Iterable[nn.Module],
    labelled: Any,
    unlabelled: Any,
    *,
    batch_size: int = 256,
    task: str | probing.Task | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """A model's `accuracy` on new inputs, from `low` to `high`, and whether it is `trusted`.

    `models` is one classifier, or several, whose mean accuracy it then is. `labelled` is held-out
    (x, y) like their training data. The attribute `reason` says why the estimate is trusted or not.
    It never is under a shift, however mild that looks: nothing in the inputs shows whether the
    labels still follow the same rule.

    If a two-sample test finds the new inputs like the labelled ones, but for the classes' shares,
    the estimate is the `labelled_accuracy` at those shares. Under any other shift a model tends to
    fall for a few classes, and to be sure of them. The estimate then rests on how much of its
    agreement with a second opinion is `kept`. Several models are each other's second opinion. One
    model gets that of a classifier fitted to the labelled examples, and its confidence counts too.
    """
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        models = [models]
    if not (members := list(models.values() if isinstance(models, Mapping) else models)):
        raise ValueError("There is no model. Give a classifier, or a list of them.")
    source = generator(seed, "shares")
    known, order, labels, tasks = sets.read(members, labelled, batch_size, task, "labelled", seed)
    new = sets.read(members, unlabelled, batch_size, tasks, "unlabelled", seed)[0]
    y, n_new = _classes(labels, known.logits.shape[2])[order], new.logits.shape[1]
    if len(members) == 1:
        known, new = votes.with_second_opinion(known, y, new)
    right = (known.logits.argmax(2) == y).double().mean(0)
    labelled_accuracy, guessing = right.mean().item(), y.bincount().max().item() / len(y)
    is_guessing = labelled_accuracy < guessing + 2 * math.sqrt(guessing * (1 - guessing) / len(y))

    weights, residuals, unknown = torch.full_like(right, 1 / len(y)), right - right.mean(), 0.0
    lacks_classes = len(y.unique()) < known.logits.shape[2]
    # Where some classes have just one labelled example, others have none by chance alone.
    is_sparse = lacks_classes and 1 in y.bincount()
    if not is_sparse or sets.differing(known, weights, new, source):
        # Nothing tells how often such a class is right, so its examples are set aside.
        stay, new_stay = (torch.isin(seen.logits.mean(0).argmax(1), y) for seen in (known, new))
        unknown = max((stay.double().mean() - new_stay.double().mean()).item(), 0)
        if min(int(stay.sum()), int(new_stay.sum())) > 1:
            known, y = known.rows(stay), y[stay]
            new = new.rows(new_stay)
            right = right[stay] * labelled_accuracy / right[stay].mean().clamp_min(1e-9)
        weights, residuals = votes.reweighting(known.logits, y, right, new.logits)
    differing = sets.differing(known, weights, new, source)

    estimate = votes.among_models if len(members) > 1 else votes.of_one_model
    (accuracy, kept), n = estimate(known, y, new), new.logits.shape[1]
    if not differing:
        accuracy = min((weights @ right).item(), 1)
        noise = (weights.square() + weights / n) @ residuals.square()
        fewest = min(n, 1 / weights.square().sum().item())
    else:
        accuracy = min(max(accuracy, 0), 1)
        noise = right.var() / len(y) + accuracy * (1 - accuracy) / n
        fewest = min(n, len(y))
    sampling = 1.96 * math.sqrt(noise + 2 / fewest**2)  # Not 0 if all are right.
    # A shift can hide more than that, and mostly a loss. These sizes were set on natural shifts.
    moved = (votes.shares(known.logits) - votes.shares(new.logits)).abs().sum().item() / 2
    changed = max(moved, abs(labelled_accuracy - accuracy)) / 2
    above = below = sampling
    if differing:
        above += 0.02 + changed
        below = above + 0.3 * max(1 - kept, 0) + 0.2 * sets.apart(known, new) ** 8

    own_votes = (seen.logits.argmax(2) for seen in (known, new))
    never_differ = len(members) > 1 and all((each == each[0]).all() for each in own_votes)
    cause = ", perhaps only through a class without labels" if lacks_classes else ""
    doubts = {
        f"The new examples differ from the labelled ones in their {', '.join(differing)}{cause}. "
        "Under a shift the interval misses about one case in six. Label some of them.": differing,
        "The models never differ, so their agreement tells nothing. Give just one of them.": (
            never_differ and differing
        ),
        f"{unknown:.0%} of the new inputs go to classes that have no labelled example. Label "
        "some of each class.": unknown > 0.01,
        "The labelled accuracy hardly beats guessing. Train further.": is_guessing,
        f"With {len(y):,} labelled and {n:,} new examples, chance alone moves it by "
        f"{sampling:.0%}. Give more of both, and of each class.": sampling > _BY_CHANCE,
    }
    found = [doubt for doubt, applies in doubts.items() if applies]
    reason = "A test finds the new inputs like the labelled ones, but for the classes' shares."
    return xr.Dataset(
        {
            "accuracy": accuracy,
            "low": (1 - unknown) * max(accuracy - below, 0.0),
            "high": 1 - (1 - unknown) * max(1 - accuracy - above, 0.0),
            "trusted": not found,
            "labelled_accuracy": labelled_accuracy,
            "kept": kept,
        },
        attrs={"reason": " ".join(found) or reason, "n_models": len(members), "n_examples": n_new},
    )


def _classes(labels: list[Any], n_classes: int) -> Tensor:
    if not all(isinstance(part, Tensor) for part in labels):
        raise ValueError("`labelled` has no labels. Give held-out (x, y), and then the new inputs.")
    y = torch.cat([part.cpu().reshape(len(part), -1) for part in labels])
    y = y[:, 0].long() if y.shape[1] == 1 else y.argmax(1)
    if y.min() < 0 or y.max() >= n_classes:
        raise ValueError(
            f"The labels run from {y.min()} to {y.max()}, and the models have {n_classes} classes. "
            "Number them from 0, and leave out examples that have none."
        )
    if y.min() == y.max():
        raise ValueError(f"Every labelled example is of class {y[0]}. Label some of each class.")
    return y
