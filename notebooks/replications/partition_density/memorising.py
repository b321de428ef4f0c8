"""How the cuts around training examples differ from those around test examples."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from analysis import plotting, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from analysis.partition import plots
from replications.partition_density.base import (
    base_cost,
    base_run,
    inputs,
    landmarks,
    moments,
    study,
)
from replications.partition_density.curves import over_training, panels
from replications.partition_density.measures import base_counts, closely, complexity

study.parameter(
    "small_radius", 0.05, "For effects that only show close to the examples.", kinds.Positive
)


@study.experiment(
    radius=lambda p: sorted({p.small_radius, p.radius}),
    points=["train", "test"],
    step=moments,
    cost=base_cost,
)
def train_test(p: Setting, seed: int, radius: float, points: str, step: int) -> xr.Dataset:
    """Are there more cuts around training examples than around test examples?

    On MNIST the papers find more while the data is being fitted. On CIFAR-10 they find no gap, so
    there that claim is not tested. At the end of training they find fewer. All this concerns an
    example's close surroundings, so the claims use `small_radius`.
    """
    return complexity(closely(p, step).but(radius=radius), seed, points, step)


@train_test.claims
def train_test_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    def gap(claim: Callable[..., Claim], statement: str, step: int) -> Claim:
        close = result.local_complexity.sel(radius=p.small_radius, step=step)
        control = f"step {step:,}, radius {p.small_radius:g}, training against test points"
        return claim(statement, *pair(close, points=["train", "test"]), control)

    peak, is_claimed = landmarks(p)[2], "cifar" not in Path(p.dataset).name.lower()
    excess = gap(claims.greater, "In the ascent complexity is higher at training points", peak)
    excess = excess.given(is_claimed, "The papers find no gap on CIFAR-10. Set dataset to mnist.")
    yield excess.paper("2023, Fig. 3", "on MNIST, and not on CIFAR-10")
    deficit = gap(claims.less, "In the end complexity is lower at training points", p.steps)
    yield deficit.paper("2024, Sec. 3.1")


@train_test.figure
def train_test_figure(result: xr.Dataset, p: Setting) -> None:
    """Complexity at training and test points, in a small neighbourhood and in the usual one."""
    for ax, r in zip(panels(result.radius.size), result.radius.values, strict=True):
        over_training(p, result.local_complexity.sel(radius=r), "points", ax)
        ax.set_title(f"radius {r:g}")


@study.experiment(points=["train", "test"], step=moments, cost=base_cost)
def layers(p: Setting, seed: int, points: str, step: int) -> xr.Dataset:
    """Which layers put the extra cuts around training examples?

    In the papers it is the early ones, while the data is being fitted. We take the excess over test
    examples for each unit, so that layers of different sizes can be compared.
    """
    return complexity(closely(p, step).but(radius=p.small_radius), seed, points, step)


@layers.finish
def layers_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    return result.assign_coords(radius=p.small_radius)


def excess_per_unit(result: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    share = (result.crossings / result.units).rename("share switching")
    return share, np.subtract(*pair(share, points=["train", "test"])).rename("training minus test")


@layers.claims
def layers_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    peak, half = landmarks(p)[2], max(1, result.layer.size // 2)
    excess = excess_per_unit(result)[1].sel(step=peak)
    claim = claims.greater(
        "Early layers carry the excess at training points in the ascent",
        excess.head(layer=half).mean("layer"),
        excess.tail(layer=half).mean("layer").clip(min=0),  # A late deficit is no excess.
        f"step {peak:,}, excess per unit, first half of the layers against the last and 0",
    ).given(result.layer.size > 1, "The network has only one layer. Raise depth.")
    yield claim.paper("2023, Fig. 13")


@layers.figure
def layers_figure(result: xr.Dataset, p: Setting) -> None:
    """Each layer's share of switching units at training points, and its excess over test points."""
    share, excess = excess_per_unit(result.thin(layer=-(-result.layer.size // 6)))
    left, right = panels(2)
    over_training(p, share.sel(points="train"), "layer", left)
    over_training(p, excess, "layer", right)


@study.experiment(score=["complexity", "loss"], step=moments, cost=lambda p: [*base_cost(p), 1])
def membership(p: Setting, seed: int, score: str, step: int) -> dict[str, Any]:
    """Does complexity reveal which examples were in the training set?

    The papers suggest this without testing it. The AUC is the chance that a training example scores
    lower than a test example, so 0.5 is guessing. We compare it with the usual method, which looks
    at an example's loss.
    """
    train, networks = base_run(p, seed)

    def of_each(points: str, split: Split) -> np.ndarray:
        if score == "complexity":
            return base_counts(p, seed, points, step).local_complexity.values
        sample = split.sample(p.n_points, seed)
        outputs = training.predict(networks[step], sample).cpu()
        rows = zip(outputs.split(1), sample.y.split(1), strict=True)
        return np.array([training.LOSSES[p.loss](*row).item() for row in rows])

    members, others = of_each("train", train), of_each("test", inputs(p)[0].test)
    return {"AUC": (1 + np.sign(others - members[:, None]).mean()) / 2}


@membership.claims
def membership_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield claims.greater(
        "In the end, low complexity points to training examples",
        *pair(result.AUC.sel(score="complexity"), step=[p.steps, 0]),
        "AUC, against the untrained network",
    )
    yield claims.greater(
        "Low complexity points to training examples better than a low loss",
        *pair(result.AUC.sel(step=p.steps), score=["complexity", "loss"]),
        f"AUC at step {p.steps:,}, complexity against loss",
    )


@membership.figure
def membership_figure(result: xr.Dataset, p: Setting) -> None:
    """How well each score tells training examples from test examples."""
    ax = plots.plot_over_training(result.AUC, "score", ax=panels(1)[0])
    ax.axhline(0.5, label="guessing", **plotting.REFERENCE)
