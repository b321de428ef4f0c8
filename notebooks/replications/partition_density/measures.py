"""What is measured on a network: its local complexity, its score, and its score under attack.

One set of directions serves all points and steps of a repeat.
"""

import math
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import partition, training
from analysis.data import Split
from analysis.notebook import Setting, kinds
from analysis.runtime import derive_seed, seeded
from replications.partition_density.base import base_run, inputs, landmarks, study

study.parameter(
    "radius", 0.5, "Of the neighbourhood, in input units. Pixels run from 0 to 1.", kinds.Positive
)
study.parameter("directions", 25, "Axes of the neighbourhood.", kinds.whole(2))
study.parameter(
    "n_points", 200, "Points of each kind at which complexity is measured.", kinds.whole(2)
)
study.parameter(
    "n_compared",
    1000,
    "More of them, at the two steps where a small gap or gain is tested.",
    kinds.whole(2),
)
study.parameter("epsilon", 0.03, "How far the attack may move each input entry.", kinds.Positive)
study.parameter("attack_steps", 20, "Of the attack.", kinds.Whole)
study.parameter(
    "attack_step_size",
    None,
    "None takes 2.5 epsilon over attack_steps.",
    kinds.optional(kinds.Positive),
)


def points_of(p: Setting, kind: str, train: Split, seed: int) -> Tensor:
    data, bounds = inputs(p)
    if kind == "random":
        with seeded(derive_seed(seed, "random points")):
            return torch.empty(p.n_points, *data.shape).uniform_(*bounds)
    return (train if kind == "train" else data.test).sample(p.n_points, seed).x


def closely(p: Setting, step: int) -> Setting:
    """More points at the peak and the end, which the claims compare."""
    return p.but(n_points=max(p.n_points, p.n_compared)) if step in landmarks(p)[2:] else p


def around(p: Setting, seed: int) -> dict[str, Any]:
    return {
        "radius": p.radius,
        "directions": min(p.directions, math.prod(p.data.shape)),
        "seed": seed,
    }


def count(p: Setting, network: nn.Module, x: Tensor, seed: int) -> xr.Dataset:
    counted = partition.local_complexity(network, x, **around(p, seed))
    return counted.assign(local_complexity=counted.crossings.sum("layer"))


@study.shared
def base_counts(p: Setting, seed: int, points: str, step: int) -> xr.Dataset:
    train, networks = base_run(p, seed)
    return count(p, networks[step], points_of(p, points, train, seed), seed)


def complexity(p: Setting, seed: int, points: str, step: int) -> xr.Dataset:
    counted = base_counts(p, seed, points, step).mean("example")
    return counted.assign(dead_share=counted.dead.sum() / counted.units.sum())


def score(p: Setting, network: nn.Module, split: Split) -> float:
    return training.evaluate(network, split.sample(2000, 0))[p.score]


def attack(p: Setting, network: nn.Module, seed: int) -> xr.Dataset:
    data, bounds = inputs(p)
    settings = {"epsilon": p.epsilon, "steps": p.attack_steps, "step_size": p.attack_step_size}
    targets = data.test.sample(p.n_points, seed)
    result = partition.pgd_accuracy(network, targets, **settings, bounds=bounds, seed=seed)
    return result.drop_dims("example")
