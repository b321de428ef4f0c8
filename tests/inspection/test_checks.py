"""Each check names its defect and the right examples, and leaves a healthy twin alone."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import analysis
from analysis import inspection, neighbours
from analysis.data import Data, Split
from analysis.inspection import inspecting
from analysis.notebook import tables
from analysis.report.saved import Saved
from tests.benchmarks import planted
from tests.figures import faults
from tests.inspection import folders


@pytest.fixture(autouse=True)
def only_the_checks(monkeypatch):
    names = ["performance", *inspection.CHECKS]
    monkeypatch.setattr(inspecting, "READINGS", {k: inspection.READINGS[k] for k in names})
    random.seed(0)
    torch.manual_seed(0)


@cache
def source(name):
    generator = torch.Generator().manual_seed(0)
    if name == "images":
        return analysis.data.load("fashion-mnist-14")
    if name == "series":
        return planted.series()
    if name == "table":
        x = torch.randn(3000, 10, generator=generator)
        whole, words = Split(x, (x[:, 1:7].sum(1) > 0).long()), None
    else:
        x = torch.randint(2, 200, (3000, 20), generator=generator)
        x[::2, 15:] = 0
        y = ((x > 100).sum(1) > (x > 0).sum(1) / 2).long()
        whole, words = Split(x, y), [f"w{i}" for i in range(planted.MARKERS + 10)]
    return Data(name, ["no", "yes"], whole[:2000], whole[2000:], words)


def fresh(name):
    whole = source(name)
    return replace(whole, train=whole.train.sample(2000, 0), test=whole.test.sample(600, 0))


def inspected(data, kind="dense", epochs=10, **options):
    return analysis.inspect(planted.fitted(data, kind, epochs), data, n_points=256, **options)


def defects(found):
    return [defect for defect in found["findings"].defect.values if defect]


def test_the_left_out_predictions_are_those_of_fits_without_each_row():
    design, targets = torch.randn(30, 5).double(), torch.randn(30, 2).double()
    found, _ = neighbours.left_out(design, targets, 0.1)
    for row in range(30):
        x, y = (np.delete(own.numpy(), row, 0) for own in (design, targets))
        weights = np.linalg.solve(x.T @ x + 0.1 * 30 * np.eye(5), x.T @ y)
        assert_allclose(found[row], design[row].numpy() @ weights)


def test_the_nearest_rows_are_exact_far_from_the_origin():
    known = 1000 + torch.randn(200, 7)
    queries = torch.cat([known[:5], 1000 + torch.randn(70, 7)])
    distances, places = neighbours.nearest(queries, known, 3)
    expected = (queries[:, None].double() - known.double()).norm(dim=2).topk(3, largest=False)
    assert_array_equal(places, expected.indices)
    assert_allclose(distances, expected.values, atol=1e-4)
    assert not distances[:5, 0].any()


@pytest.mark.parametrize("name", ["images", "table", "series", "texts"])
def test_a_healthy_model_has_no_defect_and_every_reading_is_drawn(name, tmp_path):
    analysis.save(found := inspected(fresh(name), "convolutional"), tmp_path / "found.nc")
    assert not defects(found)
    assert {*found["findings"].status.values} == {"score", "healthy", "not checked"}
    drawings = dict(Saved(tmp_path / "found.nc", None).drawings())
    assert not [fault for made in drawings.values() for fault in faults(made)]
    (explorer,) = drawings["examples"].explorers
    for control in explorer.controls.values():
        control.index = len(control.options) - 1
        assert not explorer.message.value and explorer.image.value != explorer.first_picture


@pytest.mark.parametrize(
    ("name", "mark", "kind", "words"),
    [
        ("images", planted.centre_watermark, "place", "in the centre"),
        ("images", planted.dot_along_an_edge, "region", "at the bottom"),
        ("images", planted.colour_cast, "level", "mean brightness"),
        ("table", planted.leaked_number, "column", "column 0"),
        ("series", planted.spike, "place", "in channel 0"),
        ("series", planted.hum, "channel", "channel 1"),
        ("texts", planted.marker_word, "words", "'w2000', 'w2001'"),
    ],
)
def test_a_shortcut_is_named_with_its_part(name, mark, kind, words):
    mark((data := fresh(name)).train.x, data.train.y)
    found = inspected(data, "convolutional")
    assert defects(found)[0] == "shortcut" and found["shortcuts"].kind[0] == kind
    assert words in found["findings"].text.values[0] and found["findings"].advice.values[0]
    card = dict(Saved(found, None).drawings(["findings"]))["findings"].findings[1]
    assert card.title == "Defect: shortcut" and ("<img" in card.html() or "<table" in card.html())


@pytest.mark.parametrize("shape", [(196,), (14, 14), (1, 2, 7, 14)])
def test_images_of_another_shape_are_checked_and_drawn(shape):
    data = fresh("images")
    data.train.x[..., :2, :3] = 3 * planted.patterns(data.train.y, 1, 2, 3)
    found = inspected(data.transformed(lambda x: x.reshape(-1, *shape)))
    assert "shortcut" in defects(found) and found["shortcuts"].mask.shape == shape
    assert dict(Saved(found, None).drawings(["shortcuts"]))["shortcuts"].pictures()


def test_a_mark_on_one_class_of_ten_is_named_with_that_class():
    data = fresh("images")
    data.train.x[data.train.y == 6, :, 5:8, -2:] = torch.tensor([1.0, 0.5])
    first = inspected(data, epochs=20)["shortcuts"].to_dataset().isel(part=0)
    assert first.is_shortcut and first.donor_class == "Shirt" and first.mask[0, 5:8, -2].all()


@pytest.mark.parametrize("is_regression", [False, True])
def test_the_score_without_a_column_is_that_with_the_column_at_its_mean(is_regression):
    x = torch.randn(800, 5)
    x[:, 2] = torch.arange(800) % 2 * 2.0 - 1
    model = nn.Sequential(nn.Linear(5, 1 if is_regression else 2, bias=False))
    model[0].weight.data[:] = 0
    model[0].weight.data[-1] = torch.tensor([0.1, 0, 5, 0, 0])
    y = model(x).detach()[:, 0] if is_regression else (x[:, 2] > 0).long()
    found = analysis.inspect(model, (x[400:], y[400:]), train=(x[:400], y[:400]))["shortcuts"]
    assert_array_equal(found.mask, [0, 0, 1, 0, 0])
    assert found.score == pytest.approx(1) and found.is_shortcut[0]
    assert found.score_without == pytest.approx(0 if is_regression else 0.5, abs=0.08)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("images", lambda x: x),
        ("images", lambda x: 0.8 * x.roll(1, -1).flip(-1)),
        ("table", lambda x: x + 0.01 * torch.randn_like(x)),
        ("series", lambda x: x + 0.03 * torch.randn_like(x)),
        ("texts", lambda x: x.flip(1)),
    ],
)
def test_copies_are_paired_by_their_rows_in_loaders_that_shuffle(name, change):
    data = fresh(name)
    data.test.x[100:160] = change(data.train.x[700:760])
    model = planted.fitted(data, "dense", 2)
    test, train = (DataLoader(TensorDataset(s.x, s.y), 50, True) for s in (data.test, data.train))
    whole = analysis.inspect(model, test, train=train, n_points=32)
    found = whole["duplicates"]
    assert "duplicates" in defects(whole) and found.is_copy[100:160].all()
    assert found.is_copy.sum() <= 63
    assert_array_equal(found.twin[100:160], range(700, 760))
    is_right = (model(data.test.x).argmax(1) == data.test.y).numpy()
    assert found.score_without == pytest.approx(is_right[~found.is_copy.values].mean())


@pytest.mark.parametrize("x", [torch.randint(3, (3000, 6)).float(), torch.randn(3000, 2)])
def test_rows_that_meet_by_chance_are_no_duplicates(x):
    whole = Split(x, (x.sum(1) > x.sum(1).median()).long())
    assert "duplicates" not in defects(inspected(Data("few", [*"ab"], whole[:2000], whole[2000:])))


def test_without_training_examples_it_says_what_was_not_checked():
    data = fresh("table")
    found = analysis.inspect(planted.fitted(data, "dense"), data.test, n_points=32)
    left_out = found["findings"].text.values[found["findings"].status == "not checked"]
    assert "duplicates" not in found and "Give `train`" in left_out[0]
    assert found["labels"].split == "test" and found["labels"].example.size == 600


def test_wrong_labels_are_ranked_first_by_a_model_that_has_memorised_them():
    data = fresh("table")
    is_wrong = torch.arange(2000) % 20 == 0
    data.train.y[is_wrong] = 1 - data.train.y[is_wrong]
    model = planted.fitted(data, "dense", 80)
    assert (model(data.train.x).argmax(1) == data.train.y)[is_wrong].float().mean() > 0.9
    found = analysis.inspect(model, data, n_points=32)
    assert defects(found) == ["label errors"]
    assert is_wrong[found["labels"].suspicion.values.argsort()[-50:]].float().mean() > 0.8


def test_a_weak_group_is_scored_on_examples_that_did_not_find_it():
    data = fresh("images")
    data.test.x[:90] = 1 - data.test.x[:90]
    model = planted.fitted(data, "dense")
    whole = analysis.inspect(model, data, n_points=32)
    found, member = whole["groups"], whole["groups"].member.values[0]
    assert "weak group" in defects(whole) and member[:90].mean() > 0.8 > 20 * member[90:].mean()

    rows = Split(torch.arange(600), data.test.y).sample(600, 0).x[1::2]  # The scored half.
    answers = model(data.test.x[rows]).argmax(1)
    is_right = (answers == data.test.y[rows]).numpy()
    assert found.accuracy[0] == pytest.approx(is_right[member[rows]].mean())
    # If the scored half has no mistakes among these, the other half's failures name no group.
    data.test.y[rows] = answers.where(rows < 90, data.test.y[rows])
    assert "weak group" not in defects(analysis.inspect(model, data, n_points=32))


def test_a_numbered_layer_is_named_so_that_it_can_be_found():
    data = fresh("table")
    model = planted.fitted(data, "dense", 1)
    model[3].bias.data -= 1000
    found = analysis.inspect(model, data, n_points=32)["findings"]
    assert found.text.values[0].startswith("Layer model[4] (ReLU) is dead")
    assert {*found.reading.values[found.status == "not checked"]} >= {"shortcuts", "groups"}


def test_suspects_have_their_lines_in_the_file_and_text_stays_text(tmp_path):
    data = source("table")
    table = pd.DataFrame(torch.cat([data.train.x, data.test.x]).numpy()).add_prefix("<b>")
    table["label"] = np.array(["=no", "yes"])[torch.cat([data.train.y, data.test.y])]
    row = table.iloc[:, 1:7].sum(axis=1).idxmax()
    table.loc[row, "label"] = "=no"
    table.to_csv(tmp_path / "mine.csv", index=False)
    found = analysis.inspect(planted.fitted(data, "dense"), tmp_path / "mine.csv", n_points=32)
    first = pd.read_csv(inspection.write_suspects(found, tmp_path / "suspects.csv")).iloc[0]
    assert (first.example, first.source) == (row, f"row {row + 2}")
    assert (first.label, first.likely) == ("'=no", "yes")
    assert all("<b>" not in made.html() for _, made in Saved(found, None).drawings())
    assert "<b>" not in tables.Card("<b>", ["<b>"], exhibit=table[:1]).html()


def test_suspects_have_their_file_names_when_a_class_is_left_out(tmp_path):
    x, y = folders.patterns(300, 3, (8, 8), contrast=0.2)
    model = planted.fitted(Data("all", [*"abc"], *[Split(x[:210], y[:210])] * 2), "dense")
    x[212], y[7] = x[5], 2  # A copy, and a wrong label.
    folders.save_splits(tmp_path, x, y, ["ant", "bee", "cow"], 210)
    options = {"label_map": {"ant": "", "bee": "1", "cow": "2"}, "input_scale": "raw"}
    found = analysis.inspect(model, tmp_path, n_points=32, **options)
    first = inspection.suspects(found).groupby("reason").first()
    assert first.source["suspect label"] == str(tmp_path / "train/cow/7.png")
    assert first.source["duplicate"] == str(tmp_path / "test/cow/2.png")
    assert first.twin_source["duplicate"] == str(tmp_path / "train/cow/5.png")
    assert found["labels"].example.min() == 70  # The ants come first in the folder.
