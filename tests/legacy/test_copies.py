"""Copies of the notebooks of version 0.1, its results and its modules' names keep working."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import xarray as xr

import analysis
from analysis.cli import main
from analysis.legacy.names import MOVED
from tests.small import PARAMETERS, write

CHECK = """
from analysis.notebook import Study, claims, rules
study = Study(globals(), experiments=["fit"], pause=rules.real(closed=True), **rules.own_files())
"""
IMPORTS = """
import pathlib
from analysis import plotting, training
from analysis.notebook import widgets
"""
BODY = """
def fit(seed):
    def measure(network):
        with open("measured.log", "a") as log:
            log.write(".")
        return training.evaluate(network, study.data.test)

    budget = {"steps": steps, "lr": lr, "at": [0, steps], "measure": measure, "seed": seed}
    return training.train(study.build(model), study.data.train, **budget)

if "fit" in experiments:
    fits = study.sweep(fit)
    study.record("fit", fits, claims.less("It falls", fits.loss[:, -1], fits.loss[:, 0], "start"))
assert not pathlib.Path("fail").exists()
"""
FIGURE = """
if fits := study.get("fit"):
    plotting.curves(fits.loss, "step")
    print(f"It took {steps} steps.")
"""
EXPLORER = "display(widgets.Explorer(lambda f, n: f.subplots().plot(fits.loss[n]), n=[0, 1]))"
OLD = [("parameters", PARAMETERS), ("check", CHECK), ("figure", IMPORTS), ("", BODY)]
OLD += [("figure finding", FIGURE), ("explorer", EXPLORER), ("", "study.save()\nstudy")]


@pytest.mark.slow
def test_an_old_copy_runs_resumes_sweeps_exports_and_reopens(small, capsys):
    old = write(OLD, "old.ipynb")
    Path("fail").touch()
    assert main(["run", old, "--out", "out"]) == 1
    Path("fail").unlink()
    assert main(["run", old, "--out", "out"]) == 0
    assert Path("measured.log").read_text() == "." * 3 * 2
    result, page = analysis.load("out/old.nc"), Path("out/index.html").read_text()
    assert json.loads(result.attrs["sources"]).keys() >= {"table.npz", "nets.py", "sizes.py"}
    assert "It took 4 steps." in page and "<img" in page and "It falls" in page

    assert main(["sweep", old, "--out", "swept", "--grid", "lr", "0.01", "0.1"]) == 0
    swept = analysis.load("swept/old.nc")["fit"].loss
    xr.testing.assert_equal(swept.sel(lr=0.01, drop=True), result["fit"].loss)

    assert main(["export", "out/old.nc", "--notebook", old, "--out", "paper"]) == 0
    assert [file.name for file in Path("paper").glob("*.pdf")] == ["fit.pdf"]
    (explorer,) = analysis.reopen("out/old.nc", old)
    assert explorer.image.value
    assert main(["list", old]) == 0 and "experiments: fit" in capsys.readouterr().out


def test_an_old_copy_saves_over_no_matching_result_after_a_restart(small):
    for cells in (OLD, [*OLD[:2], OLD[-1]]):
        exec("\n".join(source for _, source in cells), {"display": print})
    assert analysis.load("results/small.nc")["claims"].claim.values.tolist() == ["It falls"]


def test_an_old_result_is_drawn_by_todays_notebook(tmp_path):
    """Version 0.1 wrote it, at the smoke preset."""
    old = Path(__file__).with_name("compare_architectures.nc")
    assert main(["export", str(old), "--out", str(tmp_path)]) == 0
    drawn = {file.stem for file in tmp_path.glob("*.pdf")}
    assert drawn > {*analysis.load(old).children} - {"claims"}
    assert "fit: The training and validation score" in (tmp_path / "captions.txt").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("name", MOVED)
def test_a_moved_module_has_its_old_name_too(name):
    assert import_module(name) is import_module(MOVED[name])
