"""Figures of the gap between the training gradient and the gradient on all data."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting

SMALLEST_SHOWN = 1e-3  # A logarithmic axis has no room for an exact zero.


def plot_gap(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The median gap over training, with its noise floor."""
    ax = plotting.curves(result.gap, "step", ax=ax, median=True, label="gap")
    plotting.curves(result.floor, "step", ax=ax, median=True, label="noise floor", color="0.4")
    ax.set_yscale("symlog", linthresh=SMALLEST_SHOWN, linscale=0.5)
    ax.set_ylim(bottom=-SMALLEST_SHOWN / 2)
    ax.set_ylabel("UDDR gap")
    ax.legend()
    return ax


def plot_layer_gap(layer_gap: xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """The gap of updating each layer alone, a dot for each repeat."""
    ax = plotting.dots(layer_gap.dropna("layer", how="all"), "layer", ax=ax)
    ax.set_yscale("symlog", linthresh=SMALLEST_SHOWN, linscale=0.5)
    ax.tick_params("x", labelrotation=30)
    ax.set_ylabel("gap of this layer alone")
    return ax


def plot_combinations(examples: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """An `image` for each (picture, colour), crossed where it is not `seen` in training."""
    ax = ax or plotting.panels(1)[0]
    tiles = examples.image.transpose("picture", "colour", "height", "width", "channel").values
    tiles = np.pad(tiles.clip(0, 1), [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1)
    n = len(tiles)
    extent: Any = (-0.5, n - 0.5, n - 0.5, -0.5)
    ax.imshow(np.vstack([np.hstack(list(row)) for row in tiles]), extent=extent)
    rows, columns = np.nonzero(~examples.seen.transpose("picture", "colour").values)
    ax.scatter(
        columns + 0.25, rows - 0.25, 90, "white", marker="X", edgecolors="black", linewidths=0.6
    )
    ax.set_xticks(range(n), examples.colour.values)
    ax.set_yticks(range(n), examples.picture.values, parse_math=False)
    ax.set_title("Crosses mark the test combinations")
    ax.spines[:].set_visible(False)
    return ax
