"""Run a notebook's replication in this process, as it is or with an edit."""

import shutil
from pathlib import Path

from analysis import catalogue
from analysis.notebook import definitions


def study_of(name, **parameters):
    path = catalogue.find(str(name))
    return definitions.load(path, catalogue.cells(path), parameters)


def smoke(name):
    return catalogue.preset(catalogue.find(name), "smoke", name)


def edited_copy(folder, name, right, wrong):
    """A copy of the notebook, beside a replication in which `right` has become `wrong`."""
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(catalogue.REPLICATIONS, folder / "replications", ignore=ignored)
    modules = [file for file in copy.glob(f"{name}/*.py") if right in file.read_text("utf-8")]
    assert modules
    for file in modules:
        file.write_text(file.read_text("utf-8").replace(right, wrong), "utf-8")
    return Path(shutil.copy(catalogue.find(name), folder))
