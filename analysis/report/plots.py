"""Figures for results that bring none: a merged sweep, and an experiment without a `figure`."""

import textwrap
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from analysis import plotting
from analysis.notebook import claims

_AT_ONCE = 3  # Panels in a figure.


def plot_group(group: xr.Dataset) -> None:
    """Each number that varies along at most two dimensions, besides the repeats."""
    numbers = [v.squeeze([d for d in v.dims if v.sizes[d] == 1], drop=True) for v in group.values()]
    shown = [v for v in numbers if v.dtype.kind in "biuf" and len({*v.dims} - {"repeat"}) <= 2]
    shown = [v for v in shown if v.ndim < 2 or min(v.shape) <= 20][:6]
    for ax, values in zip(
        plotting.panels(len(shown), across=3) if shown else (), shown, strict=True
    ):
        values = (
            values.astype(float)
            if "repeat" in values.dims
            else values.astype(float).expand_dims("repeat")
        )
        values = values if values.ndim > 1 else values.expand_dims(runs=["all"])
        x, *hue = sorted(
            (str(d) for d in values.dims if d != "repeat"), key=lambda d: -values.sizes[d]
        )
        draw: Any = (
            plotting.curves
            if values[x].dtype.kind in "iuf" and values.sizes[x] > 2
            else plotting.dots
        )
        draw(values, x, *hue, ax=ax)


def plot_effects(found: xr.Dataset, grid: Mapping[str, list[Any]]) -> None:
    """Each claim's effect and interval along a sweep's first parameter, for each of the others."""
    across, *others = grid
    places = np.arange(len(grid[across]))
    lines = [*product(*(range(len(grid[name])) for name in others))]
    for start in range(0, found.sizes["claim"], _AT_ONCE):
        some = range(start, min(start + _AT_ONCE, found.sizes["claim"]))
        for ax, i in zip(plotting.panels(len(some)), some, strict=True):
            claim = found.isel(claim=i)
            for j, line in enumerate(lines):
                own = claim.isel(dict(zip(others, line, strict=True)))
                x = places + 0.5 * (j - (len(lines) - 1) / 2) / len(lines)
                label = ", ".join(
                    f"{name} {grid[name][k]}" for name, k in zip(others, line, strict=True)
                )
                (marks,) = ax.plot(x, own.effect, "o", label=plotting.literal(label) or None)
                ax.vlines(x, own.low, own.high, marks.get_color())
            if region := max(claim.region.values.flat):
                edges = [edge for edge in claims.bounds(region) if np.isfinite(edge)]
                ax.update_datalim([(0, edge) for edge in edges])
                ax.autoscale_view()
                limits = ax.get_ylim()
                ax.axhspan(
                    *np.clip(claims.bounds(region), *limits), label="holds", **plotting.MARGIN
                )
                ax.set_ylim(limits)
            ax.set_title(textwrap.fill(str(claim.claim.item()), 42), parse_math=False)
            ax.set_xticks(places, [*map(str, grid[across])], parse_math=False)
            ax.set(xlabel=across, ylabel="effect", xlim=(-0.5, len(places) - 0.5))
