"""One picture of the papers' own claims: what each published, and what was measured."""

import io
import math
import textwrap
from collections.abc import Iterator
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import plotting
from analysis.notebook import claims, tables

CAPTION = (
    "The dot and bar are the measured effect and its 95% interval, and the shade is where the "
    "claim holds. A diamond is the published effect, where the paper gives one in the same units. "
    "Each row has its own scale."
)
_WIDTH, _LINE, _GAP = 11, 0.155, 0.11  # Inches.
_LEFT, _LETTERS = (0, 4.2, 9.05), (62, 41, 30)  # The edge and width of each column of text.
_CENTRE, _REACH = 7.95, 0.85


def picture(title: str, found: xr.Dataset) -> bytes | None:
    """A PNG of a result's group `claims`. None if it holds no claim of a paper."""
    if not (rows := [*_rows(found)]):
        return None
    figure = Figure()
    figure.set_layout_engine("none")
    ax, top = figure.add_axes((0.01, 0, 0.99, 1)), 3 * _GAP + _LINE
    for heading, left in zip([title, "Published", "Measured"], _LEFT, strict=True):
        ax.text(left, 2 * _GAP, heading, va="top", weight="bold", size=10)
    for row in rows:
        top += _draw(ax, row, top)
    ax.set(xlim=(0, _WIDTH), ylim=(top + _GAP, 0))
    ax.set_axis_off()
    figure.set_size_inches(_WIDTH, top + _GAP)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def _rows(found: xr.Dataset) -> Iterator[dict[str, Any]]:
    numbers = claims.rows(found).to_dict("records")
    for row, text in zip(numbers, claims.table(found).to_dict("records"), strict=True):
        if row["origin"] == "paper":
            unbroken = text["95% interval"].replace(" ", "\N{NO-BREAK SPACE}")
            interval = f" ({unbroken})" if unbroken else ""
            yield row | {"measured": text["effect"] + interval}


def _draw(ax: Axes, row: dict[str, Any], top: float) -> float:
    """Returns the height that it took."""
    published = ": ".join(filter(None, [row["source"], row["published"]]))
    texts = [row["claim"], published, row["measured"]]
    lines = [textwrap.wrap(text, n) for text, n in zip(texts, _LETTERS, strict=True)]
    lines[2].insert(0, "")
    height, colour = _GAP + _LINE * max(map(len, lines)), tables.COLOURS[row["verdict"]]
    style: dict[str, Any] = {"va": "top", "size": 8.5, "parse_math": False}
    for wrapped, left in zip(lines, _LEFT, strict=True):
        ax.text(left, top + _GAP / 2, "\n".join(wrapped), **style)
    ax.text(_LEFT[2], top + _GAP / 2, row["verdict"], color=colour, weight="bold", **style)
    ax.axhline(top, color="0.88", linewidth=0.6)
    _draw_effects(ax, row, top + height / 2, colour)
    return height


def _draw_effects(ax: Axes, row: dict[str, Any], y: float, colour: str) -> None:
    region = claims.bounds(row["region"])
    values = [row[name] for name in ("low", "high", "effect", "published_effect")]
    scale = 1.1 * max(abs(value) for value in [*values, *region, 1e-300] if math.isfinite(value))
    low, high, effect, published = (_CENTRE + _REACH * value / scale for value in values)
    left, right = (_CENTRE + _REACH * min(1, max(-1, edge / scale)) for edge in region)
    ax.fill_between([left, right], y - 0.12, y + 0.12, **plotting.MARGIN)
    ax.vlines(_CENTRE, y - 0.12, y + 0.12, "0.5", linewidth=0.7)
    ax.plot(published, y, "D", color="black", markerfacecolor="none", markersize=6.5)
    ax.plot([low, high], [y, y], color=colour, linewidth=1.6)
    ax.plot(effect, y, "o", color=colour, markersize=4.5)
