"""Figures of the similarity between layers."""

import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting

_MOST_LABELS = 12


def plot_similarity(
    similarity: xr.DataArray, *, ax: Axes | None = None, colorbar: bool = True
) -> Axes:
    """similarity(layer_a, layer_b) as a heat map, with a's layers across."""
    ax = ax or plotting.panels(1)[0]
    values = similarity.transpose("layer_b", "layer_a")
    image = ax.imshow(values, vmin=0, vmax=1, origin="lower", aspect="auto", cmap="magma")
    for axis, labels in [(ax.xaxis, values.layer_a.values), (ax.yaxis, values.layer_b.values)]:
        stride = -(-len(labels) // _MOST_LABELS)
        axis.set_ticks(range(0, len(labels), stride), labels[::stride], fontsize=8)
    ax.tick_params("x", labelrotation=90)
    ax.set(xlabel="layer of model a", ylabel="layer of model b")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="CKA")
    return ax
