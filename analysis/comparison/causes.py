"""Why a candidate lost, from its runs beside those of the chosen one at the same length."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from analysis import geometry, probing
from analysis.comparison.judging import gap, lead, shown
from analysis.comparison.trials import Run, Trials
from analysis.forecast.first_pass import first_pass

_BLIND_BELOW = 0.25  # The response of `geometry.class_visibility`.


class Cause(NamedTuple):
    name: str
    why: str


def of_loss(
    trials: Trials,
    name: str,
    steps: int,
    runs: Sequence[Run],
    choice: str,
    best: Sequence[Run],
    sizes: tuple[int, int],
) -> Cause:
    """`best` are the runs of the `choice`, and `sizes` the parameters of both."""
    behind, metric = lead(best, runs), trials.metric
    if math.isnan(behind.mean):
        return Cause("wrong rate", f"It diverged at a rate of {runs[0].rate:g}. Try lower rates.")
    train, best_train = (float(np.mean([run.train for run in own])) for own in (runs, best))
    if behind.low <= 0 and train > best_train - 0.1:
        return Cause(
            "close",
            f"After {steps:,} steps it was not clearly behind {choice}, so it may do as well.",
        )

    # It is behind partly in fitting the training examples, and partly in carrying that over.
    fails_to_fit = best_train - train > behind.mean / 2
    fit = f"After {steps:,} steps it gets {shown(train, metric)} on its training examples"
    if fails_to_fit and (why := _too_deep(trials, name)):
        return Cause("too deep", f"{why} Use fewer layers, or add skip connections.")
    if why := _blind(trials, name):
        return Cause("blind", f"{why} Pool or drop less of the input before the first layer.")
    if not fails_to_fit:
        test = shown(lead(runs).mean, metric)
        return Cause("memorising", f"{fit}, but {test} on new ones. Give it more data.")

    fit += f", where {choice} gets {shown(best_train, metric)}"
    size, best_size = sizes
    is_small, (end, gain) = size < best_size / 2, _gain_at_an_end(trials, name, runs[0].rate)
    if gain > behind.mean / 2 and (end == "lowest" or not is_small):
        return Cause(
            "wrong rate",
            f"Its best learning rate is the {end} that was tried, and gains {gap(gain, metric)} on "
            "the next. Try more rates beyond it.",
        )
    if is_small:
        return Cause("too small", f"{fit} with {best_size / size:,.0f} times its parameters.")
    return Cause("slow", f"{fit}. It may catch up in a longer training.")


def _too_deep(trials: Trials, name: str) -> str | None:
    with suppress(ValueError):  # Not every model's inputs can be followed through it.
        batch = next(probing.batches(trials.train, 32))
        found = first_pass(trials.new(name), batch, trials.tasks[name], trials.device)
        layers = f"its {found.depth} nonlinear layers"
        if found.depth > 5 and found.varying < 1e-4:
            return f"Before training, the differences between examples fade away in {layers}."
        if found.depth > 5 and found.chaos > 1:
            return f"Before training, {layers} scramble the differences between examples."
    return None


def _blind(trials: Trials, name: str) -> str | None:
    x, y = next(probing.batches(trials.train, 500))
    if not (isinstance(x, Tensor) and x.is_floating_point() and isinstance(y, Tensor)):
        return None
    options: dict[str, Any] = {
        "n_models": 64,
        "k": max(min(x[0].numel() // 2, 32), 1),
        "seed": trials.seed,
    }
    # It refuses a pretrained model, and warns of directions that are not used here.
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        found = geometry.class_visibility(
            trials.factories[name], x, classes_of(y), **options, device=trials.device
        )
        if found.response < _BLIND_BELOW:
            return "Its design hardly responds to the patterns in which the classes differ."
        if found.captured > 0.999 and found.top_share < 0.75:
            return f"Its design sees only {found.top_share:.0%} of how the classes differ."
    return None


def classes_of(y: Tensor) -> Tensor:
    """For a regression, five equal groups by the first target."""
    if not y.is_floating_point():
        return y
    values = y.reshape(len(y), -1)[:, 0].contiguous()
    fifths = torch.arange(1, 5, device=y.device, dtype=y.dtype) / 5
    return torch.bucketize(values, values.quantile(fifths))


def _gain_at_an_end(trials: Trials, name: str, rate: float) -> tuple[str, float]:
    """If the rate was at an end of those in the first round, its lead there over its neighbour."""
    first = min(steps for own, steps, _ in trials.tried if own == name)
    scores = {key[2]: score for key, score in trials.tried.items() if key[:2] == (name, first)}
    rates = sorted(scores)
    if len(rates) < 2 or rate not in (rates[0], rates[-1]):
        return "", -math.inf
    end, neighbour = ("lowest", rates[1]) if rate == rates[0] else ("highest", rates[-2])
    return end, scores[rate] - float(np.nan_to_num(scores[neighbour]))
