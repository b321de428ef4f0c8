"""Which of the layers should be paired."""

from collections.abc import Iterable

import xarray as xr

from analysis.notebook import Setting
from analysis.notebook.claims import Claim
from replications.guidance.base import study
from replications.guidance.costs import in_arms
from replications.guidance.figures import draw_arms
from replications.guidance.images import MAIN
from replications.guidance.judging import beats, published
from replications.guidance.runs import scored
from replications.guidance.synthetic import COPYING
from replications.guidance.tasks import Task


def with_layers(p: Setting, seed: int, task: Task, which: str) -> xr.Dataset:
    """A run under the untrained guide, on these pairs of layers."""
    if which == "none":
        return scored(p, seed, task, "none")
    if which == task.layers(p):  # Other experiments have this run too.
        return scored(p, seed, task, "untrained")
    return scored(p, seed, task, "untrained", layers=which)


@study.experiment(**in_arms(MAIN, "none", "all", "first five", "last"))
def subsets(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Is it enough to guide a few of the layers?

    Under an untrained guide, the paper finds that even the last layer alone helps, and that the
    first five pairs do better than all of them.
    """
    return with_layers(p, seed, MAIN, arm)


@subsets.claims
def subsets_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    made = beats("Guiding only the last layer helps", result, "last", "none")
    yield published(made, "Table 5", 67.18, 60.58)
    made = beats("Guiding the first five pairs beats guiding all", result, "first five", "all")
    yield published(made, "Table 5", 79.58, 70.15)


@subsets.figure
def subsets_figure(result: xr.Dataset, p: Setting) -> None:
    """The untrained guide on all pairs of layers, and on some of them."""
    draw_arms(result)


@study.experiment(
    **in_arms(COPYING, "none", "attention", "all", "all, last wins", "first half", "second half")
)
def collisions(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """When several of the guide's layers land on one of the target's, should all of them count?

    On copy-paste the guide has more layers than the RNN. The paper finds that several of them for
    each RNN layer beat one, and that an RNN gains more at its late layers. Its code keeps only the
    last guide layer that lands on each target layer, which here is a layer norm.
    """
    if arm == "all, last wins":
        return scored(p, seed, COPYING, "untrained", layers="all", collisions="last")
    return with_layers(p, seed, COPYING, arm)


@collisions.claims
def collisions_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "Several guide layers on each RNN layer beat one"
    made = beats(statement, result, "all", "all, last wins")
    yield published(made, "Table 6", 42.56, 36.11)
    made = beats("An RNN gains more at its late layers", result, "second half", "first half")
    yield published(made, "Table 6", 41.55, 28.15)
    yield beats("The guide's attention outputs alone help an RNN", result, "attention", "none")


@collisions.figure
def collisions_figure(result: xr.Dataset, p: Setting) -> None:
    """The RNN on copy-paste, under different layers of the untrained transformer."""
    draw_arms(result)
