"""index.html, with every result in a folder, and a page for each executed notebook.

None of them needs a server or a network.
"""

import base64
import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import nbformat
import pandas as pd
from filelock import FileLock
from markupsafe import Markup, escape
from pydantic import BaseModel

from analysis import files
from analysis.catalogue import EVERY_NOTEBOOK
from analysis.files import FAILED
from analysis.notebook import claims, tables
from analysis.notebook.experiments import SkippedError
from analysis.report import scorecard
from analysis.report.saved import ForeignError, Painter, Saved
from analysis.tracking.plots import summary

_POINTS_WITH_FIGURES = 12  # Of a sweep. The figures of all would make the page too large to open.
_MOST_UNFOLDED = 8  # A page with more figures folds away all but the key ones.
_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.report", "."), autoescape=True)
Row = dict[str, str]  # A claim, in the columns of `claims.table`.

_WHOSE = {"paper": "the paper's", "reviewer": "the reviewers'", "ours": "our", "": "the"}
_FACTS = ("device", "run_time", "created", "grid", "data_hash", "model_hash")


class Exhibit(BaseModel):
    """An experiment's or a view's figures, with the tables and sentences `before` and `after`."""

    name: str
    question: str = ""
    explanation: str = ""
    caption: str = ""
    pictures: list[str] = []
    before: str = ""
    after: str = ""


class Contents(BaseModel):
    title: str
    original: str | None
    answer: str = ""
    findings: list[str] = []  # Sentences that belong to no figure of an experiment.
    exhibits: list[Exhibit] = []  # The key one first.
    claims: list[Row]
    scorecard: str = ""
    points: dict[str, str | None]  # Of a sweep, each with what went wrong.
    not_run: list[str]
    notes: list[str]
    troubles: list[str] = []
    facts: dict[str, str]
    data_summary: str

    def by_origin(self) -> dict[str, list[Row]]:
        """The claims that have a verdict, the paper's first."""
        judged = [row for row in self.claims if row["verdict"] in tables.COLOURS]
        groups = {name: [row for row in judged if row["origin"] == name] for name in claims.ORIGINS}
        return {origin: rows for origin, rows in groups.items() if rows}


def of_result(result: Path, notebook: Path | None) -> Contents:
    """Drawn by the `notebook` that has just run, or else by the shipped one."""
    kept, digest = files.hidden(result, ".report"), files.digest(result)
    note, drawn_by = files.made_from(kept), str(notebook.absolute()) if notebook else None
    if note and note["result"] == digest and drawn_by in (None, note["notebook"]):
        with suppress(ValueError):  # Another version of the package may have kept other fields.
            return Contents.model_validate_json(kept.read_bytes())
    saved = Saved(result, notebook)
    contents = _described(saved)
    for name, paint in saved.painters():
        _add_exhibit(contents, saved, name, paint)
    if drawn := [exhibit.name for exhibit in contents.exhibits if exhibit.pictures]:
        is_shown = any(exhibit.name == saved.study.key for exhibit in contents.exhibits)
        first = saved.study.key if is_shown else drawn[0]
        contents.exhibits.sort(key=lambda exhibit: exhibit.name != first)
    contents.answer = _answer(contents, saved)
    tests = [] if saved.is_sweep else scorecard.tests_in(saved.claims)
    if card := scorecard.picture({"Claim": scorecard.entries(saved.original, tests)}):
        contents.scorecard = base64.b64encode(card).decode()
    files.write(kept, contents.model_dump_json(), {"result": digest, "notebook": drawn_by})
    return contents


def _described(saved: Saved) -> Contents:
    attrs = saved.tree.attrs
    skipped, failed = (json.loads(attrs.get(name, "{}")) for name in ("skipped", "failed"))
    facts = saved.parameters | json.loads(attrs.get("versions", "{}"))
    facts |= {name: attrs[name] for name in _FACTS if name in attrs}
    table = claims.table(saved.claims, in_full=True).drop(columns=[*saved.claims.verdict.dims[:-1]])
    return Contents(
        title=saved.title,
        original=saved.original,
        claims=table.astype(str).to_dict("records"),
        points={name: failed.get(name) for name in json.loads(attrs.get("points", "[]"))},
        not_run=[name for name in saved.study.experiments | skipped if name not in saved.groups],
        notes=json.loads(attrs.get("notes", "[]")),
        facts={name: str(value) for name, value in facts.items()},
        data_summary=attrs.get("data_summary", ""),
    )


def _add_exhibit(contents: Contents, saved: Saved, name: str, paint: Painter) -> None:
    try:
        made = paint()
        pictures = made.pictures()
    except SkippedError:
        return
    except Exception as error:  # An edited copy may have saved other variables under this name.
        contents.troubles.append(f"The figure of {name} could not be drawn: {error!r}")
        if name not in saved.groups:
            return
        made = saved.plainly(name)
        pictures = made.pictures()
    after: list[str | pd.DataFrame | tables.Card] = []
    for found in made.findings:
        if isinstance(found, str) and not (pictures and name in saved.groups):
            contents.findings.append(found)
        else:
            after.append(found)
    exhibit = Exhibit(
        name=name,
        caption=made.caption,
        pictures=[base64.b64encode(picture).decode() for picture in pictures],
        before=tables.findings(made.opening),
        after=tables.findings(after),
    )
    if experiment := saved.study.experiments.get(name):
        exhibit.question, exhibit.explanation = experiment.question, experiment.explanation
    has_claims = any(row["experiment"] == name for row in contents.claims)
    if pictures or exhibit.before or after or has_claims:
        contents.exhibits.append(exhibit)


def _answer(contents: Contents, saved: Saved) -> str:
    """The replication's own, or else what the verdicts or the findings say."""
    if saved.is_tracked:
        return summary(saved.tree)
    if saved.study.summarise and saved.study.key in saved.groups and not saved.is_sweep:
        try:
            return saved.study.summarise(saved.groups, saved.p)
        except Exception as error:
            contents.troubles.append(f"The answer could not be computed: {error!r}")
    for origin, rows in contents.by_origin().items():
        if origin in _WHOSE:
            opening = "At all points of the sweep together, of" if saved.is_sweep else "Of"
            return f"{opening} {_WHOSE[origin]} claims, {_in_words(rows)}."
    return contents.findings.pop(0) if contents.findings else ""


def _in_words(rows: list[Row]) -> str:
    counts = Counter(row["verdict"] for row in rows)
    holding, failing = counts["holds"], counts["fails"]
    if not holding + failing:
        return "none is decided, and the reason stands beside each"
    undecided = len(rows) - holding - failing
    return (
        f"{holding or 'none'} {'hold' if holding > 1 else 'holds'}, "
        f"{failing or 'none'} {'fail' if failing > 1 else 'fails'} and "
        f"{undecided or 'none'} {'are' if undecided > 1 else 'is'} undecided"
    )


@dataclass
class Run:
    """The files of one name in the folder, or of one point of a sweep."""

    name: str  # Their path from the page, without a suffix.
    contents: Contents | None = None
    is_recorded: bool = False  # Whether the notebook beside the result is the one that made it.
    preset: str = ""
    failure: str = ""  # Of the latest run.
    damage: str = ""
    points: list["Run"] = field(default_factory=list)
    claims: list[Row] = field(default_factory=list)  # Of a point, as the merged result has them.


def require_place(folder: Path) -> None:
    files.require_ours(folder / "index.html", b"<title>Inductive Bias Lab: results</title>")


def write_report(folder: Path, notebooks: Mapping[str, Path] = {}, quietly: bool = False) -> Path:
    """`notebooks` are those that have just run, by the names of their results.

    What could not be read or drawn is also named in the terminal, unless it is to write `quietly`.
    """
    require_place(folder)
    with FileLock(files.hidden(folder / "index.html", ".lock")):
        names = {path.stem for path in folder.glob("*.nc")}
        names |= {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
        in_order = dict.fromkeys([*EVERY_NOTEBOOK, *sorted(names)])
        runs = [_run(folder, name, notebooks.get(name)) for name in in_order if name in names]
        shown = [run.contents for run in runs if run.contents]
        originals = {contents.original for contents in shown}
        page = _PAGES.get_template("page.html").render(
            runs=runs,
            absent=[name for name in EVERY_NOTEBOOK if name not in originals | names],
            unfolded=sum(len(contents.exhibits) for contents in shown) <= _MOST_UNFOLDED,
            legend=scorecard.CAPTION,
            note=claims.NOTE,
            origins=claims.ORIGINS,
            verdicts=[*tables.COLOURS],
            with_code=lambda text: Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))),
        )
        files.write(folder / "index.html", page)
    if not quietly:
        for run in runs + [point for sweep in runs for point in sweep.points]:
            for trouble in filter(None, run.contents.troubles if run.contents else [run.damage]):
                print(f"{folder / run.name}.nc: {trouble}", file=sys.stderr)
    return folder / "index.html"


def _run(folder: Path, name: str, notebook: Path | None) -> Run:
    run = _read(folder, name, notebook)
    if (failed := folder / f"{name}{FAILED}").exists():
        run.failure = "Its notebook does not say why."
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            _write_notebook_page(failed, name)
            run.failure = json.loads(failed.read_bytes())["metadata"]["analysis"]["problem"]
    if run.contents and run.contents.points:
        run.points = _points(folder, name, run.contents, notebook)
        run.preset = next((point.preset for point in run.points if point.preset), "")
    return run


def _read(folder: Path, name: str, notebook: Path | None) -> Run:
    """It has neither contents nor damage if the file is absent, or none of ours."""
    run, result, executed = Run(name), folder / f"{name}.nc", folder / f"{name}.ipynb"
    if not result.is_file():
        return run
    try:
        with suppress(ForeignError), result.open("rb") as file:
            if file.read(3) != b"CDF":  # That is netCDF-3, which we never write.
                run.contents = of_result(result, notebook)
    except Exception as error:  # A damaged file fails in many ways, and must not cost the page.
        run.damage = f"It could not be read, and is left out of the report. {error}"
    note = files.made_from(executed)
    if run.contents and note and note["result"] == files.digest(result):
        _write_notebook_page(executed, run.contents.title or name)
        run.is_recorded, run.preset = True, note["choice"]
    return run


def _points(folder: Path, sweep: str, merged: Contents, notebook: Path | None) -> list[Run]:
    size, points = len(merged.claims) // len(merged.points), []
    with_figures = [name for name, failure in merged.points.items() if not failure]
    for i, (name, failure) in enumerate(merged.points.items()):
        point, rows = Run(f"{sweep}/{name}"), merged.claims[i * size : (i + 1) * size]
        if name in with_figures[:_POINTS_WITH_FIGURES]:
            point = _read(folder, point.name, notebook)
        if point.contents and _was_replaced(point.contents, merged, rows):
            point = Run(point.name)
        point.failure, point.claims = failure or "", rows
        points.append(point)
    return points


def _was_replaced(point: Contents, merged: Contents, rows: list[Row]) -> bool:
    """Whether it is newer than the merged result, or has other claims than its `rows` there."""
    is_newer = point.facts.get("created", "") > merged.facts["created"]
    return is_newer or _outcomes(point.claims) != _outcomes(rows)


def _outcomes(rows: list[Row]) -> set[tuple[str, str]]:
    return {(row["effect"], row["95% interval"]) for row in rows if row["verdict"] != "not made"}


def _write_notebook_page(notebook: Path, title: str) -> None:
    page, note = Path(f"{notebook}.html"), {"notebook": files.digest(notebook)}
    if files.made_from(page) == note:
        return
    from latex2mathml.converter import convert  # These take a second, and are seldom needed.
    from nbconvert.filters import Highlight2HTML, markdown_mistune, strip_ansi
    from pygments.formatters import HtmlFormatter

    class Renderer(markdown_mistune.IPythonRenderer):
        """It writes formulas as MathML, which needs no script."""

        def inline_math(self, body: str, display: str = "inline") -> str:
            try:
                return convert(body, display=display)
            except Exception:  # It has a class for each kind of mistake, and no common one.
                return super().inline_math(body)

        def block_math(self, body: str) -> str:
            return self.inline_math(body, "block")

    renderer = Renderer(escape=False, exclude_anchor_links=True)
    html = _PAGES.get_template("notebook.html").render(
        title=title,
        cells=nbformat.read(notebook, as_version=4).cells,
        prose=markdown_mistune.MarkdownWithMath(renderer).render,
        highlighted=Highlight2HTML(pygments_lexer="python"),
        plain=strip_ansi,
        colours=HtmlFormatter().get_style_defs(".highlight"),
    )
    files.write(page, html, note)
