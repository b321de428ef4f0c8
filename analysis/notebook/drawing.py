"""Call an experiment's or a view's figure function, and gather what it makes."""

import inspect
import io
from collections import UserDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from analysis import plotting
from analysis.cache.steps import Reader, warnings_noted
from analysis.cache.store import Record
from analysis.notebook import tables
from analysis.notebook.widgets import Explorer


@dataclass
class Drawing:
    caption: str = ""
    figures: list[Figure] = field(default_factory=list)
    findings: list[str | pd.DataFrame] = field(default_factory=list)
    explorers: list[Explorer] = field(default_factory=list)
    opening: list[pd.DataFrame] = field(default_factory=list)  # Tables that came before any figure.

    def pictures(self) -> list[bytes]:
        files = [io.BytesIO() for _ in self.figures]
        with warnings_noted(Record()):
            for figure, file in zip(self.figures, files, strict=True):
                figure.savefig(file, format="png", dpi=100, metadata={"Software": None})
        return [file.getvalue() for file in files]

    def html(self) -> str:
        """The caption and the findings."""
        return tables.paragraphs([self.caption], tables.QUIET) + tables.findings(self.findings)


def drawn(function: Callable[..., Any] | None, result: Any, p: Reader) -> Drawing:
    if function is None:
        return Drawing()
    p.code_of(function)  # This refuses a figure that reads the notebook's globals.
    # Looking through a view's results must not count as using them.
    plotting.note_names([result.data if isinstance(result, UserDict) else result, p._values])

    def draw() -> Iterator[Any]:
        returned = function(result, p)
        yield from returned if isinstance(returned, Iterator) else ()

    return gathered(draw(), " ".join((inspect.getdoc(function) or "").split()))


def gathered(drawing: Iterator[Any], caption: str) -> Drawing:
    things, opening = list[Any](), list[pd.DataFrame]()
    with plotting.collected() as figures, warnings_noted(Record()):
        for thing in drawing:
            (opening if isinstance(thing, pd.DataFrame) and not figures else things).append(thing)
    explorers = [thing for thing in things if isinstance(thing, Explorer)]
    findings = [thing for thing in things if isinstance(thing, str | pd.DataFrame)]
    return Drawing(caption, figures, findings, explorers, opening)
