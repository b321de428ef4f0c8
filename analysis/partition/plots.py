"""Figures of local complexity and of exact slices."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from analysis import plotting


def plot_over_training(
    values: xr.DataArray, hue: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Curves against a logarithmic step axis that includes step 0."""
    ax = plotting.curves(values, "step", hue, ax=ax)
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set_xlim(0, int(values.step.max()))
    return ax


def plot_slice(partition: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The regions, tinted by `prediction` and marked with `anchor` points where these are given."""
    ax = ax or plotting.panels(1)[0]
    partition = partition.isel(region=partition.area.notnull())
    vertices = partition.vertices.transpose("region", "vertex", "axis").values
    vertices = np.where(np.isnan(vertices), vertices[:, :1], vertices)
    fill: object = "white"
    if "prediction" in partition:
        colours = plt.get_cmap("tab10")(partition.prediction.values.astype(int) % 10)
        fill = 0.45 * colours + 0.55
    thickness = float(np.clip(18 / np.sqrt(len(vertices)), 0.08, 0.6))
    regions = PolyCollection(
        list(vertices), facecolors=fill, edgecolors="0.1", linewidths=thickness
    )
    ax.add_collection(regions)
    if "anchor" in partition:
        s, t = partition.anchor.transpose("axis", ...).values
        ax.scatter(s, t, 50, color="white", edgecolors="black", zorder=3)
    ax.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect="equal")
    ax.set_title(f"{len(vertices):,} regions")
    ax.spines[:].set_visible(True)
    return ax
