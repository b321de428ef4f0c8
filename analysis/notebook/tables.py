"""Claims and remarks as HTML. The styles are inline, since Jupyter strips all others."""

from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape
from itertools import groupby
from typing import Any

import xarray as xr

from analysis.notebook import claims

QUIET = "opacity:0.7;font-size:0.9em"

_CELL = "text-align:left;vertical-align:top;padding:0.3em 0.8em;max-width:none"
_COLOURS = {"holds": "#00805c", "fails": "#c62828", "inconclusive": "#9a6f00", "not tested": "#777"}
_REMARK = "border-left:3px solid #e69f00;padding-left:0.6em;white-space:pre-wrap"


def paragraphs(lines: Iterable[str], style: str = "") -> str:
    return "".join(
        f'<p style="margin:0.3em 0;line-height:1.4;{style}">{escape(x)}</p>' for x in lines
    )


def remarks(lines: Iterable[str]) -> str:
    return paragraphs(lines, _REMARK)


def totals(found: Any) -> str:
    counts = Counter(found.verdict.values.ravel().tolist())
    listed = ", ".join(f"{verdict} {counts[verdict]}" for verdict in _COLOURS if counts[verdict])
    return f"Of {counts.total()} claims: {listed}." if counts else "There are no claims yet."


def of_claims(found: xr.Dataset, *, named: bool = True, beside: Mapping[str, Any] = {}) -> str:
    """Under their experiments' names if `named`. `beside` has others to compare, by title."""
    others = [{r["claim"]: r for r in _records(other)} for other in beside.values()]
    rows = [
        _row(["Claim", "Effect (95% interval)", "Region", "Verdict", *map(escape, beside)], "th")
    ]
    for experiment, group in groupby(_records(found), lambda row: row["experiment"]):
        if named:
            rows.append(f'<tr><th colspan="4" style="{_CELL}">{escape(experiment)}</th></tr>')
        for row in group:
            claim = escape(row["claim"]) + paragraphs([row["control"]], f"{QUIET};margin:0")
            reason = paragraphs([row["reason"]], f"{QUIET};margin:0;max-width:18em")
            twins = (other.get(row["claim"]) for other in others)
            compared = [f"{_verdict(twin)}<br>{_effect(twin)}" if twin else "" for twin in twins]
            region = f'<span style="white-space:nowrap">{escape(row["region"])}</span>'
            rows.append(_row([claim, _effect(row), region, _verdict(row) + reason, *compared]))
    style = "margin:0.5em 0;font-size:1em;table-layout:auto;border-collapse:collapse"
    return f'<table style="{style}">{"".join(rows)}</table>' if len(rows) > 1 else ""


def as_text(found: xr.Dataset) -> str:
    return "\n".join(f"{row['verdict']:>12}  {row['claim']}" for row in _records(found))


def block(html: str, kind: str = "") -> str:
    """A dollar sign in a user's text is no formula."""
    return f'<div class="mathjax_ignore tex2jax_ignore {kind}">{html}</div>'


def show(lines: list[str], asides: list[str], found: xr.Dataset | None = None) -> None:
    from IPython.display import display

    html, text = paragraphs(lines) + remarks(asides), [*lines, *asides]
    if found is not None and found.claim.size:
        html += of_claims(found) + paragraphs([claims.NOTE], QUIET)
        text.append(as_text(found))
    display(Shown(block(html), "\n".join(text)))


class Shown:
    def __init__(self, html: str, text: str) -> None:
        self.html, self.text = html, text

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return self.text


def _records(found: xr.Dataset) -> list[dict[str, str]]:
    return claims.table(found, in_full=True).to_dict("records")


def _row(cells: list[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag} style={_CELL!r}>{cell}</{tag}>' for cell in cells)}</tr>"


def _effect(row: Mapping[str, str]) -> str:
    interval = f' <span style="{QUIET}">({row["95% interval"]})</span>' * bool(row["95% interval"])
    return f'<span style="white-space:nowrap">{row["effect"]}{interval}</span>'


def _verdict(row: Mapping[str, str]) -> str:
    colour = _COLOURS.get(row["verdict"], "inherit")
    return f'<b style="color:{colour};white-space:nowrap">{escape(row["verdict"])}</b>'
