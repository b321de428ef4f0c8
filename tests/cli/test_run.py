import json
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import analysis
from analysis import catalogue
from analysis.cli import main
from analysis.cli.plan import plan
from analysis.notebook import saving


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["-p", "sede", "1"], "Did you mean 'seed'"),
        (["guidance", "-p", "radius", "1"], "Unknown parameter 'radius'"),
        (["-p", "probe_size", "many"], "gradient_directions: probe_size must be a whole number"),
        (["-p", "dataset", "cifar-1O"], "Did you mean 'cifar10'"),
        (["-p", "device", "cuda:99"], "Set device to 'cpu' or 'auto'"),
        (["-p", "output_dir", "elsewhere"], "set by --out"),
        (["--preset", "smok"], "Did you mean 'smoke'"),
        (["partition_density", "-p", "experiments", "phases,slise"], "Did you mean 'slice'"),
        (["partition_density", "-p", "experiments", "donut"], "Unknown experiment 'donut'"),
        (["guidance", "-p", "disconnect_step", "0"], "disconnect_step must be"),
        (["guidance", "-p", "top", "11"], "top"),
        (["guidance", "-p", "dataset", "photos/birds"], "There is no file or folder at"),
        (["guidence"], "Did you mean 'guidance'"),
    ],
)
def test_a_bad_request_runs_nothing_and_touches_nothing(tmp_path, capsys, arguments, fix):
    earlier = dict.fromkeys(["guidance.nc", "guidance.ipynb", "index.html"], "earlier")
    for name, content in earlier.items():
        (tmp_path / name).write_text(content)
    assert main(["run", *arguments, "--out", str(tmp_path)]) == 2
    assert fix in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_a_parameter_overrides_the_preset_and_reaches_only_those_that_declare_it(tmp_path):
    overrides = {"radius": "1e-1", "steps": "7"}
    density, guidance = plan(["partition_density", "guidance"], tmp_path, "smoke", overrides)
    assert density.parameters.items() >= {"radius": 0.1, "steps": 7, "repeats": 2}.items()
    assert "radius" not in guidance.parameters


def test_copies_run_with_their_own_presets_and_edits_are_never_overwritten(tmp_path, capsys):
    assert main(["copy", str(tmp_path)]) == 0
    assert {path.stem for path in tmp_path.glob("*.ipynb")} == set(catalogue.EVERY_NOTEBOOK)
    preset = tmp_path / "presets" / "guidance" / "smoke.yaml"
    preset.write_bytes("\ufefflr: 1e-4\r\n".encode())
    mine = shutil.copy(tmp_path / "guidance.ipynb", tmp_path / "mine.ipynb")
    (job,) = plan([str(mine)], tmp_path / "out", "smoke", {})
    assert (job.parameters["lr"], job.parameters["result_name"]) == (1e-4, "mine")
    assert main(["copy", str(tmp_path)]) == 2
    assert main(["run", str(mine), "--out", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert "1e-4" in preset.read_text()


@pytest.mark.parametrize(
    "command",
    [
        ["run", "old.ipynb"],
        ["sweep", "old.ipynb", "--grid", "seed", "0"],
        ["export", str(saving.shipped_path("compare_architectures")), "--notebook", "old.ipynb"],
    ],
    ids=["run", "sweep", "export"],
)
def test_a_copy_from_version_0_1_is_refused_before_a_cell_runs(small, capsys, command):
    cell = new_code_cell("open('was_run', 'w').close()", metadata={"tags": ["parameters"]})
    nbformat.write(new_notebook(cells=[cell]), "old.ipynb")
    assert main([*command, "--out", "out"]) == 2
    assert "`analysis copy` again" in capsys.readouterr().err
    assert not Path("was_run").exists() and not Path("out").exists()


def test_the_notebooks_are_found_in_their_folder_and_a_users_own_is_not(tmp_path, monkeypatch):
    papers = ["geometry_bias", "partition_density", "guidance"]
    papers += ["feature_interaction", "gradient_directions"]
    ours = [*papers, "compare_architectures", "inspect_model"]
    found = catalogue.NOTEBOOKS, catalogue.STUDIES, catalogue.EVERY_NOTEBOOK
    for listed, count in zip(found, [5, 6, 7], strict=True):
        assert [name for name in listed if name in ours] == ours[:count]
    names = ["sixth.ipynb", "presets/sixth/smoke.yaml", "references/sixth.bib", "Untitled.ipynb"]
    for name in [*names, "other.ipynb", "presets/other/smoke.yaml"]:
        (file := tmp_path / "notebooks" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.setattr("analysis.files.SHIPPED", tmp_path)
    found = runpy.run_path(catalogue.__file__)
    assert found["NOTEBOOKS"] == found["STUDIES"] == ["sixth"]
    assert found["EVERY_NOTEBOOK"] == ["sixth", "other"]


def test_help_and_list_do_not_import_torch():
    code = "import sys, analysis.cli as c; c.main(['list']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        ("raise RuntimeError('<script>')", "&lt;script&gt;"),
        ("import os; os._exit(1)", "The kernel died"),
        ("raise SystemExit(0)", "without saving a result"),
    ],
)
def test_a_failing_notebook_spares_its_earlier_result_and_the_others(
    small, tmp_path, ending, problem
):
    paths = [tmp_path / "first.ipynb", tmp_path / "second #2.ipynb"]
    for path, body in zip(paths, [f"if seed: exec({ending!r})", "pass"], strict=True):
        *start, last = nbformat.read(small, 4).cells[1:]
        cells = [new_markdown_cell("# A <b>title"), *start, new_code_cell(body), last]
        nbformat.write(new_notebook(cells=cells), path)
    out = tmp_path / "out {braces} $HOME"
    assert main(["run", str(paths[0]), "--out", str(out)]) == 0
    earlier = {name: (out / name).read_bytes() for name in ("first.nc", "first.ipynb")}

    assert main(["run", *map(str, paths), "--out", str(out), "-p", "seed", "1"]) == 1
    assert {name: (out / name).read_bytes() for name in earlier} == earlier
    assert json.loads(analysis.load(out / "second #2.nc").attrs["parameters"])["seed"] == 1
    page = (out / "index.html").read_text("utf-8")
    for text in (
        problem,
        "earlier run",
        "first.failed.ipynb",
        "second%20%232.nc",
        "A &lt;b&gt;title",
    ):
        assert text in page


@pytest.mark.parametrize("command", [["--help"], ["run", "--help"], ["list"], ["list", "guidance"]])
def test_help_and_list_show_what_can_be_chosen(capsys, command):
    with suppress(SystemExit):
        main(command)
    shown = capsys.readouterr().out
    for word in ("guidance: Can one architecture", "shift_invariance", "smoke", "guide_model"):
        assert word in shown
    assert ("shared_errors" in shown) != ("guide's architecture," in shown)


def test_a_run_in_which_every_experiment_is_skipped_is_an_error(small, capsys):
    options = ["-p", "experiments", "size", "-p", "scale", "200"]
    assert main(["run", small, "--out", "out", *options]) == 2
    assert "Every experiment was skipped.\nSkipped size. Lower <scale>." in capsys.readouterr().err


@pytest.mark.slow
def test_your_own_analysis_py_is_not_run_and_the_report_draws_the_figures(small):
    Path("analysis.py").write_text("open('was_run', 'w').close()")
    assert main(["run", small, "--out", "out"]) == 0
    assert not Path("was_run").exists()
    assert "<figcaption>The &lt;test&gt; loss." in Path("out/index.html").read_text("utf-8")


def test_a_parameter_keeps_its_value_and_help_when_a_formatter_wraps_its_line():
    source = 'a: list = [\n    1,\n    2,\n]  # Sizes.\nb = (\n    "x"  # A name.\n)\nc = 3'
    found = catalogue.assignments(source)
    assert found == {"a": ("[1, 2]", "Sizes."), "b": ('"x"', "A name."), "c": ("3", "")}
