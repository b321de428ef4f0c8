"""Figures of the gap between the training gradient and the gradient on all data."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.gradients.bias import from_vectors

SMALLEST_SHOWN = 1e-3
GAP_COLOUR = plotting.COLOURS[2]  # The first two stand for training and test data.


def plot_gap(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The median gap over training, with its noise floor."""
    ax = plotting.curves(result.gap, "step", ax=ax, median=True, label="gap", color=GAP_COLOUR)
    plotting.curves(result.floor, "step", ax=ax, median=True, label="noise floor", color="0.4")
    ax.legend()
    return gap_axis(ax)


def plot_gaps(gap: xr.DataArray, floor: xr.DataArray, x: str, *, ax: Axes | None = None) -> Axes:
    """A dot for each repeat's gap and floor, for each label along `x`."""
    ax = ax or plotting.panels(1)[0]
    places = np.arange(gap.sizes[x])
    sides = [(gap, "gap", GAP_COLOUR, -1), (floor, "noise floor", "0.5", 1)]
    for values, label, colour, side in sides:
        heights = values.transpose(x, "repeat").values
        spread = 0.17 * side + np.linspace(-0.12, 0.12, heights.shape[1] + 2)[1:-1]
        ax.scatter(places[:, None] + spread, heights, 18, color=colour, alpha=0.7, label=label)
    for place in places[1::2]:
        ax.axvspan(place - 0.5, place + 0.5, color="0.96", zorder=0, gid="stripe")
    ax.set_xticks(places, gap[x].values, parse_math=False)
    ax.set(xlabel=x, xlim=(-0.5, len(places) - 0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return gap_axis(ax)


def plot_layer_gap(
    layer_gap: xr.DataArray, floor: xr.DataArray | None = None, *, ax: Axes | None = None
) -> Axes:
    """The gap of updating each layer alone, a dot for each repeat, beside that layer's floor."""
    gap = layer_gap.dropna("layer", how="all")
    if floor is None:
        ax = gap_axis(plotting.dots(gap, "layer", ax=ax))
    else:
        ax = plot_gaps(gap, floor.sel(layer=gap.layer), "layer", ax=ax)
    ax.tick_params("x", labelrotation=90, labelsize=8)
    ax.set_ylabel("gap of this layer alone")
    return ax


def gap_axis(ax: Axes) -> Axes:
    """Logarithmic, with room for an exact zero."""
    ax.set_yscale("symlog", linthresh=SMALLEST_SHOWN, linscale=0.5)
    ax.set_ylim(-SMALLEST_SHOWN / 2, 3 * max(ax.dataLim.ymax, SMALLEST_SHOWN))
    ax.set_ylabel("gap")
    return ax


def plot_vectors(a: Any, b: Any, test_share: float = 0.5, *, ax: Axes | None = None) -> Axes:
    """Two gradients in the plane, their mixture c, and the case and gap that they give."""
    ax = ax or plotting.panels(1)[0]
    a, b = np.asarray(a, float), np.asarray(b, float)
    arrows = {"a, training": a, "b, test": b, "c, all data": a + test_share * (b - a)}
    ax.plot(*np.stack([a, b]).T, label="mixtures of a and b", **plotting.REFERENCE)
    for i, (label, (x, y)) in enumerate(arrows.items()):
        colour, width = plotting.COLOURS[i], (5, 3, 1.5)[i]
        marker: dict[str, Any] = {"marker": "o", "markevery": [1], "markersize": 4 + 1.5 * width}
        ax.plot([0, x], [0, y], color=colour, linewidth=width, label=label, **marker)
    found = from_vectors(a, b, test_share)
    reach = 1.15 * max(3, np.abs([a, b]).max())
    ax.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    ax.set(xlabel="first weight", ylabel="second weight")
    ax.set_title(f"case {found['case']}\nΔ = {found['delta']:.2g}, gap = {found['gap']:.3g}")
    ax.grid(color="0.92")
    return ax


def plot_split(counts: xr.DataArray, seen: xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """The number of examples of each combination of two labels, shaded where it is `seen`."""
    ax = ax or plotting.panels(1)[0]
    ax.imshow(seen, cmap="Blues", vmin=0, vmax=3, aspect="auto")
    if counts.size <= 150:
        for (row, column), count in np.ndenumerate(counts.values):
            ax.text(column, row, f"{count:,}", ha="center", va="center", fontsize=8)
    for axis, name in zip([ax.yaxis, ax.xaxis], counts.dims, strict=True):
        axis.set_ticks(range(counts.sizes[name]), counts[name].values, parse_math=False)
        axis.set_label_text(plotting.literal(name))
    ax.set_title("Training shows only the shaded combinations")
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
    ax.set(xlabel="colour", ylabel="picture", title="Crosses mark the test combinations")
    ax.spines[:].set_visible(False)
    return ax
