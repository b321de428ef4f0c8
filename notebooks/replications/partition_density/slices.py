"""The exact regions on a plane through three examples, and where they gather."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import numpy as np
import torch
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import partition, plotting
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, require, scores, sweep, widgets
from analysis.notebook.claims import Claim
from analysis.partition import plots
from analysis.runtime import derive_seed
from replications.partition_density.base import base_cost, base_run, landmarks, moments, study
from replications.partition_density.curves import late, over_training, panels
from replications.partition_density.measures import around, points_of

study.parameter(
    "every_slice",
    True,
    "Whether slice is cut at every checkpoint, or only at those it shows.",
    kinds.Flag,
)
study.parameter("n_slices", 5, "Planes behind each band ratio.", kinds.Whole)
study.parameter("max_regions", 100000, "A slice with more is given up.", kinds.Whole)


NO_SLICE = partition.TooManyRegionsError, partition.NotPiecewiseLinearError


def three_examples(train: Split, seed: int) -> Tensor:
    shuffled = train.sample(len(train), seed)
    first_of_class = sorted(np.unique(shuffled.y, axis=0, return_index=True)[1])
    candidates = dict.fromkeys([*first_of_class, *range(min(len(train), 30))])
    triples = (shuffled.x[list(rows)] for rows in combinations(candidates, 3))
    # Short texts and rows of categories repeat, and then span no plane.
    spanning = (x for x in triples if torch.linalg.matrix_rank((x[1:] - x[0]).flatten(1)) == 2)
    return next(spanning, shuffled.x[:3])


def exact_slice(p: Setting, network: nn.Module, examples: Tensor) -> xr.Dataset:
    square = partition.plane_through(examples)[:3]
    limit, has_classes = p.max_regions, bool(p.data.classes)
    return partition.slice_partition(network, *square, predictions=has_classes, max_regions=limit)


def mapped_slice(p: Setting, network: nn.Module, examples: Tensor) -> xr.Dataset:
    square = partition.plane_through(examples)[:3]
    return partition.complexity_map(network, *square, resolution=min(200, 10 + p.n_points))


def draw_slice(view: xr.Dataset, ax: Axes, colour: str = "class") -> Axes:
    if "vertices" in view:
        return plots.plot_slice(view, colour=colour, ax=ax)
    return plots.plot_map(view, ax=ax)


@study.experiment(cost=lambda p: [*base_cost(p), 6])
def slice_(p: Setting) -> xr.Dataset:
    """What do the regions look like on a plane through three training examples?

    The examples come from the first repeat, and have different classes where there are that many. A
    slice is a picture of one run, and makes no claim. A model that has no exact regions, or too
    many, gets a map of its local complexity instead.
    """
    train, networks = base_run(p, p.first_seed)
    examples = three_examples(train, p.first_seed)
    steps = moments(p) if p.every_slice else sorted({*landmarks(p)})
    try:
        views = sweep(lambda step: exact_slice(p, networks[step], examples), step=steps)
    except NO_SLICE as error:
        p.note(f"Drawing maps instead of exact slices. {error}")
        views = sweep(lambda step: mapped_slice(p, networks[step], examples), step=steps)
    views["anchor"] = ("example", "axis"), partition.plane_through(examples)[3].numpy()
    if examples.ndim == 4:
        views["picture"] = ("example", "channel", "row", "col"), examples.numpy()
    return views.astype("float32")


@slice_.figure
def slice_figure(result: xr.Dataset, p: Setting) -> None:
    """The plane through three examples. In an exact slice each dark line is where one unit
    switches, each tint is a predicted class, and the white line is the decision boundary."""
    shown = sorted({*landmarks(p)})
    for ax, step in zip(panels(len(shown)), shown, strict=True):
        ax.set_title(f"step {step:,}: {draw_slice(result.sel(step=step), ax).get_title()}")


@study.view
def through_training(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """The slice at one step, which the vertical line marks on the right."""
    slices, curves = results.get("slice"), results.get("phases")
    require(slices or curves, "Run phases or slice, and then this cell.")

    def draw(figure: Figure, step: int, colour: str) -> None:
        axes = plotting.panels(bool(slices) + bool(curves), figure)
        if slices:
            draw_slice(slices.sel(step=step), axes[0], colour)
        if curves:
            plots.plot_over_training(curves.local_complexity, "points", ax=axes[-1])
            axes[-1].axvline(step, color="black", linewidth=1.5, clip_on=False)

    steps = results["slice" if slices else "phases"].step.values
    yield widgets.Explorer(draw, (8, 3.2), step=(steps, p.steps), colour=["class", "layer"])


@study.experiment(
    step=moments, needs=scores.needs_classes, cost=lambda p: [*base_cost(p), p.n_slices]
)
def migration(p: Setting, seed: int, step: int) -> xr.Dataset:
    """Do the cuts gather at the decision boundary?

    The papers show this in pictures, and we put two numbers of our own on it. The boundary ratio is
    the complexity at points of the boundary, found by bisection between training examples, divided
    by that at the examples. The band ratio is the number of regions per area near the boundary on
    an exact slice, divided by that elsewhere. We take its median over several slices.
    """
    train, networks = base_run(p, seed)
    x = points_of(p, "train", train, seed)
    return partition.boundary_ratio(networks[step], x, **around(p, seed))


@study.shared
def band_ratio(p: Setting, seed: int, step: int, plane: int) -> xr.Dataset:
    train, networks = base_run(p, seed)
    examples = three_examples(train, derive_seed(seed, "plane", plane))
    return partition.band_ratio(exact_slice(p, networks[step], examples))


@migration.finish
def migration_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    def bands(repeat: int, step: int, plane: int) -> xr.Dataset:
        return band_ratio(p, p.seeds[repeat], step, plane)

    grid = {"step": sorted({*landmarks(p)})[1:], "plane": range(p.n_slices)}
    try:
        found = sweep(bands, repeat=range(p.repeats), **grid)
    except NO_SLICE as error:
        p.note(f"Skipped the band ratio. {error}")
        return result
    return result.assign(band_ratio=found.band_ratio.median("plane"))


@migration.claims
def migration_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "In the second descent the boundary ratio grows"
    yield claims.greater(statement, *late(p, result.boundary_ratio), log=True)
    if "band_ratio" in result:
        statement = "In the second descent the regions gather at the decision boundary"
        yield claims.greater(statement, *late(p, result.band_ratio), log=True).paper("2024, Fig. 2")
        yield claims.greater(
            "In the end the regions are denser at the decision boundary than elsewhere",
            result.band_ratio.sel(step=p.steps),
            1,
            "band ratio, against 1",
            log=True,
        ).paper("2024, Fig. 26", "3.2 times as dense, after grokking", effect=math.log10(3.2))


@migration.figure
def migration_figure(result: xr.Dataset, p: Setting) -> None:
    """Complexity at the examples and at the decision boundary, and the ratios between them."""
    first, *others = panels(2 + ("band_ratio" in result))
    places = result[["at_data", "at_boundary"]].to_dataarray("points", "local_complexity")
    over_training(p, places, "points", first)
    plots.plot_over_training(result.boundary_ratio, ax=others[0])
    if "band_ratio" in result:
        plotting.dots(result.band_ratio.sel(step=sorted({*landmarks(p)})[1:]), "step", ax=others[1])
    for ax in others:
        ax.axhline(1, label="no gathering", **plotting.REFERENCE).set_linestyle("--")
