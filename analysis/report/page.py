"""index.html: the answer, figures and claims of every result in a folder."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup, escape

from analysis import files
from analysis.catalogue import EVERY_NOTEBOOK
from analysis.cli import jobs
from analysis.cli.jobs import FAILED
from analysis.notebook import claims, tables
from analysis.report import notebooks as pages
from analysis.report import scorecard
from analysis.report.contents import Contents, Row, of_result
from analysis.report.saved import ForeignError

_POINTS_WITH_FIGURES = 12  # Of a sweep. The figures of all would make the page too large to open.
_MOST_UNFOLDED = 8  # A page with more figures folds away all but the key ones.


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


def write_report(
    folder: Path, notebooks: Mapping[str, Path] = {}, *, quietly: bool = False
) -> Path:
    """`notebooks` are those that have just run, by the names of their results.

    What could not be read or drawn is also named in the terminal, unless it is to write `quietly`.
    """
    require_place(folder)
    with jobs.locked(folder / "index.html"):
        names = {path.stem for path in folder.glob("*.nc")}
        names |= {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
        in_order = [name for name in EVERY_NOTEBOOK if name in names]
        in_order += sorted(names - {*EVERY_NOTEBOOK})
        runs = [_run(folder, name, notebooks.get(name)) for name in in_order]
        shown = [run.contents for run in runs if run.contents]
        originals = {contents.original for contents in shown}
        page = pages.TEMPLATES.get_template("page.html").render(
            runs=runs,
            absent=[name for name in EVERY_NOTEBOOK if name not in originals | names],
            unfolded=sum(len(contents.exhibits) for contents in shown) <= _MOST_UNFOLDED,
            legend=scorecard.CAPTION,
            note=claims.NOTE,
            origins=claims.ORIGINS,
            verdicts=[*tables.COLOURS],
            with_code=_with_code,
        )
        files.write(folder / "index.html", page)
    if not quietly:
        _tell_troubles(folder, runs)
    return folder / "index.html"


def _tell_troubles(folder: Path, runs: list[Run]) -> None:
    for run in runs:
        for trouble in filter(None, run.contents.troubles if run.contents else [run.damage]):
            print(f"{folder / run.name}.nc: {trouble}", file=sys.stderr)
        _tell_troubles(folder, run.points)


def _run(folder: Path, name: str, notebook: Path | None) -> Run:
    run = _read(folder, name, notebook)
    if (failed := folder / f"{name}{FAILED}").exists():
        run.failure = "Its notebook does not say why."
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            pages.write_page(failed, name)
            run.failure = json.loads(failed.read_bytes())["metadata"]["analysis"]["problem"]
    if run.contents and run.contents.points:
        run.points = _points(folder, name, run.contents, notebook)
        run.preset = next((point.preset for point in run.points if point.preset), "")
    return run


def _read(folder: Path, name: str, notebook: Path | None) -> Run:
    """It has neither contents nor damage if the file is absent, or none of ours."""
    run, result = Run(name), folder / f"{name}.nc"
    if not result.is_file():
        return run
    try:
        with result.open("rb") as file:
            if file.read(3) != b"CDF":  # That is netCDF-3, which we never write.
                run.contents = of_result(result, notebook)
    except ForeignError:
        return run
    except Exception as error:  # A damaged file fails in many ways, and must not cost the page.
        run.damage = f"It could not be read, and is left out of the report. {error}"
    if run.contents and (record := pages.record_of(result, run.contents.facts.get("created", ""))):
        with suppress(ValueError, KeyError, AttributeError):  # Its cells may be damaged.
            pages.write_page(result.with_suffix(".ipynb"), run.contents.title or name)
            run.is_recorded, chosen = True, record["analysis"]
            run.preset = f"preset {chosen['preset']}" if chosen["preset"] else "the defaults"
            if chosen["changed"]:
                run.preset += f", but for {', '.join(chosen['changed'])}"
    return run


def _points(folder: Path, sweep: str, merged: Contents, notebook: Path | None) -> list[Run]:
    size, points = len(merged.claims) // len(merged.points), []
    with_figures = [name for name, failure in merged.points.items() if not failure]
    for i, (name, failure) in enumerate(merged.points.items()):
        point, rows = Run(f"{sweep}/{name}"), merged.claims[i * size : (i + 1) * size]
        if name in with_figures[:_POINTS_WITH_FIGURES]:
            point = _read(folder, point.name, notebook)
        if point.contents and _outcomes(point.contents.claims) != _outcomes(rows):
            point = Run(point.name)  # Another run has replaced it since the merge.
        point.failure, point.claims = failure or "", rows
        points.append(point)
    return points


def _outcomes(rows: list[Row]) -> set[tuple[str, str]]:
    return {(row["effect"], row["95% interval"]) for row in rows if row["verdict"] != "not made"}


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))
