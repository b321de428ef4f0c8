"""The panels from which several experiments make their figures."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.gradients import plots
from analysis.notebook import scores
from replications.gradient_directions.judging import last, late, terms

ANGLE_COLOUR = plotting.COLOURS[3]


def draw_both(result: xr.Dataset, measure: str, ax: Axes) -> None:
    """A measure through training, on the two probes."""
    seen, unseen, _ = terms(result)
    plotting.curves(result[f"train_{measure}"], "step", ax=ax, label=seen)
    plotting.curves(
        result[f"test_{measure}"], "step", ax=ax, label=unseen, color=plotting.COLOURS[1], ls="--"
    )


def draw_scores(result: xr.Dataset, ax: Axes) -> None:
    draw_both(result, scores.kind(result), ax)
    lowest = min(0, ax.get_ylim()[0]) if scores.kind(result) == "r2" else 0
    ax.set(ylabel=terms(result).score, ylim=(lowest, 1.02))


def draw_angle(result: xr.Dataset, ax: Axes) -> None:
    plotting.curves(degrees(result), "step", ax=ax, median=True, color=ANGLE_COLOUR, label="angle")
    ax.set_ylim(-3, max(100, ax.get_ylim()[1]))


def degrees(result: xr.Dataset) -> xr.DataArray:
    return (result.angle * 180 / np.pi).rename("angle from a to c, in degrees")


def draw_late_gaps(result: xr.Dataset, dimension: str, ax: Axes) -> None:
    plots.plot_gaps(late(result.gap), late(result.floor), dimension, ax=ax).set_ylabel("late gap")


def draw_ends(result: xr.Dataset, measure: str, dimension: str, ax: Axes) -> None:
    """A measure at the last step, on the two probes."""
    seen, unseen, score = terms(result)
    ends = last(xr.Dataset({seen: result[f"train_{measure}"], unseen: result[f"test_{measure}"]}))
    name = "final loss" if measure == "loss" else score
    plotting.dots(ends.to_dataarray("examples", name), dimension, "examples", ax=ax).legend()


def draw_grey_dots(values: Mapping[str, xr.DataArray], x: str, y: str, ax: Axes) -> None:
    """A dot for each repeat of each named value, in a colour that no legend uses."""
    named = xr.Dataset({name: value.reset_coords(drop=True) for name, value in values.items()})
    for marks in plotting.dots(named.to_dataarray(x, y), x, ax=ax).collections:
        marks.set_color("0.3")
