"""A paper's claims, each with the tests that bear on it, and one picture of the main ones."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import catalogue, plotting
from analysis.notebook import claims, tables

CAPTION = (
    "A claim holds if all its tests hold, and fails if any of them fails. Each row shows the first "
    "test that has the claim's verdict. The dot and bar are its effect and 95% interval, and the "
    "shade is where it holds. A diamond is the published effect, where the paper gives one in the "
    "same units. Each row has its own scale."
)
_PRECEDENCE = ["fails", "inconclusive", "not tested", "holds"]
_WIDTH, _LINE, _GAP = 11.5, 0.155, 0.11  # Inches.
_LEFT, _LETTERS = (0, 4.7, 9.15), (68, 36, 35)  # The edge and width of each column of text.
_CENTRE, _REACH = 8.15, 0.8

Test = dict[str, Any]  # A row of a result's claims.


class Entry(NamedTuple):
    """What the paper says once, however many tasks and arms we test it on."""

    statement: str
    tests: list[Test]
    is_main: bool = True

    @property
    def deciding(self) -> Test:
        return min(self.tests, key=lambda test: _PRECEDENCE.index(test["verdict"]))

    @property
    def verdict(self) -> str:
        return self.deciding["verdict"]


def tests_in(found: xr.Dataset) -> list[Test]:
    """Those of a result's claims that come from the paper, with their effects in words."""
    texts = claims.table(found)
    intervals = texts["95% interval"].map(lambda text: f" ({text})" if text else "")
    rows = claims.rows(found).assign(measured=(texts.effect + intervals).to_numpy())
    return rows[rows.origin == "paper"].to_dict("records")


def entries(notebook: str | None, tests: Sequence[Test]) -> list[Entry]:
    """As the notebook's outline groups them. A test that it does not list stands alone."""
    file = catalogue.FOLDER / "outlines" / f"{notebook}.yaml"
    outline = catalogue.read_yaml(file) if file.exists() else {}
    left, found = {f"{test['experiment']}: {test['claim']}": test for test in tests}, []
    for part, listed in outline.items():
        for statement, patterns in listed.items():
            own = [left.pop(key) for one in patterns for key in [*left] if fnmatchcase(key, one)]
            found += [Entry(statement, own, part == "main")] if own else []
    return found + [Entry(test["claim"], [test], not outline) for test in left.values()]


def picture(papers: Mapping[str, Sequence[Entry]]) -> bytes | None:
    """A PNG of the main claims under each title. None if there are none."""
    if not any(entry.is_main for own in papers.values() for entry in own):
        return None
    figure = Figure()
    figure.set_layout_engine("none")
    ax, top = figure.add_axes((0.01, 0, 0.99, 1)), 0.0
    for title, own in papers.items():
        for heading, left in zip([title, "Published", "Ours"], _LEFT, strict=True):
            ax.text(left, top + _GAP, heading, va="top", weight="bold", size=10.5)
        top += 2 * _GAP + _LINE
        for entry in own:
            top += _draw(ax, entry, top) if entry.is_main else 0
    ax.set(xlim=(0, _WIDTH), ylim=(top + _GAP, 0))
    ax.set_axis_off()
    figure.set_size_inches(_WIDTH, top + _GAP)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def _draw(ax: Axes, entry: Entry, top: float) -> float:
    """Returns the height that it took."""
    test, colour = entry.deciding, tables.COLOURS[entry.verdict]
    alike = sum(other["verdict"] == entry.verdict for other in entry.tests)
    share = f" in {alike} of {len(entry.tests)} tests" if entry.tests[1:] else ""
    place = f", on {test['data']}" if "data" in test else ""
    quiet: dict[str, Any] = {"color": "0.4"}
    columns = [
        [(entry.statement, {}), (test["claim"] + place, quiet)],
        [(test["source"], {}), (test["published"], quiet)],
        [(entry.verdict + share, {"color": colour, "weight": "bold"}), (test["measured"], quiet)],
    ]
    height = 0.0
    for texts, left, letters in zip(columns, _LEFT, _LETTERS, strict=True):
        y = top + _GAP / 2
        for text, style in texts:
            for line in textwrap.wrap(text, letters):
                ax.text(left, y, line, va="top", size=8.5, parse_math=False, **style)
                y += _LINE
        height = max(height, y - top + _GAP / 2)
    ax.axhline(top, color="0.88", linewidth=0.6)
    _draw_effects(ax, test, top + height / 2, colour)
    return height


def _draw_effects(ax: Axes, test: Test, y: float, colour: str) -> None:
    region = claims.bounds(test["region"])
    values = [test[name] for name in ("low", "high", "effect", "published_effect")]
    scale = 1.1 * max(abs(value) for value in [*values, *region, 1e-300] if math.isfinite(value))
    low, high, effect, published = (_CENTRE + _REACH * value / scale for value in values)
    left, right = (_CENTRE + _REACH * min(1, max(-1, edge / scale)) for edge in region)
    ax.fill_between([left, right], y - 0.12, y + 0.12, **plotting.MARGIN)
    ax.vlines(_CENTRE, y - 0.12, y + 0.12, "0.5", linewidth=0.7)
    ax.plot(published, y, "D", color="black", markerfacecolor="none", markersize=6.5)
    ax.plot([low, high], [y, y], color=colour, linewidth=1.6)
    ax.plot(effect, y, "o", color=colour, markersize=4.5)
