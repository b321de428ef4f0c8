"""What an experiment or a view shows at one set of values, and what that was made from."""

import base64
import inspect
import io
import os
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from analysis import plotting
from analysis.cache.steps import FILE, Reader, warnings_noted
from analysis.cache.store import Entry, Record, Store
from analysis.models.factories import IN_NOTEBOOK
from analysis.notebook import claims, saving, tables
from analysis.notebook.experiments import Experiment, Outcome, SkippedError, View
from analysis.notebook.parameters import spelt
from analysis.notebook.setting import Setting
from analysis.notebook.study import Study
from analysis.notebook.widgets import Explorer

_SHIPPED = "Shipped result of a preset, not of this notebook's parameters"


@dataclass
class Drawing:
    caption: str = ""
    figures: list[Figure] = field(default_factory=list)
    findings: list[str | pd.DataFrame | tables.Card] = field(default_factory=list)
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
    findings = [thing for thing in things if isinstance(thing, str | pd.DataFrame | tables.Card)]
    return Drawing(caption, figures, findings, explorers, opening)


class Basis:
    """All that is read through `p`, and the experiments that are included."""

    def __init__(self, study: Study, p: Setting) -> None:
        self._study, self._p = study, p
        self.reads = p.record.reads
        self.code: dict[Experiment | View, str] = {}
        self.shown: set[str] = set()
        self.awaited: set[str] = set()  # Those that it would show, if they were finished.

    def include(self, name: str, outcome: Outcome | None) -> None:
        if outcome is None:
            self.awaited.add(name)
            return
        self.shown.add(name)
        self._p.absorb(outcome.record)
        if (experiment := self._study.experiments.get(name)) and not experiment.undefined:
            self.code.setdefault(experiment, experiment.reach.hash)

    def changes(self, p: Setting) -> list[str]:
        """Each in a few words. A folder is slow to list, so it waits for a check or a run."""
        reads = {
            name: value
            for name, value in self.reads.items()
            if not (_is_folder(name) and p.store.last_hashes.get(name) == value)
        }
        found = []
        for name in p.differences(reads):
            if name.startswith(FILE):
                found.append(f"{name.removeprefix(FILE)} has changed")
            elif name.startswith(IN_NOTEBOOK):
                found.append(f"{name.partition(':')[2]} was edited")
            else:
                was, now = spelt(reads[name]), spelt(p.peek(name))
                found.append(f"{name} has changed from {was} to {now}")
        if edited := [thing.name for thing, code in self.code.items() if thing.reach.hash != code]:
            found.append(f"the code of {', '.join(edited)} was edited")
        return found

    def arrivals(self, p: Setting) -> list[str]:
        """The awaited experiments that have a result by now."""
        entries = {name: self._entry(name, p) for name in sorted(self.awaited)}
        return [name for name, entry in entries.items() if entry and not isinstance(entry[1], str)]

    def is_finished(self, p: Setting) -> bool:
        """Whether all that it shows has been computed for these values too."""
        return all(self._entry(name, p) for name in self.shown)

    def _entry(self, name: str, p: Setting) -> Entry | None:
        with suppress(ValueError):  # Its own cell says what is wrong with its code.
            if name in self._study.experiments and self._study.is_wanted(name, p):
                return self._study.experiments[name].find(p)
        return None


def _is_folder(read: str) -> bool:
    return read.startswith(FILE) and Path(read.removeprefix(FILE)).expanduser().is_dir()


@dataclass(eq=False)
class Sheet:
    """`opening` and `words` are HTML, above and below the pictures. `text` is for a terminal."""

    basis: Basis
    words: str
    text: str = ""
    opening: str = ""
    pictures: list[bytes] = field(default_factory=list)
    explorers: list[Explorer] = field(default_factory=list)
    made: list[claims.Claim] = field(default_factory=list)
    has_result: bool = False  # Of an experiment, at these values.
    may_read: Collection[str] = ()  # Of one that has not run, since only a run shows what it reads.

    @classmethod
    def of(
        cls, study: Study, experiment: Experiment, p: Setting, outcome: Outcome | None
    ) -> "Sheet":
        p = p.anew()
        if outcome is None and (reason := experiment.refusal(p)):
            outcome = Outcome(p.record, skipped=reason)
        if outcome is None:
            return cls._not_run(study, experiment, p.anew())
        basis = Basis(study, p)
        basis.include(experiment.name, outcome)
        if outcome.result is None:
            return cls(basis, tables.remarks([f"Skipped. {outcome.skipped}"]))
        sheet = cls._drawn(basis, drawn(experiment.draw, outcome.result.copy(), p))
        sheet.words += tables.remarks([*p.record.notes.values(), *p.record.doubts.values()])
        sheet.made, sheet.has_result = outcome.claims, True
        sheet.text = tables.as_text(sheet.claims)
        return sheet

    @classmethod
    def of_view(cls, study: Study, view: View, p: Setting) -> "Sheet":
        p = p.anew()
        basis = Basis(study, p)
        basis.code[view] = view.reach.hash
        results = _Results(basis, dict.fromkeys(study.experiments) | study.outcomes(p)[0])
        try:
            made = drawn(view.draw, results, p)
        except SkippedError as reason:
            return cls(basis, tables.paragraphs([str(reason)]), str(reason))
        sheet = cls._drawn(basis, made)
        sheet.explorers = made.explorers
        return sheet

    @classmethod
    def _drawn(cls, basis: Basis, made: Drawing) -> "Sheet":
        opening = tables.findings(made.opening)
        return cls(basis, made.html(), opening=opening, pictures=made.pictures())

    @classmethod
    def _not_run(cls, study: Study, experiment: Experiment, p: Setting) -> "Sheet":
        basis = Basis(study, p)
        basis.include(experiment.name, None)
        about = f'Not run. To run it, add "{experiment.name}" to experiments, or press Run.'
        # The command line's notebook records that run alone.
        is_recorded = "ANALYSIS_EVENTS" in os.environ
        shipped = None if is_recorded else saving.shipped_outcome(study.name, experiment)
        if not (shipped and shipped.outcome.result):
            may_read = study.names - {*saving.DECIDE_NO_NUMBER}
            return cls(basis, tables.paragraphs([about]), may_read=may_read)
        given = Reader(study.values() | shipped.parameters, Store())
        made = drawn(experiment.draw, shipped.outcome.result.copy(), given)
        for figure in made.figures:  # In the picture itself, since pictures get copied.
            title = "\n".join(filter(None, [_SHIPPED, figure.get_suptitle()]))
            figure.suptitle(title, color="#9a6f00", fontsize=9.5)
        about += f" The figure and verdicts are the shipped result of the preset {shipped.preset}: "
        about += f"{given.model} on {given.dataset}, with {given.repeats} repeats."
        sheet = cls._drawn(basis, made)
        sheet.words, sheet.made = tables.remarks([about]) + sheet.words, shipped.outcome.claims
        sheet.may_read = shipped.outcome.record.reads.keys()
        return sheet

    @property
    def claims(self) -> xr.Dataset:
        return claims.to_dataset(("", claim) for claim in self.made)

    def html(self, beside: Mapping[str, xr.Dataset] = {}) -> str:
        """What stands below the pictures. `beside` has other claims to compare, by title."""
        if not self.made:
            return self.words
        return self.words + tables.of_claims(self.claims, named=False, beside=beside)

    def whole(self, beside: Mapping[str, xr.Dataset] = {}) -> str:
        """All but the explorers, in one piece of HTML."""
        sources = (base64.b64encode(picture).decode() for picture in self.pictures)
        style = "max-width:100%;display:block"
        images = "".join(f'<img style="{style}" src="data:image/png;base64,{s}">' for s in sources)
        return self.opening + images + self.html(beside)


class _Results(UserDict[str, xr.Dataset]):
    """The finished results by name. Those that a view asks for become part of its basis."""

    def __init__(self, basis: Basis, outcomes: Mapping[str, Outcome | None]) -> None:
        self._basis, self._outcomes = basis, outcomes
        self.data = {n: o.result.copy() for n, o in outcomes.items() if o and o.result is not None}

    def __getitem__(self, name: str) -> xr.Dataset:
        self._include(name)
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        self._include(str(name))
        return name in self.data

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._outcomes if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _include(self, name: str) -> None:
        self._basis.include(name, self._outcomes.get(name))
