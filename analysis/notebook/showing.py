"""What a cell shows: pictures and tables that stand without a kernel, under a live widget."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ipywidgets
from IPython.display import display

from analysis.notebook import claims, drawing, estimates, evidence, tables
from analysis.notebook.experiments import Experiment, Outcome
from analysis.notebook.setting import Setting
from analysis.resume.reading import Reader
from analysis.resume.store import Store

# Only a widget that is alive brings this rule onto the page.
_COVER = """<style>
.jp-OutputArea:has(.lab-live) > .jp-OutputArea-child:has(.lab-static),
.jp-OutputArea:has(.lab-live) > .jp-OutputArea-child:has(+ * .lab-under-picture) { display: none }
.lab-live .widget-html-content { line-height: normal; overflow-x: auto }
.lab-live .lab-control .widget-html-content { line-height: 28px; overflow: hidden }
.lab-live td, .lab-live th { border-bottom: 1px solid #8883 }
.lab-outdated { opacity: 0.3 }
</style>"""
# JupyterLab puts an error in the place of a widget whose kernel has gone.
_HUSH = """<style>
.jp-OutputArea:has(.lab-static):not(:has(.lab-live)) .jupyter-widgets { display: none }
</style>"""


@dataclass
class Sheet:
    """An experiment as it looks at one set of values, and all that was read to make it."""

    outcome: Outcome | None
    pictures: list[bytes]
    words: str
    reads: dict[str, Any]
    made: list[claims.Claim] = field(default_factory=list)
    opening: str = ""

    @classmethod
    def of(cls, experiment: Experiment, p: Setting, outcome: Outcome | None) -> "Sheet":
        p = p.anew()
        if outcome is None or outcome.result is None:
            if reason := outcome.skipped if outcome else experiment.refusal(p):
                return cls(outcome, [], tables.remarks([f"Skipped. {reason}"]), {})
            return cls._not_run(experiment, p)
        p.absorb(outcome.record)
        made = drawing.drawn(experiment.draw, outcome.result.copy(), p)
        said = [*p.record.notes.values(), *p.record.doubts.values()]
        words = made.html() + tables.remarks(said)
        opening = tables.findings(made.opening)
        return cls(outcome, made.pictures(), words, p.record.reads, outcome.claims, opening)

    @classmethod
    def _not_run(cls, experiment: Experiment, p: Setting) -> "Sheet":
        study, name = experiment.study, experiment.name
        invitation = f'Not run, since "{name}" is not among the experiments.'
        if "ANALYSIS_EVENTS" in os.environ:  # The command line's notebook records that run alone.
            return cls(None, [], tables.paragraphs([invitation]), {})
        invitation += f" {_likely_cost(experiment, p.anew())} Press Run, or add it."
        found = evidence.of(experiment)
        if not (found and found[0].result):
            return cls(None, [], tables.paragraphs([invitation]), {})
        given = Reader(study.values() | found[1], Store())
        made = drawing.drawn(experiment.draw, found[0].result.copy(), given)
        for figure in made.figures:  # In the picture itself, since pictures get copied.
            title = "\n".join(filter(None, [evidence.LABEL, figure.get_suptitle()]))
            figure.suptitle(title, color="#9a6f00", fontsize=9.5)
        about = f"{invitation} The figure and verdicts here are the shipped result of the full "
        about += f"preset: {given.model} on {given.dataset}, with {given.repeats} repeats."
        words = tables.remarks([about]) + tables.findings(made.opening) + made.html()
        return cls(None, made.pictures(), words, {}, found[0].claims)

    @property
    def claims(self) -> Any:
        return claims.to_dataset(("", claim) for claim in self.made)

    def html(self, beside: Mapping[str, Any] = {}) -> str:
        return self.words + tables.of_claims(self.claims, named=False, beside=beside)


def _likely_cost(experiment: Experiment, p: Setting) -> str:
    try:
        seconds = experiment.seconds(p)
    except (RuntimeError, ValueError):
        return "Its cost cannot be estimated for this model."
    return f"It is likely to take {estimates.in_words(seconds)}." * bool(seconds)


def images(pictures: list[bytes]) -> str:
    sources = (base64.b64encode(picture).decode() for picture in pictures)
    style = "max-width:100%;display:block"
    return "".join(f'<img style="{style}" src="data:image/png;base64,{s}">' for s in sources)


def stand(pictures: list[bytes], html: str, text: str, *, covered: bool, opening: str = "") -> None:
    """Show what stays in the saved notebook. If `covered`, a live widget hides it."""
    marks = "lab-static lab-under-picture" * covered
    if opening:
        display(tables.Shown(tables.block(opening, "lab-static" * covered), ""))
    for number, picture in enumerate(pictures, 1):
        display(
            {"image/png": base64.b64encode(picture).decode(), "text/plain": "<Figure>"}, raw=True
        )
        if covered and number < len(pictures):
            display(tables.Shown(tables.block("", marks), ""))
    html += _HUSH * covered
    display(tables.Shown(tables.block(html, marks if pictures else "lab-static" * covered), text))


class Live(ipywidgets.VBox):
    def __init__(self, *children: Any) -> None:
        super().__init__([ipywidgets.HTML(_COVER, layout={"display": "none"}), *children])
        self.add_class("lab-live")

    def __repr__(self) -> str:
        return "Run the notebook in JupyterLab for the controls."
