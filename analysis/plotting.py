"""The look of all figures, and the kinds of plot that every instrument uses."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, FigureBase
from matplotlib.text import Text

from analysis import legends

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]
REFERENCE: dict[str, Any] = {"color": "0.35", "linestyle": ":", "linewidth": 1.2}
REFERENCE["gid"] = "reference"
MARGIN: dict[str, Any] = {"color": "#F6E8C3", "zorder": 0, "linewidth": 0, "gid": "reference"}

# Before an underscore, this invisible letter stops matplotlib from leaving a label out of a legend.
KEEP = "\N{ZERO WIDTH SPACE}"
_FORMULA_OR_DOLLAR = re.compile(r"(?<!\\)\$(?:(?!\s)[^$\n]+(?<![\s\\])\$)?")
_TALLEST = 8.5  # Inches, of a figure that is fitted to a column.
_ROUNDS = 6  # Of making room in it.

_names: set[str] = set()  # Those of the user's names that matplotlib would not show as they are.
_COLUMN: ContextVar[float | None] = ContextVar("column", default=None)
_COLLECTED: ContextVar[list[Figure] | None] = ContextVar("collected", default=None)


def use_style() -> None:
    """Give all later figures the look of the notebooks' own."""
    plt.rc("axes", prop_cycle=plt.cycler(color=COLOURS), titlesize=10.5)
    plt.rc("axes.spines", top=False, right=False)
    plt.rc("figure", dpi=100, figsize=(5, 3.4))
    plt.rc("figure.constrained_layout", use=True)
    plt.rc("legend", frameon=False, fontsize=9)


def new_figure(size: tuple[float, float]) -> Figure:
    if (figures := _COLLECTED.get()) is None:
        return plt.figure(figsize=size, layout="constrained")
    figures.append(Figure(size, layout="constrained"))
    return figures[-1]


@contextmanager
def collected() -> Iterator[list[Figure]]:
    """Gather the figures that the block draws, in our style, and keep Jupyter from showing them."""
    figures: list[Figure] = []
    token, earlier = _COLLECTED.set(figures), {*plt.get_fignums()}
    try:
        use_style()
        yield figures
    finally:
        _COLLECTED.reset(token)
        for number in sorted({*plt.get_fignums()} - earlier):
            figures.append(plt.figure(number))
            plt.close(number)
    for figure in figures:
        finish(figure)


def finish(figure: Figure) -> None:
    """Place its legends, and let the names that were noted stand as they are written."""
    for ax in figure.axes if _names else ():
        artists: list[Any] = [*ax.get_children(), *ax.containers]
        for artist in artists:
            label = str(artist.get_label())
            if label.startswith("_") and _names & {label, re.split("[ ,]", label)[0]}:
                artist.set_label(KEEP + label)
    width = _COLUMN.get()
    legends.move_out(figure, 1.2 * width if width else None)  # A column's text is smaller.
    if _names:
        for text in figure.findobj(Text):
            if not text.get_parse_math():  # It would show the backslashes.
                note_names(text.get_text())
                text.set_parse_math(True)
        reword(figure, _with_names_as_text)


def note_names(thing: Any) -> None:
    """Tell `finish` the texts in a result or among parameters, of which none is a formula."""
    if isinstance(thing, str):
        if "$" in thing or thing.startswith("_"):
            _names.add(thing)
    elif isinstance(thing, xr.DataTree):
        note_names([node.to_dataset() for node in thing.subtree])
    elif isinstance(thing, xr.Dataset):
        texts = [v for v in thing.variables.values() if v.dtype.kind in "UO"]
        note_names([text for variable in texts for text in variable.values.flat])
        note_names([*thing.variables, *thing.dims, thing.attrs])
    elif isinstance(thing, Mapping | list):
        for part in thing.values() if isinstance(thing, Mapping) else thing:
            note_names(part)


def _with_names_as_text(text: str) -> str:
    """A label may join a name and a formula, and may hold only a piece of a long name."""

    def escaped(found: re.Match[str]) -> str:
        is_formula = len(found[0]) > 1 and not any(found[0] in name for name in _names)
        return found[0] if is_formula else _escaped(found[0])

    for name in sorted(_names - {"$"}, key=len, reverse=True) if "$" in text else ():
        text = re.sub(rf"(?<!\\){re.escape(name)}", lambda found: _escaped(found[0]), text)
    return _FORMULA_OR_DOLLAR.sub(escaped, text).removeprefix(KEEP)


def panels(
    count: int,
    figure: FigureBase | None = None,
    *,
    size: tuple[float, float] | None = None,
    across: int | None = None,
    **options: Any,
) -> Any:
    """Axes in a row, or in rows of `across`, in a new figure unless one is given."""
    across = min(across or count, count)
    if figure is None and (width := _COLUMN.get()) and width < min(2.6 * across, 6):
        across, options = (2 if count > 3 else 1), {"sharey": options.get("sharey", False)}
        size = width, -(-count // across) * min(2.1, 1.15 * width / across)
    down = -(-count // across)
    size = size or (min(4.6 * across, 11), 3.4 * down)
    figure = figure or new_figure(size)
    axes = figure.subplots(down, across, squeeze=False, **options).ravel()
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


@contextmanager
def for_a_column(width: float) -> Iterator[None]:
    """Lay figures out for this many inches, with text that stays text in PDF and SVG."""
    token = _COLUMN.set(width)
    settings: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "lines.linewidth": 1.1}
    try:
        with plt.rc_context(settings):
            yield
    finally:
        _COLUMN.reset(token)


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
        if part.sizes["repeat"] > 1:
            band = ax.fill_between(part[x], low, high, color=line.get_color(), linewidth=0)
            band.set(alpha=0.18, gid=legends.RANGE)
    return _labelled(ax, values, x, hue)


def dots(
    values: xr.DataArray,
    x: str,
    hue: str | None = None,
    *,
    ax: Axes | None = None,
    colours: Sequence[str] | None = None,
) -> Axes:
    """A dot for each repeat and a bar at their mean, for each label along `x`.

    Without a `hue`, each of those labels may have its own among `colours`.
    """
    ax = ax or (wide_panel() if hue else panels(1)[0])
    parts = list(groups(values, hue))
    places = np.arange(values.sizes[x])
    spacing = min(0.3, 0.8 / len(parts))
    for i, (colour, label, part) in enumerate(parts):
        centres = places + spacing * (i - (len(parts) - 1) / 2)
        heights = part.transpose(x, "repeat").values
        spread = spacing * np.linspace(-0.35, 0.35, heights.shape[1] + 2)[1:-1]
        shades = np.repeat(colours, len(spread)) if colours else colour
        ax.scatter(centres[:, None] + spread, heights, 18, color=shades, alpha=0.7, label=label)
        ends = centres - 0.4 * spacing, centres + 0.4 * spacing
        ax.hlines(heights.mean(1), *ends, colours or colour, gid=legends.MEAN)
    ax.set_xticks(places, [words(label) for label in values[x].values])
    ax.set_xlim(-0.5, len(places) - 0.5)
    for place in places[1::2] if hue else []:
        ax.axvspan(place - 0.5, place + 0.5, color="0.96", zorder=0, gid="stripe")
    # Inside the axes, the legend's dots would pass for data.
    return _labelled(ax, values, x, hue, loc="upper left", bbox_to_anchor=(1, 1))


def ranked(values: xr.DataArray, y: str, *, highest: bool = False, ax: Axes | None = None) -> Axes:
    """As `dots`, but a row for each label, with the lowest mean on top, or else the `highest`."""
    ax = ax or panels(1)[0]
    values = values.sortby(values.mean("repeat") * (-1 if highest else 1)).transpose(y, "repeat")
    places = np.arange(values.sizes[y])
    ax.scatter(values, places.repeat(values.sizes["repeat"]), 18, color="0.4", alpha=0.6)
    ax.vlines(values.mean("repeat"), places - 0.3, places + 0.3, "black", gid=legends.MEAN)
    ax.set_yticks(places, [words(label) for label in values[y].values])
    ax.set(xlabel=words(values.name or ""), ylabel=words(y), ylim=(len(places) - 0.5, -0.5))
    return ax


def groups(values: Any, hue: str | None) -> Iterator[tuple[str, str | None, Any]]:
    """The colour, legend label and part of a result for each label along `hue`."""
    if hue is None:
        yield COLOURS[0], None, values
        return
    for i, label in enumerate(values[hue].values):
        yield COLOURS[i % len(COLOURS)], words(label), values.isel({hue: i})


def _labelled(ax: Axes, values: xr.DataArray, x: str, hue: str | None, **place: Any) -> Axes:
    ax.set(xlabel=words(x), ylabel=words(values.name or ""))
    if hue is not None:
        ax.legend(title=words(hue), title_fontsize=9, alignment="left", **place)
    return ax


def words(name: object) -> str:
    """A variable's name, as it stands on an axis."""
    spaced = re.sub(r"(^_+)|_", lambda found: found[1] or " ", str(name))
    return literal(re.sub(r"\br2$", "R²", spaced))


def literal(name: object) -> str:
    """A name that matplotlib shows as it is written, also in a legend."""
    text = _escaped(str(name))
    return KEEP + text if text.startswith("_") else text


def _escaped(text: str) -> str:
    return re.sub(r"(?<!\\)\$", r"\\$", text)


def fit_width(figure: Figure, width: float) -> None:
    """Give it that width in inches, and text of a size that suits a paper."""
    across, down = figure.get_size_inches()
    is_mosaic = len(figure.axes) > 8
    if across != width:
        figure.set_size_inches(width, down * width / across if is_mosaic else min(down, 2.4))
    for text in figure.findobj(Text):
        text.set_fontsize(min(float(text.get_fontsize()), 6 if is_mosaic else 7))
    for ax in figure.axes:
        ax.tick_params(which="both", labelsize=6, pad=1.5)
    engine: Any = figure.get_layout_engine()
    if is_mosaic and engine:
        engine.set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)
    for _ in range(_ROUNDS):
        figure.draw_without_rendering()
        needs = [_heightening(ax) for ax in figure.axes]
        taller = min(_TALLEST, figure.get_figheight() * max(needs, default=1))
        if taller > figure.get_figheight():
            figure.set_figheight(taller)
        elif not any([_wrapped(figure), *[_spaced(ax) for ax in figure.axes]]):
            break


def reword(figure: Figure, change: Callable[[str], str]) -> None:
    """Pass all its text through a function."""
    axes = [axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)]
    for axis in axes:
        before = [label.get_text() for label in axis.get_ticklabels()]
        if (after := [*map(change, before)]) != before:
            axis.set_ticks(axis.get_ticklocs(), after)
    ticks = {label for axis in axes for label in axis.get_ticklabels()}
    for text in {*figure.findobj(Text)} - ticks:
        text.set_text(change(text.get_text()))


def shown_ticks(axis: Axis) -> list[Text]:
    """Its labels that are in view, in order."""
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_ticklocs(), axis.get_major_ticks(), strict=False)
    inside = sorted((t for t in ticks if low - 1e-9 <= t[0] <= high + 1e-9), key=lambda t: t[0])
    labels = (label for _, tick in inside for label in (tick.label1, tick.label2))
    return [t for t in labels if axis.axes.axison and t.get_visible() and t.get_text()]


def crowded(labels: list[Text]) -> bool:
    """Slanted labels pass each other if their ends are a line apart."""
    boxes = [label.get_window_extent() for label in labels]
    if labels and labels[0].get_rotation() % 90:
        line = 1.5 * float(labels[0].get_fontsize()) * labels[0].figure.dpi / 72
        return any(abs(b.x1 - a.x1) < line for a, b in pairwise(boxes))
    return any(a.expanded(1.08, 1).overlaps(b.expanded(1.08, 1)) for a, b in pairwise(boxes))


def _are_names(labels: list[Text]) -> bool:
    return any(label.get_text()[:1].isalpha() for label in labels)


def _heightening(ax: Axes) -> float:
    """By how much the figure must grow, for rows of names or for a panel that legends squash."""
    labels = shown_ticks(ax.yaxis)
    is_squashed = labels and ax.get_aspect() == "auto" and ax.bbox.height < 0.6 * ax.figure.dpi
    return 1.3 if is_squashed or (_are_names(labels) and crowded(labels)) else 1


def _spaced(ax: Axes) -> bool:
    """Turn crowded names, and thin out whatever is still crowded."""
    changed = False
    for axis in (ax.xaxis, ax.yaxis):
        if not crowded(labels := shown_ticks(axis)):
            continue
        changed, angle = True, labels[0].get_rotation()
        if axis is ax.xaxis and angle < 90 and (angle or _are_names(labels)):
            slant = {"rotation": 90, "va": "center"} if angle else {"rotation": 40, "va": "top"}
            plt.setp(axis.get_ticklabels(), ha="right", rotation_mode="anchor", **slant)
        else:
            places = [label.get_position()[0 if axis is ax.xaxis else 1] for label in labels[::2]]
            axis.set_ticks(places, [label.get_text() for label in labels[::2]])
    return changed


def _wrapped(figure: Figure) -> bool:
    """Break titles and axis names that are longer than their panel."""
    dpi, changed = figure.dpi, False
    texts = [(text, figure.bbox.width, "width") for text in figure.texts]
    for ax in figure.axes:
        centre = (ax.bbox.x0 + ax.bbox.x1) / 2
        room = min(ax.bbox.width + 0.15 * dpi, 2 * centre, 2 * (figure.bbox.width - centre))
        texts += [(ax.title, room, "width"), (ax.xaxis.label, room, "width")]
        texts.append((ax.yaxis.label, ax.bbox.height + 0.05 * dpi, "height"))
    for text, room, side in texts:
        words, length = text.get_text(), getattr(text.get_window_extent(), side)
        has_long_formula = any(" " in formula for formula in words.split("$")[1::2])
        if words and length > room and not has_long_formula:
            letters = int(max(map(len, words.splitlines())) * room / length)
            text.set_text(textwrap.fill(words, max(letters, 1), break_long_words=False))
            changed |= text.get_text() != words
    return changed
