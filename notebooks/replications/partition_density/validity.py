"""Whether local complexity measures what it is meant to."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from scipy.stats import rankdata

from analysis import models, partition, plotting
from analysis.notebook import (
    Setting,
    claims,
    skipping,
    sweep,
)
from analysis.notebook.claims import Claim
from analysis.partition import plots
from replications.partition_density.base import base_cost, base_run, moments, study
from replications.partition_density.curves import panels
from replications.partition_density.measures import around, base_counts, count, points_of
from replications.partition_density.slices import NO_SLICE


def rank_correlation(a: xr.DataArray, b: xr.DataArray) -> float:
    """Spearman's, and 0 if either is constant."""
    first, second = (rankdata(values) - (len(values) + 1) / 2 for values in (a, b))
    return first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)


@study.experiment(
    radius=lambda p: [p.radius / 10, p.radius, 4 * p.radius],
    step=moments,
    cost=lambda p: [*base_cost(p), p.n_checkpoints],
)
def exact_check(p: Setting, seed: int, radius: float, step: int) -> dict[str, Any]:
    """Does local complexity agree with an exact count of the regions?

    The papers' reviewers doubted the measure in deep layers, where the neighbourhood arrives bent.
    On the diamond spanned by two directions we can count exactly, both the regions and the units
    that switch. With those two directions, local complexity must find all such units in the first
    layer, and never too many in any. With all its directions it should rank checkpoints, and single
    points, as the number of regions does.
    """
    (train, networks), p = base_run(p, seed), p.but(radius=radius)
    x = points_of(p, "train", train, seed)[:100]
    network = copy.deepcopy(networks[step]).cpu().double()
    with skipping(*NO_SLICE):
        exact = partition.count_regions(
            network, x, radius=radius, seed=seed, max_regions=p.max_regions
        )
    found = count(p.but(directions=2), network, x.double(), seed).crossings
    usual, missed = (
        base_counts(p, seed, "train", step).local_complexity[:100],
        exact.crossings - found,
    )
    return {
        "regions": exact.regions.mean(),
        "local_complexity": usual.mean(),
        "switching": exact.crossings.sum("example"),
        "found": found.sum("example"),
        "violations": (missed < 0).sum() + (missed.isel(layer=0, drop=True) > 0).sum(),
        "by_point": rank_correlation(usual, exact.regions),
        "by_chance": rank_correlation(usual, exact.regions.roll(example=1)),
    }


@exact_check.claims
def exact_check_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    usual = result.sel(radius=p.radius)
    yield claims.exact(
        "Complexity is exact in the first layer, and never too high in any",
        result.violations,
        0,
        "counts that break this, against exact counts at three radii",
        tolerance=0,
    )
    yield (
        claims.greater(
            "Complexity finds over 95% of the units that switch",
            usual.found.sum(["step", "layer"]) / usual.switching.sum(["step", "layer"]),
            0.95,
            "share found with two directions, against 0.95",
        )
        .between(-0.95, 0.05)
        .reviewer("The reviews")
    )
    yield (
        claims.greater(
            "Through training, complexity follows the exact number of regions",
            xr.corr(usual.local_complexity, usual.regions, "step"),
            0.9,
            "correlation over the checkpoints, against 0.9",
        )
        .between(-1.9, 0.1)
        .paper("2023, Fig. 12")
    )
    yield claims.greater(
        "Complexity ranks single points as the exact number of regions does",
        usual.by_point.mean("step"),
        usual.by_chance.mean("step"),
        "rank correlation, against mismatched points",
    )


@exact_check.figure
def exact_check_figure(result: xr.Dataset, p: Setting) -> None:
    """Local complexity against exact counts: over training, over points, and layer by layer."""
    left, middle, right = plotting.panels(3, size=(11, 4))
    both = result.sel(radius=p.radius)[["local_complexity", "regions"]]
    relative = (both / both.mean("step")).to_dataarray("count", "count over its mean")
    plots.plot_over_training(relative, "count", ax=left)
    plots.plot_over_training(result.by_point, "radius", ax=middle)
    middle.set_ylabel("rank correlation over points")
    found = result.found.sum("step") / result.switching.sum("step")
    found = found.assign_coords(layer=1 + np.arange(found.layer.size))
    plotting.curves(found.rename("share of switching units found"), "layer", "radius", ax=right)
    right.locator_params("x", integer=True)


@study.experiment(network=["trained", "random leaky"], cost=lambda p: [*base_cost(p), 5])
def neighbourhood(p: Setting, seed: int, network: str) -> xr.Dataset:
    """How does the count depend on the radius and the number of directions?

    It should grow with the radius, and level off as directions are added. The papers show this on a
    random leaky-ReLU MLP with 18 layers of 100 units, and we add the trained network. Bending says
    how far the neighbourhood is from an affine image of itself when it reaches the last
    nonlinearity. Choose a radius at which bending is small and the count still grows in proportion.
    """
    train, networks = base_run(p, seed)
    deep: dict[str, Any] = {"width": 100, "depth": 18, "activation": "leaky_relu", "init": "he"}
    random = models.build("mlp", p.data.shape, 1, **deep, device=p.device)
    measured = networks[p.steps] if network == "trained" else random
    x = points_of(p, "train", train, seed)

    def mean_count(**changes: Any) -> xr.DataArray:
        return count(p.but(**changes), measured, x, seed).local_complexity.mean()

    def by_radius(radius: float) -> xr.Dataset:
        shape = partition.deformation(measured, x, **around(p.but(radius=radius), seed))
        last = shape.isel(layer=-1, drop=True).mean("example")
        return last.assign(by_radius=mean_count(radius=radius))

    def by_directions(directions: int) -> dict[str, Any]:
        return {"by_directions": mean_count(directions=directions)}

    radii = [p.radius * factor for factor in (0.01, 0.1, 1, 10, 100)]
    counts = sorted({min(n, x[0].numel()) for n in (1, 2, 5, 10, 25, 50, 100)})
    return sweep(by_radius, radius=radii).merge(sweep(by_directions, directions=counts))


@neighbourhood.claims
def neighbourhood_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    gain = result.by_directions.diff("directions") / result.directions.diff("directions")
    for name in result.network.values:
        levels = claims.less(
            f"In the {name} network, complexity levels off in the directions",
            gain.sel(network=name).isel(directions=-1, drop=True),
            gain.sel(network=name).isel(directions=0, drop=True) / 10,
            "gain per direction at the most, against a tenth of the second one's",
        )
        grows = claims.greater(
            f"In the {name} network, complexity grows with the radius",
            result.by_radius.sel(network=name).diff("radius").min("radius"),
            0,
            "smallest rise from one radius to the next, against 0",
        )
        for claim in (levels, grows):
            yield claim if name == "trained" else claim.paper("2024, Fig. 15")


@neighbourhood.figure
def neighbourhood_figure(result: xr.Dataset, p: Setting) -> None:
    """How the count depends on the directions and the radius, and how bent the neighbourhood is."""
    left, middle, right = panels(3)
    curves = partial(plotting.curves, hue="network", marker=".")
    relative = result.by_directions / result.by_directions.isel(directions=-1, drop=True)
    curves(relative, "directions", ax=left)
    curves(result.by_radius.where(result.by_radius > 0), "radius", ax=middle)
    curves(result.bending, "radius", ax=right).set(xscale="log", yscale="log")
    left.set(ylabel="share of the last count", ylim=(0, None))
    middle.set(xscale="log", yscale="log", ylabel="local complexity")
