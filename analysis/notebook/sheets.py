"""What an experiment or a view shows at one set of values: pictures, words and verdicts."""

import base64
import os
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import xarray as xr

from analysis.cache.steps import Reader
from analysis.cache.store import Store
from analysis.notebook import claims, drawing, evidence, tables
from analysis.notebook.basis import Basis
from analysis.notebook.experiments import Experiment, Outcome, SkippedError, View
from analysis.notebook.setting import Setting
from analysis.notebook.widgets import Explorer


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

    @classmethod
    def of(cls, experiment: Experiment, p: Setting, outcome: Outcome | None) -> "Sheet":
        p = p.anew()
        if outcome is None and (reason := experiment.refusal(p)):
            outcome = Outcome(p.record, skipped=reason)
        if outcome is None:
            return cls._not_run(experiment, p.anew())
        basis = Basis(experiment.study, p)
        basis.include(experiment.name, outcome)
        if outcome.result is None:
            return cls(basis, tables.remarks([f"Skipped. {outcome.skipped}"]))
        sheet = cls._drawn(basis, drawing.drawn(experiment.draw, outcome.result.copy(), p))
        sheet.words += tables.remarks([*p.record.notes.values(), *p.record.doubts.values()])
        sheet.made, sheet.has_result = outcome.claims, True
        sheet.text = tables.as_text(sheet.claims)
        return sheet

    @classmethod
    def of_view(cls, view: View, p: Setting) -> "Sheet":
        p = p.anew()
        basis = Basis(view.study, p)
        basis.code[view] = view.reach.hash
        results = _Results(basis, dict.fromkeys(view.study.experiments) | view.study.outcomes(p)[0])
        try:
            made = drawing.drawn(view.draw, results, p)
        except SkippedError as reason:
            return cls(basis, tables.paragraphs([str(reason)]), str(reason))
        sheet = cls._drawn(basis, made)
        sheet.explorers = made.explorers
        return sheet

    @classmethod
    def _drawn(cls, basis: Basis, made: drawing.Drawing) -> "Sheet":
        opening = tables.findings(made.opening)
        return cls(basis, made.html(), opening=opening, pictures=made.pictures())

    @classmethod
    def _not_run(cls, experiment: Experiment, p: Setting) -> "Sheet":
        study, basis = experiment.study, Basis(experiment.study, p)
        basis.include(experiment.name, None)
        about = f'Not run. To run it, add "{experiment.name}" to experiments, or press Run.'
        # The command line's notebook records that run alone.
        found = None if "ANALYSIS_EVENTS" in os.environ else evidence.of(experiment)
        if not (found and found[0].result):
            return cls(basis, tables.paragraphs([about]))
        given = Reader(study.values() | found[1], Store())
        made = drawing.drawn(experiment.draw, found[0].result.copy(), given)
        for figure in made.figures:  # In the picture itself, since pictures get copied.
            title = "\n".join(filter(None, [evidence.LABEL, figure.get_suptitle()]))
            figure.suptitle(title, color="#9a6f00", fontsize=9.5)
        about += " The figure and verdicts here are the shipped result of the full preset: "
        about += f"{given.model} on {given.dataset}, with {given.repeats} repeats."
        sheet = cls._drawn(basis, made)
        sheet.words, sheet.made = tables.remarks([about]) + sheet.words, found[0].claims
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
