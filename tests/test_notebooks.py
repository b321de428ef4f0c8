"""The shipped notebooks. `make test` also runs each at its default size under nbval."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import papermill
import pytest

import analysis
from analysis.batch import catalogue
from analysis.batch.planning import plan
from analysis.cli import main

PACKAGE = Path(analysis.__file__).parent
EVERY_NOTEBOOK_HAS = {"seed", "repeats", "device", "dataset", "model", "experiments", "optimizer"}
EVERY_NOTEBOOK_HAS |= {"lr", "steps", "batch_size", "output_dir"}


def python(*arguments, cwd, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options
    )


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_every_parameter_has_help_and_a_rule(name):
    path = catalogue.find(name)
    tagged = {
        tag: c.source for c in nbformat.read(path, 4).cells for tag in c.metadata.get("tags", [])
    }
    namespace = {}
    exec(tagged["parameters"], namespace)
    declared = {key for key in namespace if not key.startswith("_")}
    exec(tagged["check"], namespace)
    assert declared == set(namespace["study"].parameters) >= EVERY_NOTEBOOK_HAS
    assert {
        key for key, found in papermill.inspect_notebook(path).items() if found["help"]
    } == declared


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_a_notebook_is_committed_with_the_outputs_of_one_clean_run(name):
    path = catalogue.find(name)
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(
        output.output_type == "error" or output.get("name") == "stderr" for output in outputs
    )
    assert path.stat().st_size < 2_000_000


@pytest.mark.slow
@pytest.mark.parametrize("own_data", [False, True])
def test_every_smoke_preset_runs_every_experiment(tmp_path, monkeypatch, own_data):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(200, size=(150, 7, 9, 3), dtype=np.uint8)
    images[range(150), :, :, np.arange(150) % 3] += 50  # Something to learn, and so a boundary.
    np.savez("mine.npz", x=images, y=["cat", "$dog", "<eel>$"] * 50)
    dataset = ["-p", "dataset", "mine.npz"] if own_data else []
    assert main(["run", "--preset", "smoke", "--out", "out", *dataset]) == 0
    page = Path("out/index.html").read_text()
    for name in catalogue.NOTEBOOKS:
        result = analysis.load(f"out/{name}.nc")
        assert set(result.children) == {
            *json.loads(result.attrs["parameters"])["experiments"],
            "claims",
        }
        # A tiny network may have no boundary, or no cut near it, and then migration has no ratio.
        may_be_undefined = result["claims"].experiment == "migration"
        assert (np.isfinite(result["claims"].effect) | may_be_undefined).all()
        assert f"{name}.ipynb" in page
        assert result["claims"].claim.values[0] in page
    assert page.count("<img") >= 10


@pytest.mark.parametrize(
    "preset",
    sorted(catalogue.FOLDER.glob("presets/*/*.yaml")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_every_preset_passes_its_notebooks_check(tmp_path, monkeypatch, wikitext, preset):
    monkeypatch.chdir(wikitext.parent)
    np.savez(
        tmp_path / "like cifar.npz", x=np.zeros((400, 32, 32, 3), np.uint8), y=np.arange(400) % 10
    )
    (job,) = plan(
        [preset.parent.name], tmp_path, preset.stem, {"dataset": tmp_path / "like cifar.npz"}
    )
    assert "experiments" in job.parameters


@pytest.mark.slow
def test_the_tiny_imagenet_preset_runs_at_a_reduced_size(tmp_path, tiny_imagenet):
    reduced = {"dataset": tiny_imagenet, "repeats": 1, "n_models": 4, "steps": 1, "n_indices": 2}
    options = [str(word) for item in reduced.items() for word in ("-p", *item)]
    assert (
        main(
            [
                "run",
                "geometry_bias",
                "--preset",
                "paper_tiny_imagenet",
                "--out",
                str(tmp_path),
                *options,
            ]
        )
        == 0
    )
    assert analysis.load(tmp_path / "geometry_bias.nc")["real_index"].accuracy.notnull().all()


@pytest.mark.slow
def test_the_guidance_paper_preset_runs_at_a_reduced_size(
    tmp_path, monkeypatch, imagenet, wikitext
):
    monkeypatch.chdir(wikitext.parent)
    reduced = {"dataset": imagenet, "image_size": 16, "repeats": 1, "batch_size": 4, "top": 1}
    reduced |= {"experiments": "guides,error_consistency,probes,language", "vit_model": "small_vit"}
    reduced |= {"width": 8, "depth": 3, "steps": 2, "guide_steps": 1, "disconnect_step": 1}
    reduced |= {"language_width": 8, "language_guide_width": 32, "sequence_batch_size": 4}
    reduced |= {"language_steps": 1, "language_guide_steps": 1}
    options = [str(word) for item in reduced.items() for word in ("-p", *item)]
    assert main(["run", "guidance", "--preset", "paper", "--out", "out", *options]) == 0
    result = analysis.load("out/guidance.nc")
    assert result["guides"].paired.sel(guide="trained").isel(step=0).sum() == 21
    assert np.isfinite(result["language"].word_perplexity).all()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paper", "paper_reviews"])
def test_the_gradient_paper_presets_run_at_a_reduced_size(
    tmp_path, monkeypatch, nico, amazon, preset
):
    monkeypatch.chdir(tmp_path)
    reduced = {"repeats": 1, "steps": 2, "batch_size": 4, "image_size": 8, "text_width": 8}
    reduced |= {"experiments": "bias,architectures"}
    reduced |= {"model": "mlp", "architectures": "cnn5,lstm"} if preset == "paper" else {}
    options = [str(word) for item in reduced.items() for word in ("-p", *item)]
    assert main(["run", "gradient_directions", "--preset", preset, "--out", "out", *options]) == 0
    assert (analysis.load("out/gradient_directions.nc")["architectures"].gap > 0).all()


def test_all_guidance_experiments_on_a_table_leaves_out_those_for_images(tmp_path):
    np.savez(tmp_path / "table.npz", x=np.eye(20), y=np.arange(20) % 2)
    table = {"dataset": tmp_path / "table.npz", "guide_model": "mlp"}
    (job,) = plan(["guidance"], tmp_path, None, table | {"experiments": "all"})
    assert {"guides", "deep_convnet"} & {*job.parameters["experiments"]} == {"guides"}
    with pytest.raises(ValueError, match="need images"):
        plan(["guidance"], tmp_path, None, table | {"experiments": "deep_convnet"})


@pytest.mark.slow
def test_plain_papermill_works_from_any_folder_and_stops_at_a_typo(tmp_path):
    name = "gradient_directions"
    preset = catalogue.FOLDER / "presets" / name / "smoke.yaml"
    command = ["-m", "papermill", catalogue.find(name), "out.ipynb", "-f", preset]
    assert (
        python(*command, "-p", "seed", "1", "-p", "experiments", "bias", cwd=tmp_path).returncode
        == 0
    )
    path = tmp_path / "results" / f"{name}.nc"
    earlier = path.read_bytes()
    assert set(analysis.load(path).children) == {"bias", "claims"}

    mistyped = python(*command, "-p", "sede", "1", cwd=tmp_path)
    assert mistyped.returncode == 1
    assert "Did you mean 'seed'" in mistyped.stderr
    assert path.read_bytes() == earlier


BROKEN_FORMULAS = {
    "geometry_bias": (
        "geometry/average.py",
        "(first + second) / n_gradients",
        "first / n_gradients",
    ),
    "partition_density": (
        "partition/neighbourhoods.py",
        "[frame, -frame,",
        "[frame, frame,",
    ),
    "guidance": ("guidance/similarity.py", "x - x.mean(0), y - y.mean(0)", "x, y"),
    "feature_interaction": (
        "features/combinatorial.py",
        "miss**2 * above_chance",
        "miss * above_chance",
    ),
    "gradient_directions": ("gradients/theory.py", "share * area, aa * ac", "area, aa * ac"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_nbval_fails_a_notebook_whose_instrument_has_a_broken_formula(tmp_path, name):
    file, right, wrong = BROKEN_FORMULAS[name]
    copy = shutil.copytree(
        PACKAGE, tmp_path / "analysis", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(catalogue.SHIPPED / "data", tmp_path / "data")
    shutil.copy(catalogue.find(name), tmp_path)
    source = (copy / file).read_text()
    assert right in source
    (copy / file).write_text(source.replace(right, wrong))
    options = ["-x", "--nbval-lax", "--nbval-current-env", f"{name}.ipynb"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    checked = python("-m", "pytest", *options, cwd=tmp_path, env=environment)
    assert checked.returncode == 1
    assert "AssertionError" in checked.stdout


@pytest.mark.slow
def test_the_wheel_carries_notebooks_presets_and_data(tmp_path):
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=PACKAGE.parent)
    assert built.returncode == 0, built.stderr
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = python(
        "-c", "from analysis.files import SHIPPED; print(SHIPPED)", cwd=tmp_path, env=environment
    )
    assert Path(where.stdout.strip()).is_relative_to(tmp_path)
    for command in (["copy", "mine"], ["run", "guidance", "--preset", "smoke", "--out", "out"]):
        done = python("-m", "analysis", *command, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
    assert len([*tmp_path.glob("mine/*.ipynb"), *tmp_path.glob("mine/presets/*/smoke.yaml")]) == 10
    assert (tmp_path / "out" / "guidance.nc").exists()
