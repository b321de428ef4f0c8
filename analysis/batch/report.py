"""index.html: the claims, figures and parameters of every run and sweep in a folder."""

import json
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

from analysis import results
from analysis.batch import jobs
from analysis.batch.catalogue import EVERY_NOTEBOOK
from analysis.batch.jobs import FAILED
from analysis.files import replacing
from analysis.notebook import claims

_POINTS_WITH_FIGURES = 12  # Of a sweep. The figures of all would make the page too large to open.


def write_report(folder: Path) -> Path:
    loader = jinja2.PackageLoader("analysis.batch", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    with jobs.locked(folder / "index.html"):
        stems = [path.with_suffix("") for path in folder.glob("*.nc")]
        saved = {stem.name for stem in stems if Path(f"{stem}.ipynb").exists() or stem.is_dir()}
        failed = {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
        names = [
            n
            for n in dict.fromkeys([*EVERY_NOTEBOOK, *sorted(saved | failed)])
            if n in saved | failed
        ]
        sections = [_section(folder, name, name in saved, name in failed) for name in names]
        with replacing(folder / "index.html") as temporary:
            temporary.write_text(
                template.render(sections=sections, note=claims.NOTE), encoding="utf-8"
            )
    return folder / "index.html"


def _section(folder: Path, name: str, saved: bool, failed: bool) -> dict[str, Any]:
    section: dict[str, Any] = {"name": name, "title": name, "failed": failed}
    try:
        if failed:
            section["problem"] = _read(folder / f"{name}{FAILED}")["metadata"]["analysis"][
                "problem"
            ]
        if saved:
            result = results.load(folder / f"{name}.nc")
            is_sweep = "grid" in result.attrs
            section |= (
                _sweep(folder / name, result) if is_sweep else _contents(folder / f"{name}.ipynb")
            )
            section |= {
                "parameters": json.loads(result.attrs["parameters"]),
                "versions": json.loads(result.attrs["versions"]),
                "notes": json.loads(result.attrs.get("notes", "[]")),
                "verdicts": result["claims"].verdict.values.ravel().tolist(),
                "claims": []
                if is_sweep
                else claims.table(result["claims"].to_dataset()).to_dict("records"),
                "run": result.attrs,
            }
    except (ValueError, KeyError, AttributeError, OSError) as error:
        # One stray file must not cost the page.
        section["problem"] = f"Its files could not be read as a notebook's result: {error}"
    return section


def _sweep(folder: Path, result: xr.DataTree) -> dict[str, Any]:
    grid, names, failed = (json.loads(result.attrs[key]) for key in ("grid", "points", "failed"))
    table = claims.table(result["claims"].to_dataset())
    size = result["claims"].sizes["claim"]
    points = [
        {
            "name": name,
            "problem": failed.get(name),
            "claims": table[i * size :][:size].to_dict("records"),
        }
        for i, name in enumerate(names)
    ]
    shown = [point for point in points if not point["problem"]][:_POINTS_WITH_FIGURES]
    for point in shown:
        point |= _contents(folder / f"{point['name']}.ipynb")
    title = f"{shown[0].get('title', folder.name)} (a sweep over {', '.join(grid)})"
    return {
        "title": title,
        "points": points,
        "grid": grid,
        "statements": table.claim[:size].tolist(),
    }


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _contents(notebook: Path) -> dict[str, Any]:
    """The notebook's title, and its figures, each with the heading that it stands under."""
    headings, figures, findings = [], [], []
    for cell in _read(notebook)["cells"]:
        if cell["cell_type"] == "markdown":
            lines = "".join(cell["source"]).replace("`", "").splitlines()
            headings += [line.lstrip("# ") for line in lines if line.startswith("#")]
        for output in cell.get("outputs", []):
            if picture := output.get("data", {}).get("image/png"):
                figures.append(
                    {"caption": headings[-1] if headings else "", "png": "".join(picture)}
                )
            if output.get("name") == "stdout" and "finding" in cell["metadata"].get("tags", []):
                findings += "".join(output["text"]).splitlines()
    return {"figures": figures, "findings": findings} | ({"title": headings[0]} if headings else {})
