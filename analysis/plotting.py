"""The look of all figures, and the two kinds of plot that every instrument uses."""

from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]
REFERENCE: dict[str, Any] = {"color": "0.35", "linestyle": ":", "linewidth": 1.2}


def use_style() -> None:
    plt.rc("axes", prop_cycle=plt.cycler(color=COLOURS), titlesize=10.5)
    plt.rc("axes.spines", top=False, right=False)
    plt.rc("figure", dpi=100, figsize=(5, 3.4))
    plt.rc("figure.constrained_layout", use=True)
    plt.rc("legend", frameon=False, fontsize=9)


def panels(
    count: int,
    figure: FigureBase | None = None,
    *,
    size: tuple[float, float] | None = None,
    **options: Any,
) -> Any:
    """A row of axes, in a new figure unless one is given."""
    figure = figure or plt.figure(figsize=size or (min(4.6 * count, 11), 3.4), layout="constrained")
    return figure.subplots(1, count, squeeze=False, **options)[0]


def wide_panel(width: float = 6.5) -> Axes:
    return panels(1, size=(width, 3.4))[0]


def curves(
    values: xr.DataArray,
    x: str,
    hue: str | None = None,
    *,
    ax: Axes | None = None,
    median: bool = False,
    **style: Any,
) -> Axes:
    """The mean or median over `repeat` against `x`, over a band from the lowest to the highest."""
    ax = ax or panels(1)[0]
    for colour, label, part in groups(values, hue):
        part = part if "repeat" in part.dims else part.expand_dims("repeat")
        centre = part.median("repeat") if median else part.mean("repeat")
        (line,) = ax.plot(part[x], centre, **{"color": colour, "label": label, **style})
        low, high = part.min("repeat"), part.max("repeat")
        ax.fill_between(part[x], low, high, color=line.get_color(), alpha=0.18, linewidth=0)
    return _labelled(ax, values, x, hue)


def dots(values: xr.DataArray, x: str, hue: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A dot for each repeat and a bar at their mean, for each label along `x`."""
    ax = ax or (wide_panel() if hue else panels(1)[0])
    parts = list(groups(values, hue))
    places = np.arange(values.sizes[x])
    spacing = min(0.3, 0.8 / len(parts))
    for i, (colour, label, part) in enumerate(parts):
        centres = places + spacing * (i - (len(parts) - 1) / 2)
        heights = part.transpose(x, "repeat").values
        spread = spacing * np.linspace(-0.35, 0.35, heights.shape[1] + 2)[1:-1]
        ax.scatter(centres[:, None] + spread, heights, 18, color=colour, alpha=0.7, label=label)
        ax.hlines(heights.mean(1), centres - 0.4 * spacing, centres + 0.4 * spacing, colour)
    ax.set_xticks(places, [_words(label) for label in values[x].values])
    ax.set_xlim(-0.5, len(places) - 0.5)
    for place in places[1::2] if hue else []:
        ax.axvspan(place - 0.5, place + 0.5, color="0.96", zorder=0)
    # Inside the axes, the legend's dots would pass for data.
    return _labelled(ax, values, x, hue, loc="upper left", bbox_to_anchor=(1, 1))


def groups(values: Any, hue: str | None) -> Iterator[tuple[str, str | None, Any]]:
    """The colour, legend label and part of a result for each label along `hue`."""
    if hue is None:
        yield COLOURS[0], None, values
        return
    for i, label in enumerate(values[hue].values):
        yield COLOURS[i % len(COLOURS)], _words(label), values.isel({hue: i})


def _labelled(ax: Axes, values: xr.DataArray, x: str, hue: str | None, **place: Any) -> Axes:
    ax.set(xlabel=_words(x), ylabel=_words(values.name or ""))
    if hue is not None:
        ax.legend(title=_words(hue), title_fontsize=9, alignment="left", **place)
    return ax


def _words(name: object) -> str:
    return str(name).replace("_", " ")
