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
_MEANINGS = {
    "participation ratio": "The participation ratio counts the input directions that the network "
    "responds to.",
    "velocity": "The velocity says how far those directions have turned since the step before.",
    "local complexity": "Local complexity counts the units that switch near an example.",
    "share of dead units": "A dead unit is off near all the examples.",
    "CKA with the likest layer": "The first and the last layer are each compared with all layers "
    "of the guide, which by default is the model as first measured. 1 means alike.",
    "likeness to the step before": "The soft overlap compares the top features, and the agreement "
    "the predictions. 1 means unchanged.",
    "gradient gap": "The gap says how much better the test loss would be served by a gradient that "
    "included test data. The floor is the gap between two samples of the training data.",
}


def caption(name: str, group: xr.Dataset) -> str:
    """What `plot_group` shows."""
    labels = [label for label, _ in _curves(name, group)]
    shown = " and the ".join(label.replace("_", " ") for label in labels)
    meanings = [_MEANINGS[label] for label in labels if label in _MEANINGS]
    return " ".join([f"The {shown} at each step that was measured.", *meanings])


def summary(result: xr.DataTree) -> str:
    """Where the curves of the first instrument start and end."""
    name, node = next(iter(result.children.items()))
    changes = []
    for _, curves in _curves(name, node.to_dataset()):
        for variable, values in curves.items():
            # A comparison with the step before has no first value.
            start, end = values.values[[int(variable in COMPARISONS and values.size > 1), -1]]
            changes.append(f"the {variable} went from {start:.3g} to {end:.3g}".replace("_", " "))
    first, last = result.step.values[[0, -1]]
    said = ", ".join(changes) or f"the tracker measured {name}"
    return f"Between steps {first:,} and {last:,}, {said}."


def plot_group(name: str, group: xr.Dataset) -> list[Axes]:
    """One instrument's main curves along `step`, in a new figure."""
    return _drawn(_curves(name, group))


def plot_tracked(result: xr.DataTree) -> list[Axes]:
    """The main curves of every instrument, in one new figure."""
    groups = result.children.items()
    return _drawn([c for name, node in groups for c in _curves(name, node.to_dataset())])


def show_live(result: xr.DataTree, handle: Any) -> Any:
    """Show the curves in a notebook. With the handle that this returns, they replace the last."""
    from IPython.display import Image, display

    with plotting.collected() as figures:
        plot_tracked(result)
    for figure in figures:
        figure.savefig(file := io.BytesIO(), format="png", dpi=90)
        if handle is None:
            return display(Image(file.getvalue()), display_id=True)
        handle.update(Image(file.getvalue()))
    return handle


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
        _scale_steps(ax, values.step.values)
        if ax.get_legend_handles_labels()[1]:
            ax.legend(title=plotting.words(label) if len(values) > 1 else None)
    return axes


def _scale_steps(ax: Axes, steps: np.ndarray) -> None:
    """Logarithmic, if the middle step is nearer the ends' geometric mean than their plain one."""
    first, middle, last = np.quantile(steps[steps > 0] if steps.any() else 0, [0, 0.5, 1])
    if last < 4 * first or middle - np.sqrt(first * last) >= (first + last) / 2 - middle:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    elif steps[0] > 0:
        ax.set_xscale("log")
    else:  # Step 0 stands half a decade before the others.
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(first)), linscale=0.5)
        ax.autoscale_view()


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
