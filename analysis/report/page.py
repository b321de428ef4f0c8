"""index.html: the claims, figures and parameters of every result in a folder."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from analysis import files
from analysis.batch import jobs
from analysis.batch.jobs import FAILED
from analysis.catalogue import EVERY_NOTEBOOK
from analysis.notebook import claims, tables
from analysis.report import figures, scorecard
from analysis.report import notebooks as pages
from analysis.report.saved import Saved

_POINTS_WITH_FIGURES = 12  # Of a sweep. The figures of all would make the page too large to open.
_MOST_UNFOLDED = 8  # A page with more figures folds them away.

Section = dict[str, Any]


def require_place(folder: Path) -> None:
    files.require_ours(folder / "index.html", b"<title>Inductive Bias Lab: results</title>")


def write_report(folder: Path, notebooks: Mapping[str, Path] = {}) -> Path:
    """`notebooks` are those that have just run, by the names of their results."""
    require_place(folder)
    with jobs.locked(folder / "index.html"):
        saved = {path.stem for path in folder.glob("*.nc")}
        failed = {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
        names = [
            n
            for n in dict.fromkeys([*EVERY_NOTEBOOK, *sorted(saved | failed)])
            if n in saved | failed
        ]
        found = [_section(folder, n, n in saved, n in failed, notebooks.get(n)) for n in names]
        sections = [section for section in found if section]
        runs = [run for section in sections for run in [section, *section.get("points", ())]]
        for i, run in enumerate(runs):
            shown = [figure["name"] for figure in run.get("figures", ())]
            run["anchors"] = {name: f"figure-{i}-{j}" for j, name in enumerate(shown)}
        rows = [
            (run, row) for run in runs for own in run.get("by_origin", {}).values() for row in own
        ]
        rows = [(run, row) for run, row in rows if row["verdict"] in tables.COLOURS]
        card = scorecard.picture({s["name"]: s["claims"] for s in sections if "claims" in s})
        shipped = {section.get("original") for section in sections}
        page = pages.TEMPLATES.get_template("page.html").render(
            sections=sections,
            absent=[name for name in EVERY_NOTEBOOK if name not in shipped] * (len(sections) > 1),
            failing=[(run, row) for run, row in rows if row["verdict"] == "fails"],
            n_claims=len(rows),
            unfolded=sum(len(run["anchors"]) for run in runs) <= _MOST_UNFOLDED,
            card=base64.b64encode(card or b"").decode(),
            legend=scorecard.CAPTION,
            note=claims.NOTE,
            origins=claims.ORIGINS,
            verdicts=[*tables.COLOURS],
        )
        files.write(folder / "index.html", page)
    return folder / "index.html"


def _section(
    folder: Path, name: str, saved: bool, failed: bool, notebook: Path | None
) -> Section | None:
    """None for a file that is none of ours."""
    section: Section = {"name": name, "title": name, "failed": failed}
    try:
        if failed:
            pages.write_page(path := folder / f"{name}{FAILED}", name)
            section["problem"] = json.loads(path.read_bytes())["metadata"]["analysis"]["problem"]
        if saved:
            section |= _of_result(folder / name, Saved(folder / f"{name}.nc", None), notebook)
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        # One stray file must not cost the page.
        if not (failed or (folder / f"{name}.ipynb").exists() or (folder / name).is_dir()):
            return None
        section["problem"] = f"Its files could not be read as a notebook's result: {error}"
    return section


def _of_result(stem: Path, saved: Saved, notebook: Path | None) -> Section:
    attrs, found = saved.tree.attrs, figures.of_run(stem, notebook)
    if saved.is_sweep:
        found |= _sweep(stem, saved, notebook)
    else:
        by_origin = claims.by_origin(claims.table(saved.claims, in_full=True))
        found |= {"claims": saved.claims, "by_origin": by_origin}
    chosen = found.get("chosen", {})
    preset = f"preset {chosen['preset']}" if chosen.get("preset") else "the defaults"
    changed = f", but for {', '.join(chosen['changed'])}" if chosen.get("changed") else ""
    every = [*found.get("experiments", ()), *json.loads(attrs.get("skipped", "{}"))]
    return found | {
        "is_read": True,
        "original": None if saved.is_tracked else saved.original,
        "ran": [*saved.groups],
        "not_run": [name for name in dict.fromkeys(every) if name not in saved.groups],
        "preset": preset + changed if "preset" in chosen else "a tracker" * saved.is_tracked,
        "parameters": saved.parameters,
        "versions": json.loads(attrs.get("versions", "{}")),
        "notes": json.loads(attrs.get("notes", "[]")),
        "run": attrs,
    }


def _sweep(folder: Path, saved: Saved, notebook: Path | None) -> Section:
    grid, names, failed = (
        json.loads(saved.tree.attrs[key]) for key in ("grid", "points", "failed")
    )
    table, size = claims.table(saved.claims, in_full=True), saved.claims.sizes["claim"]
    points = [
        {
            "name": name,
            "problem": failed.get(name),
            "claims": table[i * size :][:size].to_dict("records"),
            "by_origin": claims.by_origin(table[i * size :][:size]),
        }
        for i, name in enumerate(names)
    ]
    shown = [point for point in points if not point["problem"]][:_POINTS_WITH_FIGURES]
    for point in shown:
        point |= figures.of_run(folder / point["name"], notebook)
    title = f"{shown[0].get('title', folder.name)} (a sweep over {', '.join(grid)})"
    first = {key: shown[0][key] for key in ("chosen", "experiments") if key in shown[0]}
    statements = (
        table[table.experiment != ""].drop_duplicates("claim").set_index("claim").experiment
    )
    rows = [{"claim": claim, "experiment": statements.get(claim)} for claim in table.claim[:size]]
    return first | {"title": title, "points": points, "statements": rows}
