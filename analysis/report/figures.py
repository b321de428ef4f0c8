"""The title, pictures and findings of one run, for the report."""

import base64
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis import catalogue, fingerprints
from analysis.files import replacing
from analysis.report.saved import Saved


def of_run(stem: Path, notebook: Path | None) -> dict[str, Any]:
    """Drawn once, by the notebook that has just run. Code that lies in the folder is never run."""
    result, kept = Path(f"{stem}.nc"), stem.parent / ".resume" / f"{stem.name}.figures"
    state = [fingerprints.of_path(path) for path in (result, f"{stem}.ipynb")]
    with suppress(OSError, ValueError, KeyError):
        if (contents := json.loads(kept.read_bytes()))["state"] == state:
            return contents
    contents = _as_executed(Path(f"{stem}.ipynb")) | {"state": state}
    if notebook and catalogue.experiments(catalogue.cells(notebook)):
        contents |= _drawn(Saved(result, notebook))
        with replacing(kept) as temporary:
            temporary.write_text(json.dumps(contents), encoding="utf-8")
    return contents


def _drawn(saved: Saved) -> dict[str, Any]:
    figures, findings = [], []
    for name, made in saved.drawings():
        lines = [found for found in made.findings if isinstance(found, str)]
        is_experiment = name in saved.tree.children
        findings += [] if is_experiment else lines
        caption = " ".join([f"{name}: {made.caption}", *lines * is_experiment])
        figures += [
            {"caption": caption, "png": base64.b64encode(x).decode()} for x in made.pictures()
        ]
    return {"figures": figures, "findings": findings}


def _as_executed(notebook: Path) -> dict[str, Any]:
    """Its title, and its outputs, each with the heading that it stands under."""
    headings, figures, findings = [], [], []
    for cell in json.loads(notebook.read_bytes())["cells"]:
        if cell["cell_type"] == "markdown":
            lines = "".join(cell["source"]).replace("`", "").splitlines()
            headings += [line.lstrip("# ") for line in lines if line.startswith("#")]
        for output in cell.get("outputs", []):
            if picture := output.get("data", {}).get("image/png"):
                figures.append({"caption": "".join(headings[-1:]), "png": "".join(picture)})
            if output.get("name") == "stdout" and "finding" in cell["metadata"].get("tags", []):
                findings += "".join(output["text"]).splitlines()
    return {"figures": figures, "findings": findings} | ({"title": headings[0]} if headings else {})
