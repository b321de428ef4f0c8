"""Training each model in full at its best learning rate, for the instruments to measure.

In each repeat, each model is trained at every rate on the same examples, and the instruments
measure the run with the best validation score. The test examples choose nothing. A model's twin has
the same architecture and rate, and another seed. With `weights`, every run of `model` starts from
them, its twin's too. An untrained control never has them, nor those that a factory loads.

For a regression, R² takes the place of accuracy. It is 0 for guessing the mean, and is not followed
below −1. A run whose rate is too high simply loses. But if a chosen, guided or twin network
diverges, it gets no reading.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from analysis import guidance, training
from analysis.checks import DivergedWarning
from analysis.data import Split
from analysis.notebook import Setting, kinds, scores
from analysis.notebook.estimates import Work
from analysis.runtime import derive_seed
from replications.compare_architectures.base import examples, held_out, names, new, study

study.parameter("lr", 0.01, "The learning rates that are tried lie around this one.")
study.parameter(
    "lr_factors",
    [0.03, 0.1, 0.3, 1, 3],
    "The rates tried, as multiples of lr.",
    kinds.many(kinds.Positive),
)
study.parameter("steps", 300, "Training steps in a full run.")
study.parameter("optimizer", "adam", "sgd (momentum 0.9), adam or adamw.")
study.parameter("batch_size", 64, "Examples in a training step.")


Run = tuple[str, float, int]  # A model's name, its learning rate and its seed.


def rates(p: Setting) -> list[float]:
    return sorted(p.lr * factor for factor in p.lr_factors)


def budget(p: Setting, rate: float, seed: int) -> dict[str, Any]:
    own = {"lr": rate, "schedule": "trapezoid", "seed": seed}
    return p.pick("steps", "optimizer", "batch_size") | own


@study.shared
def trained(
    p: Setting, name: str, rate: float, seed: int, guide: Run | None = None
) -> tuple[nn.Module, bool]:
    """The network, and whether it diverged. `guide` is the name, rate and seed of another run."""
    network = new(p, name, seed)
    guided = guide and guidance.Guidance(network, trained(p, *guide)[0])
    try:
        with warnings.catch_warnings(action="error", category=DivergedWarning):
            training.train(
                network, examples(p, seed)[0], guided=guided, checkpoints=p, **budget(p, rate, seed)
            )
    except DivergedWarning:
        return network, True
    return network, False


def score(network: nn.Module, split: Split) -> float:
    found = training.evaluate(network, split, batch_size=256)
    return np.fmax(found[scores.kind(found)], -1 if "r2" in found else 0)


@study.shared
def tuning(p: Setting, name: str, seed: int) -> xr.Dataset:
    """The validation score at each rate."""
    validation = examples(p, seed)[1]
    found = [score(trained(p, name, rate, seed)[0], validation) for rate in rates(p)]
    return xr.Dataset({"score": ("lr", found)}, {"lr": rates(p)})


def best_run(p: Setting, name: str, seed: int, twin: bool = False) -> Run:
    rate = tuning(p, name, seed).score.idxmax().item()
    return name, rate, derive_seed(seed, "twin") if twin else seed


def best(
    p: Setting, name: str, seed: int, twin: bool = False, guide: Run | None = None
) -> nn.Module | None:
    """The network at the model's best rate, or None if it or its guide diverged."""
    run = best_run(p, name, seed, twin)
    for one in [guide, (*run, guide)] if guide else [run]:
        network, diverged = trained(p, *one)
        if diverged:
            p.note(f"A run of {one[0]} diverged at its chosen rate, and has no reading. Lower lr.")
            return None
    return network


def reading(measure: Callable[..., Any], *networks: nn.Module | None) -> float:
    return np.nan if None in networks else float(measure(*networks))


def final_score(p: Setting, name: str, seed: int, guide: Run | None = None) -> float:
    """On the test examples."""
    return reading(partial(score, split=held_out(p, seed)), best(p, name, seed, guide=guide))


def runs(p: Setting, count: float, label: str, of: list[str] | None = None) -> list[Work]:
    """For a cost: the time of so many training runs of each model."""
    return [p.work(n, p.batch_size, count * p.steps, f"{label} {n}") for n in of or names(p)]


def tuning_cost(p: Setting) -> list[Work]:
    return runs(p, len(p.lr_factors), "tuning")
