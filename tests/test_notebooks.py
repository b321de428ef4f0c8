"""The shipped replications, in this process: every experiment, on every kind of model and data."""

import json
import os
import pickle
import re
import runpy
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import savemat

import analysis
from analysis import catalogue, plotting
from analysis.cli import main
from analysis.cli.plan import plan
from analysis.report.saved import Saved
from tests.figures import faults, overprints
from tests.references.pinning import departures
from tests.studies import edited_copy, smoke, study_of

PACKAGE = Path(analysis.__file__).parent


def python(*arguments, cwd, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options
    )


def run(name, preset, **parameters):
    """What `analysis run` would save, without the kernel."""
    given = catalogue.preset(catalogue.find(name), preset, name) | parameters
    study = study_of(name, **given | {"output_dir": "out"})
    p = study.now()
    for experiment in study.asked(p):
        study.outcome(experiment, p, compute=True)
    study.save()
    return analysis.load(f"out/{name}.nc")


def assert_complete(result):
    """Each experiment ran and draws its figure, or was skipped with a reason."""
    skipped = json.loads(result.attrs["skipped"])
    asked = json.loads(result.attrs["parameters"])["experiments"]
    assert sorted([*result.children, *skipped]) == sorted([*asked, "claims"])
    assert all(skipped.values())
    drawings = dict(Saved(result, None).drawings())
    assert all(drawings[name].figures for name in asked if name not in skipped)
    return skipped


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_the_smoke_preset_runs_every_experiment_and_its_result_redraws(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result, experiments = run(name, preset="smoke"), study_of(name).experiments
    assert [*result.children] == [*experiments, "claims"] and result.attrs["notebook"] == name
    assert not [*departures(name, result)]
    # Tiny networks may have no boundary for migration, and no estimate that is trusted.
    table = result["claims"]
    none_trusted = table.reason.str.contains("no trusted estimate")
    assert (np.isfinite(table.effect) | (table.experiment == "migration") | none_trusted).all()

    monkeypatch.setattr(torch.nn.Module, "__init__", None)  # Nothing may be built from here on.
    drawings = dict(Saved(f"out/{name}.nc", None).drawings())
    assert all(drawings[experiment].figures for experiment in experiments)
    assert not {key: found for key, made in drawings.items() if (found := [*faults(made)])}
    shown = sum(len(made.figures) for made in drawings.values())

    fitted, fit = [], plotting.fit_width
    monkeypatch.setattr(
        plotting, "fit_width", lambda *given: fitted.append(given[0]) or fit(*given)
    )
    assert main(["export", f"out/{name}.nc", "--out", "paper"]) == 0
    assert not [fault for figure in fitted for fault in overprints(figure)]
    assert len([*Path("paper").glob("*.pdf")]) == len([*Path("paper").glob("*.svg")]) == shown
    assert all('width="234pt"' in file.read_text("utf-8") for file in Path("paper").glob("*.svg"))
    assert (
        pd.read_csv("paper/claims.csv").verdict.tolist() == result["claims"].verdict.values.tolist()
    )
    assert Path("paper/claims.tex").read_bytes().isascii()
    assert Path("paper/references.bib").read_text("utf-8").startswith("@")
    assert (
        json.loads(Path("paper/provenance.json").read_bytes())["data_hash"]
        == result.attrs["data_hash"]
    )


PLANTED = {
    "geometry_bias": ("memorisation", 'schedule="linear"', 'schedule="constant"'),
    "partition_density": ("phases", "sample(2000, 0)", "sample(20, 0)"),
    "guidance": ("controls", "guide_input=shown", "guide_input=x"),
    "feature_interaction": ("agreement", '"trapezoid"', '"linear"'),
    "gradient_directions": ("leak", "p.width // 2 if tower", "p.width if tower"),
    "compare_architectures": ("fit", '"trapezoid"', '"linear"'),
}


@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_a_small_change_of_protocol_departs_from_the_references(tmp_path, name):
    experiment, right, wrong = PLANTED[name]
    study = study_of(edited_copy(tmp_path, name, right, wrong), **smoke(name), output_dir=tmp_path)
    study.experiments[experiment].run()
    assert [*departures(name, study.result())]


def test_changing_the_radius_retrains_nothing(tmp_path, monkeypatch):
    given = smoke(name := "partition_density")
    study = study_of(name, **given | {"output_dir": tmp_path, "repeats": 1})
    first = {name: study.experiments[name].run() for name in ("phases", "width", "byol")}
    monkeypatch.setattr("analysis.training.train", None)
    for name, result in first.items():
        wider = study.experiments[name].run(radius=2)
        assert wider.local_complexity.sum() > result.local_complexity.sum()
    monkeypatch.setattr("analysis.partition.local_complexity", None)
    assert study.experiments["phases"].run().identical(first["phases"])


def test_on_large_inputs_the_default_g_has_more_networks_than_inputs(tmp_path, monkeypatch):
    def spy(factory, shape, n_models, **settings):
        raise InterruptedError(n_models, shape)

    images = np.random.default_rng(0).random((200, 1, 48, 48), "float32")
    np.savez(tmp_path / "large.npz", x=images, y=np.arange(200) % 2)
    monkeypatch.setattr("analysis.geometry.average_geometry", spy)
    study = study_of("geometry_bias", dataset=str(tmp_path / "large.npz"), output_dir=tmp_path)
    with pytest.raises(InterruptedError) as asked:
        study.experiments["spectrum"].run()
    assert asked.value.args == (4 * 48 * 48, (1, 48, 48))


def test_step_0_is_not_tested_against_step_0(tmp_path):
    given = smoke(name := "partition_density")
    study = study_of(name, **given | {"output_dir": tmp_path, "trough_at": 0.001, "repeats": 3})
    study.experiments["phases"].run()
    first_descent, ascent, *_ = study.result()["claims"].verdict.values
    assert first_descent == "not tested" != ascent


def test_diverged_ensembles_test_no_claim(tmp_path):
    given = smoke(name := "feature_interaction")
    study = study_of(name, **given | {"output_dir": tmp_path, "small_lr": 1e6, "repeats": 3})
    study.experiments["merging"].run()
    claims = study.result()["claims"]
    assert {*claims.verdict.values} == {"not tested"} and "small_lr" in claims.reason.values[0]


OWN_MODEL = """
from torch import nn

def make():
    first = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(4 * 5 * 7, 24), nn.ReLU(), nn.Linear(24, 5))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_every_notebook_takes_an_own_model_with_weights_on_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for i, pixels in enumerate(
        np.random.default_rng(0).integers(200, size=(150, 7, 9, 3), dtype=np.uint8)
    ):
        pixels[..., i % 3] += 50  # Something to learn, and so a boundary.
        folder = Path("pets", ["cat", "$dog", "<eel>$"][i % 3])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{i}.png")
    Path("mine.py").write_text(OWN_MODEL)
    torch.save(runpy.run_path("mine.py")["make"]().state_dict(), "mine.pt")
    own = {"dataset": "pets", "image_size": "auto", "model": "mine.py:make", "weights": "mine.pt"}
    result = run(name, preset="smoke", repeats=1, **own)
    assert {*assert_complete(result)} == {
        "geometry_bias": {"pooling"},
        "partition_density": {"depth", "width", "batch_norm", "gelu", "grokking", "forecast"},
        "feature_interaction": {"mixed"},
        "gradient_directions": {"remedies"},
    }.get(name, set())
    assert {"pets", "mine.py", "mine.pt"} <= json.loads(result.attrs["sources"]).keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("geometry_bias", {"experiments": "spectrum,donut,pooling,pruning,conjecture"}),
        ("partition_density", {"experiments": "phases,slice,depth,robustness,byol"}),
        ("guidance", {"experiments": "guides,noise,vit_guide", "guide_model": "lstm"}),
        ("feature_interaction", {"experiments": "interaction,shift,agreement"}),
        (
            "gradient_directions",
            {
                "experiments": "bias,all_pairs,variants",
                "architectures": "lstm",
                "shifted": "later.csv",
            },
        ),
        ("compare_architectures", {"rivals": "lstm,mlp", "shifted": "later.csv"}),
    ],
)
def test_every_notebook_takes_a_table_of_texts(tmp_path, monkeypatch, name, changes):
    monkeypatch.chdir(tmp_path)
    words = np.random.default_rng(0).choice(["so", "a", "very", "dress", "fit", "the"], (2, 160, 3))
    for file, part in zip(["reviews.csv", "later.csv"], words, strict=True):
        rows = (
            f"{' '.join(w[: 1 + i % 3])} {['bad', 'good'][i % 2]};{i % 2}"
            for i, w in enumerate(part)
        )
        Path(file).write_text("\n".join(["Text;Stars", *rows]))
    own = {"dataset": "reviews.csv", "labels": "stars", "model": "transformer"}
    result = run(name, preset="smoke", repeats=1, **own, **changes)
    assert_complete(result)
    assert len(result.children) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "skipped"),
    [
        ("compare_architectures", {"rivals": "mlp"}, ""),
        (
            "geometry_bias",
            {"survey": "mlp,cnn1d"},
            "tracking unseen_removal removal pruning accumulated_delta conditioning search",
        ),
        (
            "partition_density",
            {"radius": 0.1, "n_slices": 1},
            "robustness migration loss byol forecast",
        ),
        (
            "guidance",
            {
                "guide_model": "mlp",
                "experiments": "guides,auxiliary,rank,probes,overfitting,shift_invariance",
            },
            "shift_invariance",
        ),
        (
            "feature_interaction",
            {},
            "confidence examples agreement shared_errors mixed thresholds merging repartition "
            "rare_codes label_noise shift checkpoints estimation",
        ),
        ("gradient_directions", {"architectures": "mlp,cnn1d,lstm"}, "remedies"),
    ],
)
def test_every_notebook_takes_a_regression_on_series(tmp_path, monkeypatch, name, changes, skipped):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(300, 2, 12)).cumsum(2)
    np.savez("sensors.npz", x=x, y=1000 + 50 * x.mean(2))
    own = {"dataset": "sensors.npz", "series": True, "model": "cnn1d"}
    result = run(name, preset="smoke", repeats=1, **own, **changes)
    assert {*assert_complete(result)} == {*skipped.split()}
    on_the_data = {
        "compare_architectures": "fit",
        "guidance": "guides",
        "gradient_directions": "bias",
    }
    if group := (on_the_data | {"partition_density": "phases"}).get(name):
        names = " ".join(result[group].data_vars)
        assert "r2" in names and "accuracy" not in names


@pytest.mark.slow
def test_a_planted_failure_is_diagnosed(tmp_path, monkeypatch):
    """The labels lie along a checkerboard, which a network that pools first cannot see."""
    monkeypatch.chdir(tmp_path)
    source, y = np.random.default_rng(0), np.arange(2000) % 2
    board = (-1) ** np.add.outer(range(8), range(8))
    x = 128 + 20 * source.normal(size=(2000, 8, 8)) + 8 * (2 * y - 1)[:, None, None] * board
    np.savez("planted.npz", x=x.clip(0, 255).astype(np.uint8), y=y)
    Path("mine.py").write_text(
        "from torch.nn import *\n"
        "def pooled():\n"
        "    return Sequential(AvgPool2d(2), Flatten(), Linear(16, 16), ReLU(), Linear(16, 2))\n"
        "def thin():\n"
        "    return Sequential(Flatten(), Linear(64, 1), ReLU(), Linear(1, 2))"
    )
    sizes = {"repeats": 3, "steps": 60, "n_examples": 1600, "n_test": 400, "n_models": 200}
    asked = {"model": "mine.py:pooled", "rivals": "mlp,mine.py:thin"}
    asked |= {"experiments": "decision,geometry"}
    result = run("compare_architectures", preset="smoke", dataset="planted.npz", **asked, **sizes)
    assert result["decision"].cause.values.tolist() == ["blind", "tied", "chosen"]
    assert result["geometry"].response.sel(model="mine.py:pooled").max() < 0.25
    assert not result["claims"].claim.size
    table = dict(Saved(result, None).drawings())["decision"].opening[0]
    assert table.index[0] == "mine.py:thin" and "It is tied with mlp" in table.why.iloc[0]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """A little of MNIST, CIFAR-10 and SVHN, where torchvision keeps them and in their formats."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANALYSIS_DATA", str(tmp_path))
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(120, 3072), dtype=np.uint8),
        np.arange(120) % 10,
    )
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        for kind, array in [
            ("images-idx3", pixels[:, :784].reshape(-1, 28, 28)),
            ("labels-idx1", labels),
        ]:
            header = struct.pack(f">BBBB{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (raw / f"{split}-{kind}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
    (batches := tmp_path / "cifar-10-batches-py").mkdir()
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (batches / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}))
    (batches / "batches.meta").write_bytes(pickle.dumps({"label_names": [*"abcdefghij"]}))
    (svhn := tmp_path / "SVHN").mkdir()
    for split in ("train", "test"):
        arrays = {"X": pixels.T.reshape(32, 32, 3, -1), "y": labels[:, None] + 1}
        savemat(svhn / f"{split}_32x32.mat", arrays)
    # torchvision accepts only the checksums of the real files.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    monkeypatch.setattr("torchvision.datasets.svhn.check_integrity", lambda *_: True)
    monkeypatch.setattr("torchvision.datasets.svhn.download_url", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    sorted(catalogue.FOLDER.glob("presets/*/[pf]*.yaml")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_a_preset_passes_its_check_and_a_paper_preset_costs_its_real_models(
    downloads, wikitext, imagenet, tiny_imagenet, nico, amazon, preset
):
    imagenet.rename("imagenet")
    two_classes = {"top": 1} if preset.parent.name == "guidance" else {}
    (job,) = plan([preset.parent.name], Path("out"), preset.stem, two_classes)
    estimates = [
        note for note in job.notes if re.match(r"Estimate: [\d,]+ (hours|days|minutes)", note)
    ]
    assert len(estimates) == preset.stem.startswith("paper"), job.notes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "preset", "reduced"),
    [
        (
            "geometry_bias",
            "paper",
            "experiments=pruning n_models=4 image_steps=2 n_test=8 n_images=40",
        ),
        (
            "partition_density",
            "paper",
            "experiments=phases,robustness steps=3 n_points=4 attack_steps=1",
        ),
        (
            "partition_density",
            "paper_cifar10",
            "experiments=phases steps=2 n_points=2 n_examples=8",
        ),
        (
            "feature_interaction",
            "paper",
            "experiments=interaction members=2 steps=1 n_examples=4 n_test=8 k=2 "
            "corr_percentile=50",
        ),
        (
            "feature_interaction",
            "paper_svhn",
            "experiments=checkpoints checkpoint_epochs=1,2 members=2 steps=1 n_examples=4 "
            "n_test=8 k=2 corr_percentile=50",
        ),
        (
            "compare_architectures",
            "paper",
            "experiments=fit steps=1 n_examples=10 n_test=8 lr_factors=1",
        ),
    ],
)
def test_a_paper_preset_takes_a_few_steps_on_its_real_layout(downloads, name, preset, reduced):
    given = dict(word.split("=") for word in reduced.split()) | {"repeats": 1, "estimate": False}
    result = run(name, preset, **given)
    assert {*result.children} == {*given["experiments"].split(","), "claims"}


@pytest.mark.slow
def test_the_tiny_imagenet_preset_runs_at_a_reduced_size(tmp_path, monkeypatch, tiny_imagenet):
    monkeypatch.chdir(tmp_path)
    result = run(
        "geometry_bias", preset="paper_tiny_imagenet", repeats=1, n_models=4, steps=1, n_indices=2
    )
    assert result["real_index"].accuracy.notnull().all()


@pytest.mark.slow
def test_the_guidance_paper_preset_runs_at_a_reduced_size(
    tmp_path, monkeypatch, imagenet, wikitext
):
    monkeypatch.chdir(wikitext.parent)
    reduced = {"dataset": imagenet, "image_size": 16, "repeats": 1, "batch_size": 4, "top": 1}
    reduced |= {"experiments": "guides,error_consistency,probes,language", "vit_model": "small_vit"}
    reduced |= {"width": 8, "depth": 3, "steps": 2, "guide_steps": 1, "disconnect_step": 1}
    reduced |= {"language_width": 8, "language_guide_width": 32, "sequence_batch_size": 4}
    reduced |= {"language_steps": 1, "language_guide_steps": 1, "language_guide_context": 80}
    reduced |= {"lr_factors": "1,2", "baselines": "distillation"}
    result = run("guidance", preset="paper", estimate=False, **reduced)
    assert result["guides"].paired.sel(guide="trained").isel(step=0).sum() == 21
    assert result["guides"].learning_rate.sel(guide="trained").item() in (5e-5, 1e-4)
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
    result = run("gradient_directions", preset=preset, estimate=False, **reduced)
    assert (result["architectures"].gap > 0).all()


def test_all_guidance_experiments_on_a_table_leaves_out_those_for_images(tmp_path):
    np.savez(tmp_path / "table.npz", x=np.eye(20), y=np.arange(20) % 2)
    table = {"dataset": tmp_path / "table.npz", "guide_model": "mlp"}
    (job,) = plan(["guidance"], tmp_path, None, table | {"experiments": "all"})
    assert job.notes[0].startswith("Skipped deep_convnet")


@pytest.mark.slow
def test_plain_papermill_works_from_any_folder_and_stops_at_a_typo(tmp_path):
    name = "gradient_directions"
    preset = catalogue.FOLDER / "presets" / name / "smoke.yaml"
    command = ["-m", "papermill", catalogue.find(name), "out.ipynb", "-f", preset]
    done = python(*command, "-p", "batch_size", 7, "-p", "experiments", "growth", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    path = tmp_path / "results" / f"{name}.nc"
    earlier, result = path.read_bytes(), analysis.load(path)
    assert {*result.children} == {"growth", "claims"}
    assert json.loads(result.attrs["parameters"])["batch_size"] == 7

    mistyped = python(*command, "-p", "experiments", "bias,nothing_like_it", cwd=tmp_path)
    assert mistyped.returncode == 1 and "Unknown experiment" in mistyped.stderr
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    (failed,) = [cell for cell in cells if cell.metadata.get("papermill", {}).get("exception")]
    assert "check" in failed.metadata.tags and path.read_bytes() == earlier


@pytest.mark.slow
def test_the_wheel_carries_notebooks_presets_and_data(tmp_path):
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=PACKAGE.parent)
    assert built.returncode == 0, built.stderr
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    script = "import replications as r, analysis.catalogue as c\n"
    script += "print(c.FOLDER, c.REPLICATIONS, *r.__path__, sep='\\n')"
    notebooks, ours, imported = python("-c", script, cwd=tmp_path, env=environment).stdout.split()
    assert ours == imported and all(Path(f).is_relative_to(tmp_path) for f in (notebooks, ours))
    small = ["gradient_directions", "--preset", "smoke", "-p", "experiments", "convex"]
    result = "out/gradient_directions.nc"
    for command in (["copy", "mine"], ["run", *small, "--out", "out"], ["export", result]):
        done = python("-m", "analysis", *command, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
    mine, names = tmp_path / "mine", {*catalogue.EVERY_NOTEBOOK}
    assert {file.stem for file in mine.glob("*.ipynb")} == names
    for pattern in ("presets/*/smoke.yaml", "replications/*/base.py"):
        assert {file.parent.name for file in mine.glob(pattern)} == names
    assert "withdrawn" in (tmp_path / "out/gradient_directions_export/references.bib").read_text(
        "utf-8"
    )
