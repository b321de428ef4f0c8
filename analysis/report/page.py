"""index.html: the claims, figures and parameters of every run and sweep in a folder."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

from analysis import results
from analysis.batch import jobs
from analysis.batch.jobs import FAILED
from analysis.catalogue import EVERY_NOTEBOOK
from analysis.files import replacing
from analysis.notebook import claims
from analysis.report import figures, scorecard

_POINTS_WITH_FIGURES = 12  # Of a sweep. The figures of all would make the page too large to open.


def write_report(folder: Path, notebooks: Mapping[str, Path] = {}) -> Path:
    """`notebooks` are those that have just run, by the names of their results."""
    loader = jinja2.PackageLoader("analysis.report", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    with jobs.locked(folder / "index.html"):
        stems = [path.with_suffix("") for path in folder.glob("*.nc")]
        saved = {stem.name for stem in stems if Path(f"{stem}.ipynb").exists() or stem.is_dir()}
        failed = {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
        names = [
            n
            for n in dict.fromkeys([*EVERY_NOTEBOOK, *sorted(saved | failed)])
            if n in saved | failed
        ]
        sections = [_section(folder, n, n in saved, n in failed, notebooks.get(n)) for n in names]
        card = scorecard.picture({s["name"]: s["claims"] for s in sections if "claims" in s})
        about = {"note": claims.NOTE, "origins": claims.ORIGINS, "legend": scorecard.CAPTION}
        page = template.render(
            sections=sections, card=base64.b64encode(card or b"").decode(), **about
        )
        with replacing(folder / "index.html") as temporary:
            temporary.write_text(page, encoding="utf-8")
    return folder / "index.html"


def _section(
    folder: Path, name: str, saved: bool, failed: bool, notebook: Path | None
) -> dict[str, Any]:
    section: dict[str, Any] = {"name": name, "title": name, "failed": failed}
    try:
        if failed:
            section["problem"] = json.loads((folder / f"{name}{FAILED}").read_bytes())["metadata"][
                "analysis"
            ]["problem"]
        if saved:
            result = results.load(folder / f"{name}.nc")
            is_sweep = "grid" in result.attrs
            section |= (
                _sweep(folder / name, result, notebook)
                if is_sweep
                else figures.of_run(folder / name, notebook)
            )
            found = result["claims"].to_dataset()
            section |= {} if is_sweep else {"claims": found}
            section |= {
                "parameters": json.loads(result.attrs["parameters"]),
                "versions": json.loads(result.attrs["versions"]),
                "notes": json.loads(result.attrs.get("notes", "[]")),
                "by_origin": claims.by_origin(claims.table(found, in_full=True)),
                "run": result.attrs,
            }
    except (ValueError, KeyError, AttributeError, OSError) as error:
        # One stray file must not cost the page.
        section["problem"] = f"Its files could not be read as a notebook's result: {error}"
    return section


def _sweep(folder: Path, result: xr.DataTree, notebook: Path | None) -> dict[str, Any]:
    grid, names, failed = (json.loads(result.attrs[key]) for key in ("grid", "points", "failed"))
    table = claims.table(result["claims"].to_dataset(), in_full=True)
    size = result["claims"].sizes["claim"]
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
    return {
        "title": title,
        "points": points,
        "grid": grid,
        "statements": table.claim[:size].tolist(),
    }
