"""Each article from top to bottom under nbval, which compares what its fixed parts print."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import CodeType

import matplotlib.pyplot as plt
import nbformat
import pytest

import analysis
from analysis import catalogue
from tests.studies import smoke, study_of

pytestmark = pytest.mark.slow


def printing_toys(document):
    toys = [cell for cell in document.cells if catalogue.TOY in cell.metadata.get("tags", [])]
    return [c for c in toys if any(o.get("name") == "stdout" for o in c.get("outputs", []))]


def nbval(document, folder):
    for cell in printing_toys(document):
        cell.metadata.tags.append("nbval-check-output")
    nbformat.write(document, folder / "article.ipynb")
    command = [sys.executable, "-m", "pytest", "-x", "--nbval-lax", "--nbval-current-env"]
    return subprocess.run([*command, "article.ipynb"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("name", catalogue.EVERY_NOTEBOOK)
def test_it_runs_small_on_the_readers_own_class_and_prints_what_is_committed(tmp_path, name):
    document, study = nbformat.read(catalogue.find(name), 4), study_of(name)
    assert printing_toys(document)
    values = smoke(name) | {"experiments": [study.key]}
    lines = [f"{key} = {value!r}" for key, value in values.items()]
    own = {"inspect_model": "model = make", "guidance": "model = guide_model = Net"}
    lines.append(own.get(name, "model = Net"))
    (cell,) = [cell for cell in document.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source = "\n".join([cell.source, *lines])
    done = nbval(document, tmp_path)
    assert done.returncode == 0, done.stdout[-3000:]
    assert study.key in analysis.load(tmp_path / "results" / f"{name}.nc").children


def test_another_printed_number_fails(tmp_path):
    document = nbformat.read(catalogue.find("partition_density"), 4)
    (output,) = printing_toys(document)[0].outputs
    output.text = output.text.replace("3", "4")
    done = nbval(document, tmp_path)
    assert done.returncode == 1 and "Cell outputs differ" in done.stdout


BROKEN_FORMULAS = {
    "geometry_bias": ("geometry.average", "(first + second) / n_gradients", "first / n_gradients"),
    "partition_density": ("partition.neighbourhoods", "[frame, -frame,", "[frame, frame,"),
    "guidance": ("guidance.similarity", "x - x.mean(0), y - y.mean(0)", "x, y"),
    "feature_interaction": ("features.combinatorial", "miss**2 * above", "miss * above"),
    "gradient_directions": ("gradients.bias", "share * area, aa * ac", "area, aa * ac"),
    "compare_architectures": ("geometry.average", "size * response", "response"),
}


def replace_code(monkeypatch, owner, code):
    """Give the functions of a module or class new code, also where they are imported already."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and (thing := vars(owner).get(inner.co_name)):
            while hasattr(thing, "__wrapped__"):
                thing = thing.__wrapped__
            if isinstance(thing, type):
                replace_code(monkeypatch, thing, inner)
            elif hasattr(thing, "__code__"):
                monkeypatch.setattr(thing, "__code__", inner)


@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_the_case_by_hand_notices_a_broken_formula(monkeypatch, name):
    where, right, wrong = BROKEN_FORMULAS[name]
    module = import_module(f"analysis.{where}")
    source = Path(module.__file__).read_text("utf-8")
    assert right in source
    replace_code(monkeypatch, module, compile(source.replace(right, wrong), where, "exec"))
    cells = [cell for cell in catalogue.cells(catalogue.find(name)) if cell["cell_type"] == "code"]
    namespace = {"__name__": "__main__"}
    with pytest.raises(AssertionError):
        for source in catalogue.tagged(cells, catalogue.TOY):
            exec(source, namespace)
    plt.close("all")
