"""The main figure of each experiment. A colour is a model, and a dot is a repeat."""

import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.notebook import scores

PANELS = {  # An experiment's main variable, and the names of its axes.
    "fit": ("validation_{}", "learning rate", "validation {}"),
    "geometry": ("top_share", "class differences", "share in its top directions"),
    "partition": ("share_switching", "network", "share of units switching"),
    "guidance": ("test_{}", "training", "test {}"),
    "features": ("feature_overlap", "network", "overlap with a trained twin"),
    "gradients": ("gap", "gap", "gradient gap"),
}


def shortened(values: xr.DataArray) -> xr.DataArray:
    short = [name if len(name) <= 30 else f"…{name[-29:]}" for name in values.model.values]
    return values.assign_coords(model=short)


def by_model(values: xr.DataArray, ax: Axes, **words: str) -> Axes:
    values = shortened(values)
    if "lr" in values.dims:
        plotting.curves(values, "lr", "model", ax=ax, marker="o").set_xscale("log")
        ax.minorticks_off()
        ax.set_xticks(values.lr, [f"{rate:.2g}" for rate in values.lr.values])
    else:
        plotting.dots(values, str(values.dims[-1]), "model", ax=ax)
    ax.set(**words)
    return ax


def draw(name: str, result: xr.Dataset, ax: Axes) -> Axes:
    variable, across, up = PANELS[name]
    if name == "gradients" and (result.gap > 0).any():
        ax.set_yscale("log", subs=[2, 5])
        ax.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
    values = result[variable.format(scores.kind(result))]
    return by_model(values, ax, xlabel=across, ylabel=up.format(scores.word(result)))
