"""The cell that installs the package on Colab, against an imitation of Colab and of pip."""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType

import pytest
from packaging.requirements import Requirement

from analysis import catalogue

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
# From pip-freeze.txt in googlecolab/backend-info, August 2026. Its own kernel runs on these.
ON_COLAB = {"ipykernel": "6.17.1", "ipywidgets": "7.7.1", "pandas": "2.2.3", "psutil": "5.9.5"}


def first_cell(name):
    return next(c for c in catalogue.cells(catalogue.find(name)) if c["cell_type"] == "code")


def run(package=""):
    exec(first_cell("guidance")["source"].replace('package = ""', f"package = {package!r}"), {})


@pytest.fixture
def pip(monkeypatch):
    """The arguments that it is called with, on a Colab that lacks the package."""
    calls = []

    def install(command, **options):
        calls.append(command[1:])
        return subprocess.CompletedProcess(command, "missing" in command[-1], b"", b"No such file")

    monkeypatch.setattr(subprocess, "run", install)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: iter([]))
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    return calls


def test_every_article_begins_with_the_same_cell_which_a_batch_run_leaves_out():
    first, *others = map(first_cell, catalogue.EVERY_NOTEBOOK)
    assert all(other == first for other in others) and catalogue.TOY in first["metadata"]["tags"]


def test_it_installs_what_is_named_and_stops_if_that_fails(pip):
    run("/content/drive/My Drive/lab")
    assert pip == [["-m", "pip", "install", "/content/drive/My Drive/lab"]]
    with pytest.raises(AssertionError, match="No such file"):
        run("/content/missing.zip")


@pytest.mark.parametrize("package", ["", "inductive-bias-lab"])
def test_it_never_asks_an_index_for_the_name(pip, package):
    with pytest.raises(ValueError, match="Upload"):
        run(package)
    assert not pip


def test_it_does_nothing_once_installed_or_anywhere_else(pip, monkeypatch):
    with monkeypatch.context() as patch:
        installed = [PROJECT["project"]["name"]]
        patch.setattr(importlib.metadata, "distributions", lambda name: [name in installed])
        run()
    monkeypatch.delitem(sys.modules, "google.colab")
    run()
    run("/content/lab.zip")
    assert not pip


def test_installing_leaves_colabs_kernel_and_widgets_as_they_are():
    asked = {r.name: r.specifier for r in map(Requirement, PROJECT["project"]["dependencies"])}
    assert not [name for name, version in ON_COLAB.items() if version not in asked[name]]
