"""index.html: the claims, figures and parameters of every run in a folder."""

import json
from pathlib import Path
from typing import Any

import jinja2
import nbformat

from analysis import results
from analysis.batch.catalogue import NOTEBOOKS
from analysis.batch.execution import FAILED
from analysis.files import replacing
from analysis.notebook import claims


def write_report(folder: Path) -> Path:
    saved = {path.stem for path in folder.glob("*.nc") if path.with_suffix(".ipynb").exists()}
    failed = {path.name.removesuffix(FAILED) for path in folder.glob(f"*{FAILED}")}
    names = dict.fromkeys([*NOTEBOOKS, *sorted(saved | failed)])
    sections = [
        _section(folder, name, name in saved, name in failed)
        for name in names
        if name in saved | failed
    ]
    loader = jinja2.PackageLoader("analysis.batch", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    with replacing(folder / "index.html") as temporary:
        temporary.write_text(template.render(sections=sections, note=claims.NOTE), encoding="utf-8")
    return folder / "index.html"


def _section(folder: Path, name: str, saved: bool, failed: bool) -> dict[str, Any]:
    section: dict[str, Any] = {"name": name, "title": name, "failed": failed}
    try:
        if failed:
            section["problem"] = _read(folder / f"{name}{FAILED}").metadata.analysis.problem
        if saved:
            result = results.load(folder / f"{name}.nc")
            section |= _contents(_read(folder / f"{name}.ipynb"))
            section |= {
                "parameters": json.loads(result.attrs["parameters"]),
                "versions": json.loads(result.attrs["versions"]),
                "claims": claims.table(result["claims"].to_dataset()).to_dict("records"),
                "run": result.attrs,
            }
    except (
        ValueError,
        KeyError,
        AttributeError,
    ) as error:  # One stray file must not cost the page.
        section["problem"] = f"Its files could not be read as a notebook's result: {error}"
    return section


def _read(path: Path) -> Any:
    return nbformat.read(path, as_version=4)


def _contents(notebook: Any) -> dict[str, Any]:
    """The notebook's title, and its figures, each with the heading that it stands under."""
    headings, figures = [], []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            lines = cell.source.replace("`", "").splitlines()
            headings += [line.lstrip("# ") for line in lines if line.startswith("#")]
        for output in cell.get("outputs", []):
            if picture := output.get("data", {}).get("image/png"):
                figures.append({"caption": headings[-1] if headings else "", "png": picture})
    return {"figures": figures} | ({"title": headings[0]} if headings else {})
