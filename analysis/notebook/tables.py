"""Claims and remarks as HTML. The styles are inline, since Jupyter strips all others."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import xarray as xr
from IPython.display import display
from matplotlib.figure import Figure

from analysis.notebook import claims

QUIET = "opacity:0.7;font-size:0.9em"

_CELL = "text-align:left;vertical-align:top;padding:0.3em 0.8em;max-width:none"
COLOURS = {"holds": "#00805c", "fails": "#c62828", "inconclusive": "#9a6f00", "not tested": "#777"}
_SHORT_ORIGINS = {"paper": "paper", "reviewer": "reviewers", "ours": "ours", "identity": "checks"}
_ABOUT_RATIOS = "An effect marked log₁₀ is a ratio: 1 means ten times, and −0.3 means half."
_WIDE = 'style="overflow-x:auto"'
_REMARK = "border-left:3px solid #e69f00;padding-left:0.6em;white-space:pre-wrap"


def paragraphs(lines: Iterable[str], style: str = "") -> str:
    return "".join(
        f'<p style="margin:0.3em 0;line-height:1.4;{style}">{escape(x)}</p>' for x in lines
    )


def remarks(lines: Iterable[str]) -> str:
    return paragraphs(lines, _REMARK)


@dataclass
class Card:
    """Sentences under a title, with a figure or a pandas table of their own."""

    title: str
    lines: list[str]
    colour: str = COLOURS["not tested"]
    exhibit: Any = None

    def html(self) -> str:
        shown = "" if self.exhibit is None else _exhibited(self.exhibit)
        title = paragraphs([self.title], f"font-weight:bold;color:{self.colour}")
        style = f"border-left:3px solid {self.colour};padding-left:0.8em;margin:0.8em 0"
        return f'<div style="{style}">{title}{paragraphs(self.lines)}{shown}</div>'


def findings(found: Iterable[Any]) -> str:
    """Sentences, cards and pandas tables."""
    return "".join(x.html() if isinstance(x, Card) else _exhibited(x) for x in found)


def _exhibited(thing: Any) -> str:
    if not isinstance(thing, Figure):
        return paragraphs([thing]) if isinstance(thing, str) else _frame(thing)
    thing.savefig(file := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img style="max-width:100%" alt="What the sentence above describes" src="{source}">'


def _frame(table: Any) -> str:
    html = re.sub(r"<(t[dh])\b", rf'<\1 style="{_CELL}"', table.to_html(border=0))
    return f"<div {_WIDE}>{html}</div>"


def totals(found: xr.Dataset) -> list[str]:
    """A line for each origin, since an identity that holds is no support for a paper."""
    groups = _by_origin(found).items()
    return [f"{_tally(*group)}." for group in groups] or ["There are no claims yet."]


def of_claims(found: xr.Dataset, *, named: bool = True, beside: Mapping[str, Any] = {}) -> str:
    """By origin, with their experiments if `named`. `beside` has others to compare, by title."""
    others = [{r["claim"]: r for r in _records(other)} for other in beside.values()]
    titles = ["Effect (95% interval)", "Expected", "Verdict", *map(escape, beside)]
    shown, identities = "", ""
    for origin, records in _by_origin(found).items():
        rows = _row([claims.ORIGINS[origin], *titles], "th")
        for row in records:
            about = f"{row['experiment']}: {row['control']}" if named else row["control"]
            cited = ": ".join(filter(None, [row["source"], row["published"]]))
            claim = escape(row["claim"]) + paragraphs([about, cited], f"{QUIET};margin:0")
            reason = paragraphs([row["reason"]], f"{QUIET};margin:0;max-width:18em")
            twins = (other.get(row["claim"]) for other in others)
            compared = [
                f"{_verdict(twin['verdict'])}<br>{_effect(twin)}" if twin else "" for twin in twins
            ]
            region = f'<span style="white-space:nowrap">{escape(row["region"])}</span>'
            rows += _row(
                [claim, _effect(row), region, _verdict(row["verdict"]) + reason, *compared]
            )
        if origin == "identity":
            is_broken = any(row["verdict"] == "fails" for row in records)
            identities = folded(_tally(origin, records), _table(rows), is_open=is_broken)
        else:
            shown += rows
    is_ratio = (found.scale == "log10 ratio").any()
    return _table(shown) + paragraphs([_ABOUT_RATIOS] if is_ratio else [], QUIET) + identities


def as_text(found: xr.Dataset) -> str:
    return "\n".join(f"{r['verdict']:>12}  {r['origin']:<8}  {r['claim']}" for r in _records(found))


def block(html: str, kind: str = "") -> str:
    """A dollar sign in a user's text is no formula."""
    return f'<div class="mathjax_ignore tex2jax_ignore {kind}">{html}</div>'


def grid(titles: list[str], rows: list[list[str]]) -> str:
    """A table, from cells of HTML."""
    return _table(_row(titles, "th") + "".join(map(_row, rows)))


def folded(summary: str, html: str, *, is_open: bool) -> str:
    opening = "<details open>" if is_open else "<details>"
    style = "cursor:pointer;display:list-item"  # The classic Notebook takes the triangle away.
    return f'{opening}<summary style="{style}">{escape(summary)}</summary>{html}</details>'


def tally(made: list[claims.Claim]) -> str:
    """A short line of counts for each origin."""
    lines = []
    for origin, label in _SHORT_ORIGINS.items():
        counts = Counter(claim.verdict for claim in made if claim.origin == origin)
        if parts := [_count(verdict, counts[verdict]) for verdict in COLOURS if counts[verdict]]:
            lines.append(f'<div style="white-space:nowrap">{label}: {", ".join(parts)}</div>')
    return "".join(lines) or "no claims"


def listing(question: str, made: list[claims.Claim]) -> str:
    """The question, which unfolds into its claims."""
    lines = [f"{_verdict(c.verdict)}: {escape(c.statement)}" for c in made]
    return folded(question, "<br>".join(lines), is_open=False) if made else escape(question)


def counts(found: xr.Dataset) -> str:
    """All four counts, in a row for each origin."""
    rows = []
    for origin, records in _by_origin(found).items():
        counted = Counter(row["verdict"] for row in records)
        rows.append([escape(claims.ORIGINS[origin]), *(str(counted[each]) for each in COLOURS)])
    return grid(["", *map(_verdict, COLOURS)], rows) if rows else ""


def show(lines: list[str], asides: list[str]) -> None:
    display(Shown(block(paragraphs(lines) + remarks(asides)), "\n".join([*lines, *asides])))


@dataclass(repr=False)
class Shown:
    html: str
    text: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def _count(verdict: str, count: int) -> str:
    word = verdict.removesuffix("s") if count > 1 else verdict
    return f'<span style="color:{COLOURS[verdict]}">{count} {word}</span>'


def _records(found: xr.Dataset) -> list[dict[str, str]]:
    return claims.table(found, in_full=True).to_dict("records")


def _by_origin(found: xr.Dataset) -> dict[str, list[dict[str, str]]]:
    return claims.by_origin(claims.table(found, in_full=True))


def _tally(origin: str, records: list[dict[str, str]]) -> str:
    counts = Counter(row["verdict"] for row in records)
    listed = ", ".join(f"{verdict} {counts[verdict]}" for verdict in COLOURS if counts[verdict])
    return f"{claims.ORIGINS[origin]}: {listed}"


def _table(rows: str) -> str:
    style = "margin:0.5em 0;font-size:1em;table-layout:auto;border-collapse:collapse"
    return f'<table style="{style}">{rows}</table>' if rows else ""


def _row(cells: list[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag} style={_CELL!r}>{cell}</{tag}>' for cell in cells)}</tr>"


def _effect(row: Mapping[str, str]) -> str:
    bounds = row["95% interval"]
    interval = f' <span style="{QUIET}">({bounds})</span>' if bounds else ""
    return f'<span style="white-space:nowrap">{row["effect"]}{interval}</span>'


def _verdict(verdict: str) -> str:
    colour = COLOURS.get(verdict, "inherit")
    return f'<b style="color:{colour};white-space:nowrap">{escape(verdict)}</b>'
