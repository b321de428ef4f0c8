"""The results of the `full` presets, which ship with the notebooks."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import catalogue, checks, results
from analysis.notebook import protocols, saving
from analysis.notebook.experiments import Experiment, Outcome

LABEL = "Shipped result of the full preset, not of this notebook's parameters"


def shipped(notebook: str) -> xr.DataTree:
    """The result of this notebook's `full` preset, which comes with the package."""
    return results.load(path_of(checks.one_of("notebook", notebook, catalogue.STUDIES)))


def path_of(notebook: str) -> Path:
    return catalogue.FOLDER / "evidence" / f"{notebook}.nc"


def of(experiment: Experiment) -> tuple[Outcome, dict[str, Any]] | None:
    """Its shipped outcome and the parameters behind that, unless its protocol is another by now."""
    study, name = experiment.study, experiment.name
    if not (study.folder and catalogue.is_replication(experiment.module)):
        return None
    tree, outcomes = _loaded(path_of(study.folder.name))
    made_by = json.loads(tree.attrs.get("protocols", "{}")).get(name)
    if made_by != protocols.fingerprint(study.folder, name):
        return None
    return outcomes[name], json.loads(tree.attrs["parameters"])


@cache
def _loaded(path: Path) -> tuple[xr.DataTree, dict[str, Outcome]]:
    if not path.exists():
        return xr.DataTree(), {}
    return (tree := results.load(path)), saving.outcomes_in(tree)
