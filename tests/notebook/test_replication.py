"""An article's experiments and most of its parameters lie in modules beside it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import analysis
from analysis import catalogue
from analysis.cli import main
from analysis.notebook import Common, definitions, parameters
from analysis.notebook.study import Cells
from tests.notebook.conftest import Kernel
from tests.studies import edited_copy

NAME = "partition_density"
PATH = catalogue.find(NAME)
(PARAMETERS,) = catalogue.tagged(catalogue.cells(PATH), "parameters")
SMOKE = catalogue.preset(PATH, "smoke", NAME) | {"repeats": 1, "experiments": "phases"}


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = Kernel()
    kernel.namespace["study"] = definitions.load(PATH, catalogue.cells(PATH), {})
    kernel.run(PARAMETERS, "study.begin(globals())")
    return kernel


def test_a_parameter_out_of_view_counts_once_a_cell_sets_it_and_the_check_says_so(live, capsys):
    assert live.study.values()["directions"] == 25
    live.run(PARAMETERS + "\ndirections = 3", "study.check()")
    assert live.study.values()["directions"] == 3
    assert "also set directions 3" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Did you mean 'directions'"):
        live.run(PARAMETERS + "\ndirectons = 3", "study.check()")


@pytest.mark.parametrize("name", catalogue.EVERY_NOTEBOOK)
def test_no_other_cell_of_an_article_sets_a_parameter(name):
    cells = catalogue.cells(path := catalogue.find(name))
    assert not Cells(cells).defined & definitions.load(path, cells, {}).names


def test_any_unknown_experiment_is_refused_at_once_unless_the_notebook_defines_it(
    live, monkeypatch
):
    document = nbformat.read(PATH, 4)
    document.cells.append(nbformat.v4.new_code_cell("@study.experiment\ndef phase(p): ..."))
    nbformat.write(document, "mine.ipynb")
    monkeypatch.setenv("JPY_SESSION_NAME", "mine.ipynb")
    assert live.study.values(experiments="phase")["experiments"] == ["phase"]
    with pytest.raises(ValueError, match="Unknown experiment 'nothing_like_it'"):
        live.study.values(experiments="phases,nothing_like_it")


def test_the_manuals_own_experiment_runs_beside_the_others(tmp_path):
    page = (catalogue.SHIPPED / "docs" / "architecture.md").read_text("utf-8")
    cell = {"cell_type": "code", "metadata": {"tags": ["experiment:weight_norm"]}}
    cell["source"] = re.search(r"```py\n(.*?)```", page, re.S)[1]
    study = definitions.load(PATH, [*catalogue.cells(PATH), cell], SMOKE | {"output_dir": tmp_path})
    assert (study.experiments["weight_norm"].run().norm > 0).all()
    assert study.result()["claims"].claim.values.tolist() == ["The weights grow"]
    assert "weight_norm" not in definitions.load(PATH, catalogue.cells(PATH), {}).experiments


def test_a_kernel_says_when_its_modules_are_older_than_their_files(tmp_path):
    notebook = edited_copy(tmp_path, NAME, "", "")
    study = definitions.load(notebook, catalogue.cells(notebook), {"get_ipython": print})
    study.values()
    (study.folder / "base.py").write_text("# Edited.")
    with pytest.raises(ValueError, match="Restart the kernel"):
        study.values()


@pytest.mark.slow
def test_an_experiment_runs_without_a_kernel(tmp_path):
    script = f"from replications.{NAME} import phases\nprint(phases.run(**{SMOKE}).sizes['repeat'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"1", done.stderr


@pytest.mark.slow
def test_a_run_takes_the_copy_beside_the_notebook_and_leaves_out_the_toys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = edited_copy(Path("mine"), NAME, "{p.score: found}", "{p.score: found, 'mine': 1}")
    command = ["run", str(notebook), "--out", "out", "--preset", "smoke", "-p", "repeats", "1"]
    command += ["-p", "experiments", "phases"]
    assert main(command) == 0
    result = analysis.load(f"out/{NAME}.nc")
    assert (result["phases"].mine == 1).all() and result.attrs["notebook"] == NAME
    assert not [source for source in json.loads(result.attrs["sources"]) if source.endswith(".py")]
    assert not catalogue.tagged(catalogue.cells(Path(f"out/{NAME}.ipynb")), catalogue.TOY)

    module = Path("mine/replications", NAME, "descents.py")
    module.write_bytes(module.read_bytes().replace(b"'mine': 1", b"'mine': 22"))
    assert main(command) == 0
    assert (analysis.load(f"out/{NAME}.nc")["phases"].mine == 22).all()


@pytest.mark.parametrize("name", catalogue.EVERY_NOTEBOOK)
def test_an_edit_of_the_data_or_the_model_is_noticed(name):
    study = definitions.load(path := catalogue.find(name), catalogue.cells(path), {})
    assert parameters.watched(study.declared).items() >= parameters.watched(Common).items()
