"""The results of the `full` presets, which ship with the notebooks."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import catalogue, results
from analysis.notebook import protocols, saving
from analysis.notebook.experiments import Outcome

LABEL = "Shipped result of the full preset, not of this notebook's parameters"


def path_of(notebook: str) -> Path:
    return catalogue.FOLDER / "evidence" / f"{notebook}.nc"


def shipped(
    notebook: str, experiment: str, cells: Iterable[str]
) -> tuple[Outcome, dict[str, Any]] | None:
    """Its outcome and the parameters behind that, unless these cells define another protocol."""
    tree, outcomes = _loaded(path_of(notebook))
    made_by = json.loads(tree.attrs.get("protocols", "{}")).get(experiment)
    if made_by != protocols.fingerprint(cells, experiment):
        return None
    return outcomes[experiment], json.loads(tree.attrs["parameters"])


@cache
def _loaded(path: Path) -> tuple[xr.DataTree, dict[str, Outcome]]:
    if not path.exists():
        return xr.DataTree(), {}
    return (tree := results.load(path)), saving.outcomes_in(tree)
