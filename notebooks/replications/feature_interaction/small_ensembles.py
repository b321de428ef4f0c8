"""The smaller ensembles, of which one is trained on each changed version of the data."""

from dataclasses import replace

import xarray as xr

from analysis import models
from analysis.data import Split
from analysis.notebook import Setting, kinds, require
from analysis.notebook.estimates import Work
from replications.feature_interaction.base import ensembles_cost, inputs, study, trained_on
from replications.feature_interaction.gaps import votes_of

study.parameter(
    "small_members", 6, "In each of the many ensembles trained on changed data.", kinds.whole(2)
)
study.parameter("small_width", 64, "Their width.", kinds.Whole)
study.parameter("small_examples", 1000, "Examples for each of them.", kinds.whole(2))
study.parameter("small_steps", 1000, "Their budget.", kinds.Whole)
study.parameter("small_lr", 0.1, "Their learning rate.", kinds.Positive)


def smaller(p: Setting) -> Setting:
    if not models.is_own(p.model) and not p.weights:
        p = p.but(width=p.small_width)
    p = p.but(members=p.small_members, n_examples=p.small_examples)
    return p.but(steps=p.small_steps, lr=p.small_lr)


def small_cost(p: Setting, count: int) -> list[Work | float]:
    return ensembles_cost(smaller(p), count)


def votes_on(
    p: Setting, seed: int, train: Split, test: Split, classes: int | None = None
) -> xr.Dataset:
    """Train a small ensemble on the changed data, and measure its agreement and accuracy."""
    names = p.data.classes if classes is None else [*range(classes)]
    data = replace(inputs(p), train=train, test=test, classes=names)
    enough = len(data.train) >= p.small_members or p.subsets != "disjoint"
    require(enough, f"{len(data.train)} training examples are too few. Lower small_members.")
    if p.weights:
        p.note("With weights, the small ensembles keep the width, and small_width is not used.")
    with p.naming(lr="small_lr", n_examples="small_examples"):
        networks, fit = trained_on(smaller(p), data, seed)
    return votes_of(networks, fit, data.test.sample(p.n_test, seed))
