"""Make a finished figure fit a paper's column, with no label over another."""

import textwrap
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.text import Text

_TALLEST = 8.5  # Inches.
_ROUNDS = 6


def fit(figure: Figure, width: float) -> None:
    """Give it that width in inches, and text of a size that suits a paper."""
    across, down = figure.get_size_inches()
    is_mosaic = len(figure.axes) > 8
    height = down if across == width else down * width / across if is_mosaic else min(down, 2.4)
    figure.set_size_inches(width, height)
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
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        before = [label.get_text() for label in axis.get_ticklabels()]
        if (after := [*map(change, before)]) != before:
            axis.set_ticks(axis.get_ticklocs(), after)
    ticks = {
        label for ax in figure.axes for label in [*ax.get_xticklabels(), *ax.get_yticklabels()]
    }
    for text in {*figure.findobj(Text)} - ticks:
        text.set_text(change(text.get_text()))


def shown_ticks(axis: Any) -> list[Text]:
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


def _heightening(ax: Any) -> float:
    """By how much the figure must grow, for rows of names or for a panel that legends squash."""
    labels = shown_ticks(ax.yaxis)
    is_squashed = labels and ax.get_aspect() == "auto" and ax.bbox.height < 0.6 * ax.figure.dpi
    return 1.3 if is_squashed or (_are_names(labels) and crowded(labels)) else 1


def _spaced(ax: Any) -> bool:
    """Turn crowded names, and thin out whatever is still crowded."""
    changed = False
    for axis in (ax.xaxis, ax.yaxis):
        if not crowded(labels := shown_ticks(axis)):
            continue
        changed, angle = True, labels[0].get_rotation()
        if axis is ax.xaxis and angle < 90 and (angle or _are_names(labels)):
            plt.setp(
                axis.get_ticklabels(),
                rotation=90 if angle else 40,
                ha="right",
                va="center" if angle else "top",
                rotation_mode="anchor",
            )
        else:
            kept = labels[::2]
            axis.set_ticks(
                [t.get_position()[axis is ax.yaxis] for t in kept], [t.get_text() for t in kept]
            )
    return changed


def _wrapped(figure: Figure) -> bool:
    """Break titles and axis names that are longer than their panel."""
    dpi, changed = figure.dpi, False
    texts: list[Any] = [(text, figure.bbox.width, "width") for text in figure.texts]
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
