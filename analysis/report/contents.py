"""What the report shows of one result. It is drawn once, and kept while the result is unchanged."""

import base64
import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from analysis import files
from analysis.notebook import claims, tables
from analysis.notebook.experiments import SkippedError
from analysis.report import scorecard
from analysis.report.saved import Painter, Saved
from analysis.tracking.plots import summary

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
        first = saved.study.key if saved.study.key in drawn else drawn[0]
        contents.exhibits.sort(key=lambda exhibit: exhibit.name != first)
    contents.answer = _answer(contents, saved)
    if not saved.is_sweep and (card := scorecard.picture("Claim", saved.claims)):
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
    after: list[str | pd.DataFrame] = []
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
