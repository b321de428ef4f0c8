"""Figures of the similarity between layers."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from analysis import plotting

_MOST_LABELS = 12
_COLOURS = "magma"


def plot_similarity(
    similarity: xr.DataArray, *, ax: Axes | None = None, colorbar: bool = True
) -> Axes:
    """similarity(layer_a, layer_b) as a heat map, with a's layers across."""
    ax = ax or plotting.panels(1)[0]
    values = similarity.transpose("layer_b", "layer_a")
    image = ax.imshow(values, vmin=0, vmax=1, origin="lower", aspect="auto", cmap=_COLOURS)
    for axis, labels in [(ax.xaxis, values.layer_a.values), (ax.yaxis, values.layer_b.values)]:
        axis.set_ticks(
            _thinned(np.arange(len(labels))), _thinned(labels), fontsize=8, parse_math=False
        )
    ax.tick_params("x", labelrotation=90)
    ax.set(xlabel="layer of model a", ylabel="layer of model b")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="CKA")
    return ax


def plot_layer_map(
    similarity: xr.DataArray, paired: xr.DataArray, *, ax: Axes | None = None
) -> Axes:
    """Model b's layers beside a's, with a line coloured by CKA wherever `paired` is true."""
    ax = ax or plotting.panels(1)[0]
    values = similarity.transpose("layer_b", "layer_a").values
    rows, columns = np.nonzero(paired.transpose("layer_b", "layer_a").values)
    left, right = (np.linspace(0, 1, n) for n in values.shape)
    segments = [[(0, left[i]), (1, right[j])] for i, j in zip(rows, columns, strict=True)]
    ax.add_collection(LineCollection(segments, colors="0.6", linewidths=4.2))
    lines = LineCollection(segments, array=values[rows, columns], cmap=_COLOURS, linewidths=3)
    lines.set_clim(0, 1)
    ax.add_collection(lines)
    sides = [(0, left, rows, similarity.layer_b), (1, right, columns, similarity.layer_a)]
    for x, heights, used, names in sides:
        ax.scatter(np.full_like(heights, x), heights, 9, color="0.3", zorder=3)
        for i in _thinned(np.unique(used)):
            offset, side = (0.08, "left") if x else (-0.08, "right")
            name = plotting.literal(names.values[i])
            ax.text(x + offset, float(heights[i]), name, ha=side, va="center", fontsize=8)
    ax.set(xlim=(-0.8, 1.8), ylim=(-0.04, 1.04), yticks=[])
    ax.set_xticks([0, 1], ["guide", "target"])
    ax.spines[:].set_visible(False)
    return ax


def plot_pairs(similarity: xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """similarity(step, pair) from a Guidance's history, with a line for each pair.

    The colour bar numbers them as the coordinate `pair` does.
    """
    ax = ax or plotting.panels(1)[0]
    values = similarity.transpose("pair", "step")
    count = values.sizes["pair"]
    shades = ScalarMappable(Normalize(-0.5, count - 0.5), colormaps["viridis"].resampled(count))
    for place, curve in enumerate(values):
        ax.plot(values.step, curve, color=shades.to_rgba(np.array(place)), linewidth=1.2)
    ax.set(xlabel="step", ylabel="similarity on the training batch")
    bar = ax.figure.colorbar(shades, ax=ax, label="pair, from the input")
    bar.set_ticks(
        _thinned(np.arange(count)).tolist(), labels=[*map(str, _thinned(values.pair.values))]
    )
    return ax


def _thinned(items: np.ndarray) -> np.ndarray:
    return items[:: -(-len(items) // _MOST_LABELS)]
