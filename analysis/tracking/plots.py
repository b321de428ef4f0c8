"""Figures of a tracker's result, and a view that follows the training."""

import io
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from analysis import plotting
from analysis.tracking.readings import COMPARISONS

# By group: each panel's axis, and the variables on it.
_PANELS = {
    "geometry": {"participation ratio": ["participation_ratio"], "velocity": ["velocity"]},
    "partition": {"local complexity": ["local_complexity"], "share of dead units": ["dead_share"]},
    "guidance": {"CKA with the likest layer": ["first_layer", "last_layer"]},
    "features": {"likeness to the step before": ["soft_overlap", "agreement"]},
    "gradients": {"gradient gap": ["gap", "floor"]},
}


def plot_group(name: str, group: xr.Dataset) -> list[Axes]:
    """One instrument's main curves along `step`, in a new figure."""
    return _drawn(_curves(name, group))


def plot_tracked(result: xr.DataTree) -> list[Axes]:
    """The main curves of every instrument, in one new figure."""
    groups = result.children.items()
    return _drawn([c for name, node in groups for c in _curves(name, node.to_dataset())])


class LiveView:
    """One picture in a notebook, which is replaced in place and stays in the saved file."""

    def __init__(self) -> None:
        self._shown: Any = None

    def update(self, result: xr.DataTree) -> None:
        from IPython.display import Image, display

        with plotting.collected() as figures:
            plot_tracked(result)
        for figure in figures:
            figure.savefig(file := io.BytesIO(), format="png", dpi=90)
            if self._shown is None:
                self._shown = display(Image(file.getvalue()), display_id=True)
            else:
                self._shown.update(Image(file.getvalue()))


def _curves(name: str, group: xr.Dataset) -> list[tuple[str, xr.Dataset]]:
    if {"dead", "units"} <= group.keys():
        group = group.assign(dead_share=group.dead.sum("layer") / group.units.sum("layer"))
    if "similarity" in group and "layer_b" in group.dims:
        best = group.similarity.max("layer_b").drop_vars("layer_a")
        group = group.assign(first_layer=best.isel(layer_a=0), last_layer=best.isel(layer_a=-1))
    single = [str(n) for n, v in group.items() if v.dims == ("step",) and v.dtype.kind in "biuf"]
    panels = _PANELS.get(name, {})
    if not panels or not all({*names} <= {*single} for names in panels.values()):
        panels = {}
        for variable in single:
            label = variable.removeprefix("train_").removeprefix("test_")
            panels.setdefault(label, []).append(variable)
    return [(label, group[names]) for label, names in panels.items()]


def _drawn(curves: list[tuple[str, xr.Dataset]]) -> list[Axes]:
    axes = [*plotting.panels(len(curves), across=3)] if curves else []
    for ax, (label, values) in zip(axes, curves, strict=True):
        for name, own in values.items():
            kind = plotting.words(str(name).removesuffix(f"_{label}"))
            ax.plot(own.step, own, marker=".", label=kind if len(values) > 1 else None)
        _mark_lost(ax, values)
        ax.set(xlabel="step", ylabel=plotting.words(label))
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if ax.get_legend_handles_labels()[1]:
            ax.legend(title=plotting.words(label) if len(values) > 1 else None)
    return axes


def _mark_lost(ax: Axes, values: xr.Dataset) -> None:
    """A line passes over a NaN in silence, so a run that diverges would only seem to stop."""
    is_lost = ~np.isfinite(values.to_dataarray().values)
    if values.keys() <= COMPARISONS:
        steps = values.step.values[1:][is_lost.all(0)[1:]]
    else:
        steps = values.step.values[is_lost.any(0)]
    if len(steps):
        along_top = ax.get_xaxis_transform()
        heights = np.full(len(steps), 0.97)
        ax.plot(steps, heights, "rx", transform=along_top, label="NaN or infinite")
