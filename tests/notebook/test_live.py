"""Cells in any order never save a wrong result, and never lose a right one."""

import json
import shutil
from pathlib import Path

import pytest
import xarray as xr

import analysis
from analysis.notebook import study
from tests.small import CELLS, PARAMETERS, write


def test_a_changed_value_recomputes_only_what_read_it_and_changing_back_nothing(kernel, capsys):
    kernel.run()
    kernel.run("experiments = 'all'", "experiment:size", "claims")
    first = analysis.load("results/small.nc")
    assert kernel.saved[0]["experiments"] == ["fit", "size"]

    kernel.run("scale = '2'", "claims")
    assert kernel.saved[1] == {"fit"}
    assert "Left out size. Computed with another scale." in capsys.readouterr().out
    assert "size" in analysis.load("results/earlier/small.1.nc").children
    kernel.run("experiment:size", "claims")
    assert kernel.saved[0]["scale"] == 2
    assert analysis.load("results/small.nc")["size"].norm.equals(2 * first["size"].norm)

    kernel.restart()
    kernel.run()
    xr.testing.assert_identical(analysis.load("results/small.nc")["size"], first["size"])
    assert kernel.steps_taken == 3 * 4


def test_the_file_survives_a_restart_and_the_loss_of_the_store(kernel, capsys):
    kernel.run()
    assert f"to {Path('results/small.nc')}" in capsys.readouterr().out
    first = analysis.load("results/small.nc")
    shutil.rmtree("results/.resume")
    for cells in (
        ["parameters", "check", "claims"],
        ["parameters", "check", "lr = 1", "claims"],
        [],
    ):
        kernel.restart()
        kernel.run(*cells)
        for name in ("fit", "claims"):
            xr.testing.assert_identical(analysis.load("results/small.nc")[name], first[name])
        assert kernel.saved[0]["lr"] == 0.01
    assert kernel.steps_taken == 3 * 4


def test_a_trial_is_returned_and_not_saved(kernel):
    kernel.run()
    tried = kernel.fit.run(lr="0.1", repeats=1)
    kernel.run("claims")
    assert kernel.saved[0]["lr"] == 0.01
    assert not tried.loss[0].equals(analysis.load("results/small.nc")["fit"].loss[0])
    kernel.fit.run().loss[:] = 0
    assert kernel.fit.run().loss.all()
    with pytest.raises(ValueError, match="Did you mean 'steps'"):
        kernel.fit.run(step=3)


def test_arms_of_a_repeat_are_paired_and_repeats_differ(kernel):
    kernel.run()
    drawn = kernel.size.run().drawn
    assert (drawn.sel(power=1) == drawn.sel(power=2)).all()
    assert len({*drawn.values.flat, *kernel.size.run(seed=1).drawn.values.flat}) == 6


def test_an_experiment_of_your_own_is_saved_among_the_parameters(kernel):
    kernel.run()
    kernel.run("@study.experiment\ndef lr_(p): return {'twice': 2 * p.lr}\nlr_.run()", "claims")
    assert kernel.saved[0]["experiments"] == ["fit", "lr"] and kernel.saved[1] == {"fit", "lr"}
    with pytest.raises(ValueError, match="Call the function lr_"):
        kernel.run("@study.experiment\ndef lr(p): pass")
    with pytest.raises(ValueError, match=r"Write p\.steps"):
        kernel.run("@study.experiment\ndef mine(p): return {'n': steps}\nmine.run()")


@pytest.mark.parametrize(
    "edit",
    [
        CELLS["definitions"].replace("(output, y)\n", "(output / 2, y)\n"),
        "pathlib.Path('sizes.py').write_text('WIDTH = 16')",
        "pathlib.Path('nets.py').write_text(open('nets.py').read().replace('0.2', '0.5'))",
        "import numpy; numpy.savez('table.npz', x=numpy.eye(60, 4), y=numpy.arange(60) % 2)",
    ],
)
def test_edited_code_data_and_models_are_noticed_in_a_live_kernel(kernel, capsys, edit):
    kernel.run()
    before = kernel.fit.run()
    kernel.run(edit, "claims")
    assert "Left out fit" in capsys.readouterr().out
    assert not kernel.fit.run().loss.equals(before.loss)


def test_running_the_check_or_the_protocol_again_forgets_no_claim(kernel):
    kernel.run()
    kernel.run("check", CELLS["experiment:fit"].partition("@fit.claims")[0], "claims")
    assert analysis.load("results/small.nc")["claims"].claim.size == 1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (PARAMETERS.replace("scale =", "scael ="), "'scael'. Did you mean 'scale'"),
        ("step = 7", "'step'. Did you mean 'steps'"),
        ("lr = -1; steps = 2.5", "lr must be a number above 0, not -1.\nsteps must be a whole"),
        ("experiments = 'fitt'", "Did you mean 'fit'"),
        ("experiments = 'fit,unheard_of'", "Unknown experiment 'unheard_of'"),
        ("model = 'cnn'", "takes images"),
        ("del steps", "steps is not set"),
    ],
)
def test_a_bad_parameter_names_its_fix(kernel, cell, message):
    kernel.run()
    with pytest.raises(ValueError, match=message):
        kernel.run(cell, "check", "experiment:fit", "claims")


def test_the_notebooks_file_tells_a_wrong_parameter_from_a_variable(kernel, monkeypatch):
    cells = {"": "for step in range(3): pass", **CELLS, "parameters": PARAMETERS + "epochs = 3"}
    monkeypatch.setenv("JPY_SESSION_NAME", write(cells.items()))
    with pytest.raises(ValueError, match=r"\AUnknown parameter 'epochs'[^\n]*\nIf it is"):
        kernel.run(*cells.values())
    kernel.run("parameters", "check")  # The cell is mended, and the notebook is not yet saved.
    assert kernel.step == 2 and kernel._epochs == 3


def test_vs_code_names_the_notebooks_file_in_a_variable(kernel):
    cells = CELLS | {"parameters": PARAMETERS + "epochs = 3"}
    kernel.namespace["__vsc_ipynb_file__"] = write(cells.items())
    with pytest.raises(ValueError, match="Unknown parameter 'epochs'"):
        kernel.run(*cells.values())


def test_a_misspelt_model_is_refused_although_it_is_a_class(kernel, monkeypatch):
    cells = CELLS | {"parameters": PARAMETERS + "modle = dict"}
    monkeypatch.setenv("JPY_SESSION_NAME", write(cells.items()))
    with pytest.raises(ValueError, match="Did you mean 'model'"):
        kernel.run(*cells.values())


@pytest.mark.parametrize("name", ["unheard_of", "LR"])
def test_under_papermill_any_injected_name_must_be_a_parameter(kernel, monkeypatch, name):
    monkeypatch.setattr(study, "_given_to_papermill", lambda: "small.ipynb")
    with pytest.raises(ValueError, match=f"Unknown parameter '{name}'"):
        kernel.run("parameters", f"{name} = 3", "check")


def test_a_near_miss_in_another_cell_is_remarked_on(kernel, capsys):
    kernel.run()
    kernel.run("stesp = 9", "claims")
    assert (
        "stesp is no parameter, and changes nothing. Did you mean steps?" in capsys.readouterr().out
    )


def test_skips_are_saved_and_all_of_them_are_an_error(kernel):
    kernel.run()
    kernel.run("experiments, scale = 'all', 200", "experiment:size", "claims")
    skipped = analysis.load("results/small.nc").attrs["skipped"]
    assert json.loads(skipped) == {"size": "Lower <scale>."}
    with pytest.raises(ValueError, match="Every experiment was skipped"):
        kernel.run("experiments, result_name, lr = 'size', 'other', 1", "experiment:size", "claims")


def test_a_diverged_network_tests_no_claim(kernel):
    kernel.run()
    kernel.run("lr = 1e6", "experiment:fit", "claims")
    claims = analysis.load("results/small.nc")["claims"]
    assert claims.verdict.item() == "not tested" and "diverged at lr=1e+06" in claims.reason.item()


def test_a_file_that_reaches_a_point_as_its_argument_is_watched(kernel):
    kernel.run()
    kernel.run(
        "@study.experiment(file=lambda p: [p.tokenizer])\n"
        "def length(p, file): return {'n': len(pathlib.Path(file).read_text())}"
    )
    for text in ("a", "abc"):
        Path("words.json").write_text(text)
        assert kernel.length.run(tokenizer="words.json").n.item() == len(text)


@pytest.mark.parametrize("skipped", ["the definitions", "the claims"])
def test_an_experiment_that_is_half_defined_after_a_restart_keeps_its_place(kernel, skipped):
    kernel.run()
    first = analysis.load("results/small.nc")
    kernel.restart()
    kernel.run("parameters", "check")
    if skipped == "the definitions":
        with pytest.raises(ValueError, match=r"fit needs trained\. Run the cells above"):
            kernel.run("experiment:fit")
    else:
        kernel.run("definitions", CELLS["experiment:fit"].partition("@fit.claims")[0])
    kernel.run("claims")
    for name in ("fit", "claims"):
        xr.testing.assert_identical(analysis.load("results/small.nc")[name], first[name])
