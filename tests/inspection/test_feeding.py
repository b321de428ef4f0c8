"""`inspect` gives the score of a plain loop, or refuses."""

import random
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

import analysis
from analysis import catalogue
from analysis.inspection import inspecting
from analysis.notebook import definitions
from tests.inspection import folders
from tests.inspection.folders import NAMINGS, NORMALISATIONS, patterns, save_splits, trained_on

PHOTOS = Path("photos")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr(inspecting, "READINGS", {"performance": inspecting.READINGS["performance"]})
    random.seed(0)


def scored(model, data=PHOTOS, **options):
    return analysis.inspect(model, data, n_points=8, **options)["performance"]


def by_the_notebook(**given):
    path = catalogue.find("inspect_model")
    study = definitions.load(path, catalogue.cells(path), given | {"n_points": 8})
    return study.experiments["performance"].run()


def photos(names="abcd", size=(12, 12), n=400):
    save_splits(PHOTOS, *patterns(n, len(names), size), names, 3 * n // 4)


@pytest.mark.parametrize("seed", range(12))
def test_a_model_trained_through_image_folder_gets_exactly_the_score_of_a_plain_loop(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    kind, size = random.choice(["mlp", "conv", "norm", "pooled"]), random.sample(range(8, 72), 2)
    names = NAMINGS[random.choice([*NAMINGS])](random.choice([2, 5, 12]))
    photos(names, size)
    steps = [transforms.Resize([random.randrange(8, 30)] * 2)] if kind == "mlp" else []
    order = None if names[0].isdecimal() else random.sample(range(len(names)), len(names))
    scale = random.choice([*NORMALISATIONS])
    model, right = trained_on(PHOTOS, kind, scale, steps, order)
    try:
        found = scored(model)
    except ValueError as error:  # A weak model fits several ways alike, and has to be told.
        assert right < 0.7 and "input_scale" in str(error)
        found = scored(model, input_scale=scale)
    assert found.test_accuracy == right


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([transforms.Resize(10), transforms.CenterCrop(10)], "image_size=10, layout=cropped"),
        ([transforms.Resize(16), transforms.CenterCrop(14)], "image_size=14, layout=zoomed"),
        ([transforms.Grayscale(), transforms.Resize((16, 16))], "grey images resized to 16 × 16"),
    ],
)
def test_crops_and_grey_are_found_and_said(steps, words):
    photos(size=(20, 40))
    model, right = trained_on(PHOTOS, "mlp", "half", steps)
    found = scored(model)
    assert found.test_accuracy == right and words in found.notes and "half" in found.notes


def test_fine_stripes_keep_their_size_and_the_notebook_agrees():
    y, stripes = torch.arange(80) % 2, (torch.arange(90) % 2).expand(90, 90)
    x = 0.2 + 0.5 * torch.stack([stripes, stripes.T])[y, None] + 0.2 * torch.rand(80, 1, 90, 90)
    save_splits(PHOTOS, x, y, ["upright", "lying"], 40)
    Path("mine.py").write_text(
        "from torch import nn\ndef make():\n    return nn.Sequential("
        "nn.Conv2d(1, 2, 2, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    )
    model, edge = runpy.run_path("mine.py")["make"](), torch.tensor([[1.0, -1], [1, -1]])
    model[0].weight.data = torch.stack([edge, edge.T])[:, None]
    torch.save(model.state_dict(), "mine.pt")
    found = by_the_notebook(model="mine.py:make", dataset="photos", weights="mine.pt")
    assert found.test_accuracy == 1 and "own size of 90 × 90" in found.notes
    assert "label_map 'lying=1, upright=0'" in found.notes and found.notes == scored(model).notes


def test_images_that_a_table_names_keep_their_size_too():
    photos(size=(70, 70), n=80)
    model, _ = trained_on(PHOTOS, "mlp", "imagenet", n_steps=100)
    files = sorted(PHOTOS.glob("train/*/*"))
    pd.DataFrame({"file": files, "label": [f.parent.name for f in files]}).to_csv(
        "t.csv", index=False
    )
    found = [scored(model, data, input_scale="imagenet") for data in ("t.csv", PHOTOS / "train")]
    assert found[0].confusion.equals(found[1].confusion) and "70 × 70" in found[0].notes


def test_an_unusual_normalisation_is_refused_until_it_is_given():
    photos()
    model, right = trained_on(PHOTOS, "norm", ((0.9, 0.1, 0.2), (0.05, 0.1, 0.1)))
    with pytest.raises(ValueError, match="input_scale"):
        scored(model)
    assert scored(model, input_scale=[0.9, 0.1, 0.2, 0.05, 0.1, 0.1]).test_accuracy == right


def test_ways_that_fit_the_training_examples_alike_and_score_differently_are_refused():
    """Nothing in training lies near the threshold, and all the test examples do."""
    levels = torch.tensor([0.0, 1.0] * 20 + [0.3, 0.7] * 20)
    x = levels[:, None, None, None].expand(-1, 1, 4, 4)
    np.savez("d.npz", x_train=x[:40], y_train=[0, 1] * 20, x_test=x[40:], y_test=[0, 1] * 20)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.Hardtanh(), nn.Linear(1, 1))
    model[1].weight.data.fill_(100 / 16), model[1].bias.data.fill_(-50)
    model[3].weight.data.fill_(3), model[3].bias.data.zero_()
    with pytest.raises(ValueError, match="do not tell how the model was fed"):
        scored(model, "d.npz")
    assert scored(model, "d.npz", input_scale="raw").test_accuracy == 1


def test_an_untrained_model_confirms_no_way():
    photos(size=(5, 5))
    model = nn.Sequential(nn.Flatten(), nn.Linear(75, 4))
    model[1].weight.data = 1e-6 * model[1].weight.data.sign()
    with pytest.raises(ValueError, match="no better than guessing"):
        scored(model)
    assert scored(model, input_scale="raw").test_accuracy == 0.25


@pytest.mark.parametrize("names", [[*"012345"], ["f", "e", "d", "c", "b", "a"]])
def test_with_some_of_the_classes_the_model_still_chooses_among_all(names):
    save_splits(PHOTOS, *patterns(1200, 6, (6, 6), 0.035), names, 900)
    model, _ = trained_on(PHOTOS, "mlp", "half")
    x, y = folders.read(PHOTOS / "test")
    for folder in PHOTOS.glob("*/[135bdf]"):
        shutil.rmtree(folder)
    logits, y = model(2 * x - 1)[y % 2 == 0], y[y % 2 == 0]
    found = scored(model, input_scale="half")
    assert found.test_accuracy == (logits.argmax(1) == y).double().mean().item()
    assert found.matched_accuracy == (2 * logits[:, ::2].argmax(1) == y).double().mean().item()
    assert found.test_accuracy < found.matched_accuracy


def test_numbers_that_the_model_contradicts_are_asked_about():
    photos("012")
    model, right = trained_on(PHOTOS, "mlp", "raw", order=[1, 2, 0])
    with pytest.raises(ValueError, match="label_map '0=1, 1=2, 2=0'"):
        scored(model)
    assert scored(model, label_map={"0": "1", "1": "2", "2": "0"}).test_accuracy == right


def test_a_class_that_the_model_never_names_keeps_its_output():
    photos()
    model, _ = trained_on(PHOTOS, "mlp", "raw")
    model[-1].bias.data[2] -= 100
    found = scored(model, input_scale="raw")
    assert found.class_accuracy[0, 2] == 0 and found.class_accuracy[0].sum() > 2.5


def test_a_folder_without_splits_is_scored_whole_with_the_exact_interval():
    photos()
    model, right = trained_on(PHOTOS, "mlp", "raw", n_steps=40)
    found, k = scored(model, PHOTOS / "test", input_scale="raw"), round(100 * right)
    assert found.n_examples == 100 and found.test_accuracy == right < 1
    assert found.low == pytest.approx(beta.ppf(0.025, k, 101 - k))
    assert found.high == pytest.approx(beta.ppf(0.975, k + 1, 100 - k))


def test_a_large_loader_is_scored_whole():
    x, model = torch.randn(12_000, 2), nn.Sequential(nn.Linear(2, 2))
    found = scored(model, DataLoader(TensorDataset(x, y := x.argmax(1)), 4000))
    assert found.test_accuracy == (model(x).argmax(1) == y).double().mean().item()


@pytest.mark.parametrize("scaling", ["standardised-numbers", "min-max"])
def test_a_table_as_pandas_encodes_it_and_a_shifted_one_in_another_form(scaling):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"town": draw.choice([*"abc"], 600), "age": draw.normal(40, 9, 600)})
    table["kind"] = np.where(table.age + 12 * (table.town == "b") > 44, "high", "low")
    table.to_csv("known.csv", index=False)
    age = analysis.data.load("known.csv", label="kind").train.x[:, -1].double()
    low, width = (
        (age.min(), np.ptp(age.numpy())) if scaling == "min-max" else (age.mean(), age.std())
    )
    x = torch.tensor(pd.get_dummies(table.drop(columns="kind")).to_numpy(float))
    x[:, 0], y = (x[:, 0] - low) / width, torch.tensor((table.kind == "low").values).long()
    model = folders.fitted(folders.network("mlp", (4,), 2), x.float(), y, 400)
    is_right, is_kept = (model(x.float()).argmax(1) == y).numpy(), (table.town != "a").values
    table.loc[is_kept, ["kind", "age", "town"]].to_csv("new.csv", index=False)
    found = analysis.inspect(model, "known.csv", label="kind", shifted="new.csv", n_points=16)
    assert found["performance"].test_accuracy == is_right.mean()
    assert found["shift"].shifted_accuracy == is_right[is_kept].mean()


def test_a_model_that_reads_its_padding_gets_all_of_it():
    x = torch.randint(1, 9, (200, 12)) * (torch.arange(12) < torch.randint(2, 7, (200, 1)))
    model = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Flatten(), nn.Linear(48, 2))
    assert scored(model, (x, model(x).argmax(1))).test_accuracy == 1


def test_a_wrong_scale_that_flatters_an_unfinished_model_is_not_taken(tmp_path):
    """Its threshold is at 0.2 where 0.3 is best, and standardising happens to move it there."""
    torch.manual_seed(0)
    y = torch.arange(800) % 2
    brightness = (0.2 + 0.2 * y + 0.1 * torch.randn(800)).clamp(0, 1)
    folders.save_splits(tmp_path, brightness.view(-1, 1, 1, 1).expand(-1, 3, 8, 8), y, "ab", 600)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].weight.data = torch.tensor([[0.0], [20 / 192]]).repeat(1, 192)
    model[1].bias.data = torch.tensor([0, -20 * 0.2])
    with pytest.raises(ValueError, match=r"do not tell how the model was fed.*input_scale=raw"):
        analysis.inspect(model, tmp_path)
