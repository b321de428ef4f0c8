"""The title, pictures and findings of one run, for the report."""

import base64
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis import catalogue, fingerprints
from analysis.batch.jobs import page_of
from analysis.files import replacing
from analysis.notebook import tables
from analysis.report import notebooks
from analysis.report.saved import Saved


def of_run(stem: Path, notebook: Path | None) -> dict[str, Any]:
    """Drawn once, by the notebook that has just run. Code that lies in the folder is never run."""
    result, executed = Path(f"{stem}.nc"), Path(f"{stem}.ipynb")
    kept = stem.parent / ".resume" / f"{stem.name}.figures"
    state = [fingerprints.of_path(path) for path in (result, executed, page_of(executed))]
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (contents := json.loads(kept.read_bytes()))["drawn_from"] == state:
            return contents
    contents = _as_executed(executed) if executed.exists() else {}
    if executed.exists():
        state[2] = fingerprints.of_path(
            notebooks.write_page(executed, contents.get("title", stem.name))
        )
    if not contents or (notebook and catalogue.experiments(catalogue.cells(notebook))):
        contents |= _drawn(Saved(result, notebook)) | {"drawn_from": state}
        with replacing(kept) as temporary:
            temporary.write_text(json.dumps(contents), encoding="utf-8")
    return contents


def _drawn(saved: Saved) -> dict[str, Any]:
    """Sentences that belong to no figure of an experiment are the run's findings."""
    figures, findings, opening = [], [], ""
    for name, made in saved.drawings():
        lines = [found for found in made.findings if isinstance(found, str)]
        is_apart = name not in saved.groups or not made.figures
        findings += lines * is_apart
        opening += tables.findings(made.opening)
        if made.figures:
            pictures = [base64.b64encode(picture).decode() for picture in made.pictures()]
            rest = tables.findings(
                f for f in made.findings if not (is_apart and isinstance(f, str))
            )
            figures.append(
                {
                    "name": name,
                    "caption": f"{name}: {made.caption}",
                    "pictures": pictures,
                    "rest": rest,
                }
            )
    return {"figures": figures, "findings": findings, "opening": opening}


def _as_executed(notebook: Path) -> dict[str, Any]:
    """Its title, its experiments, and its outputs under the experiment or heading of each."""
    document, headings, findings = json.loads(notebook.read_bytes()), [], []
    figures: dict[str, Any] = {}
    for cell in document["cells"]:
        if cell["cell_type"] == "markdown":
            lines = "".join(cell["source"]).replace("`", "").splitlines()
            headings += [line.lstrip("# ") for line in lines if line.startswith("#")]
        tags, heading = cell["metadata"].get("tags", []), "".join(headings[-1:])
        name = next(iter(catalogue.experiments([{"metadata": {"tags": tags}}])), heading)
        for output in cell.get("outputs", []):
            if picture := output.get("data", {}).get("image/png"):
                figures.setdefault(name, {"name": name, "caption": heading, "pictures": []})
                figures[name]["pictures"].append("".join(picture))
            if output.get("name") == "stdout" and "finding" in tags:
                findings += "".join(output["text"]).splitlines()
    found = {"figures": [*figures.values()], "findings": findings, "is_executed": True}
    found["experiments"] = catalogue.experiments(catalogue.cells(notebook))
    found["chosen"] = document["metadata"].get("analysis", {})
    return found | ({"title": headings[0]} if headings else {})
