import copy
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import analysis
from analysis import models, plotting, training
from analysis.data import Data, Split
from analysis.report.saved import Saved
from analysis.runtime import seeded
from tests.figures import faults

pytestmark = pytest.mark.filterwarnings("ignore:There is no reading")


@cache
def images(patched=False):
    whole = analysis.data.load("fashion-mnist-14")
    train = whole.train.sample(2000, 0)
    if patched:  # Four pixels spell the class, in the training images alone.
        bits = (train.y[:, None] >> torch.arange(4)) & 1
        train.x[:, 0, -2:, -2:] = bits.reshape(-1, 2, 2).float()
    return Data("images", whole.classes, train, whole.test[:500])


@cache
def trained(patched=False):
    with seeded(0):
        model = models.build("mlp", (1, 14, 14), 10, device="cpu")
    training.train(model, images(patched).train, steps=400, lr=3e-3)
    return model


def inspected(model, data, **options):
    return analysis.inspect(model, data, n_points=128, **options)


def defects(result):
    found = result["findings"]
    return {k: v for k, v in zip(found.defect.values, found.text.values, strict=True) if k}


def test_a_healthy_model_has_its_own_score_and_no_defect_and_is_left_alone():
    model, data = trained().train(), images()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = inspected(model, data)
    right = model(data.test.x).argmax(1) == data.test.y
    assert result["performance"].test_accuracy == pytest.approx(right.float().mean().item())
    by_class = [right[data.test.y == label].float().mean() for label in range(10)]
    assert_allclose(result["performance"].class_accuracy[0], by_class, rtol=1e-6)
    assert result["performance"].control_accuracy < 0.3
    assert not defects(result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model._forward_hooks and torch.equal(state, torch.get_rng_state())


def test_a_dead_layer_is_named():
    model = copy.deepcopy(trained())
    model.dense2.bias.data -= 1000
    found = defects(inspected(model, images()))
    assert [*found] == ["dead layer"] and found["dead layer"].startswith("Layer relu2 is dead")


def test_a_shortcut_is_found_in_its_corner_and_only_in_the_model_that_took_it():
    found = defects(inspected(trained(patched=True), images(patched=True)))
    assert "bottom right" in found["shortcut"]
    assert not defects(inspected(trained(), images(patched=True)))


@pytest.mark.parametrize(("factor", "fed", "cure"), [(255, 1, "times 255"), (1, 255, "over 255")])
def test_inputs_on_the_wrong_scale_are_named_with_a_better_one(factor, fed, cure):
    model = copy.deepcopy(trained())
    model.dense1.weight.data /= factor
    result = inspected(model, images().transformed(lambda x: fed * x))
    assert "wrong scale" in defects(result)["input scale"]
    assert_allclose(
        result["health"].train_accuracy.sel(scale=cure),
        result["health"].train_accuracy.max(),
        atol=0.03,
    )
    assert not defects(inspected(model, images().transformed(lambda x: factor * x)))


def test_an_identity_repeats_its_input():
    model = copy.deepcopy(trained())
    model.dense1 = nn.Sequential(model.dense1, nn.Linear(100, 100, bias=False))
    nn.init.orthogonal_(model.dense1[1].weight)
    model.dense1.append(nn.Linear(100, 100, bias=False))
    model.dense1[2].weight.data = model.dense1[1].weight.data.T
    found = inspected(model, images())["layers"]
    assert found.similarity[0].sel(layer_a="dense1.0", layer_b="dense1.2") > 0.999
    assert found.layer_a_name[0] == "dense1.0 (Linear)"


def test_a_linear_regression_responds_to_its_weights_and_its_feature_is_its_target():
    x, weights = torch.randn(400, 8), torch.tensor([3.0, 0, 0, 0, -4, 0, 0, 0])
    model = nn.Sequential(nn.Linear(8, 1), nn.ReLU(), nn.Linear(1, 1))
    model[0].weight.data, model[0].bias.data = weights[None], torch.tensor([50.0])
    model[2].weight.data, model[2].bias.data = torch.ones(1, 1), torch.tensor([-50.0])
    result = analysis.inspect(model, DataLoader(TensorDataset(x, x @ weights), 64))
    assert result["performance"].test_r2 == pytest.approx(1)
    assert_allclose(abs(result["directions"].weight[0, 0]), weights.abs() / 5, atol=1e-5)
    assert result["directions"].class_share[0] > 0.9
    assert result["features"].explained[0, 0] == pytest.approx(1)


def test_a_model_of_one_input_has_its_nonlinearity_read_and_drawn_without_a_slice():
    x, model = torch.randn(100, 1), models.build("mlp", (1,), 2, device="cpu")
    result = analysis.inspect(model, (x, (x[:, 0] > 0).long()))
    assert result["nonlinearity"].share_switching.max() > 0 and "cuts" not in result["nonlinearity"]
    assert dict(Saved(result, None).drawings())["nonlinearity"].figures


def test_checkpoints_tell_a_frozen_layer_from_one_that_was_trained_briefly(tmp_path):
    model, data = models.build("mlp", (1, 14, 14), 10, device="cpu"), images()
    model.dense2.requires_grad_(False)
    first = copy.deepcopy(model)
    for step in range(8, 15):  # More than the estimate reads, and not in the order of their names.
        torch.save(model.state_dict(), tmp_path / f"step_{step}.pt")
        training.train(model, data.train, steps=1, lr=1e-4, seed=step)
    result = inspected(model, data, checkpoints=tmp_path)
    now, then = (m.dense1.weight.detach().double().numpy() for m in (model, first))
    expected = np.linalg.norm(now - then) / max(np.linalg.norm(now), np.linalg.norm(then))
    assert result["layers"].moved.sel(weights="dense1") == pytest.approx(expected)
    words = str(result["findings"].text.values)
    assert "first checkpoint: layer dense2. Unless" in words

    words = str(inspected(first, data, checkpoints=[first, model])["findings"].text.values)
    assert "first checkpoint" not in words


def test_every_model_of_a_list_counts_in_the_estimate():
    model = copy.deepcopy(trained())
    saved = [copy.deepcopy(model) for _ in range(7)]
    for twin in saved:
        twin.dense1.weight.data += 0.02 * torch.randn_like(twin.dense1.weight)
    assert inspected(model, images(), checkpoints=saved)["estimate"].n_models == 7


def test_one_model_gets_an_estimate_for_a_shifted_set_without_labels():
    model, data = trained(), images()
    moved = Split(data.test.x.roll(2, -1), data.test.y)
    result, truth = inspected(model, data, shifted=moved.x), training.evaluate(model, moved)
    found = result["estimate"]
    assert found.low < truth["accuracy"] < found.high < found.labelled_accuracy + 0.1
    assert (
        abs(found.accuracy - truth["accuracy"]) < (found.labelled_accuracy - truth["accuracy"]) / 2
    )
    assert "Without labels, its accuracy" in str(result["findings"].text.values)


def test_weights_that_were_nan_do_not_count_as_unchanged_and_zeros_do():
    model = copy.deepcopy(trained())
    model.dense2.weight.data.zero_()
    first = copy.deepcopy(model)
    first.dense1.weight.data[0, 0] = torch.nan
    subject, _ = analysis.inspection.prepared(model, images(), n_points=32)
    moved = analysis.inspection.layers(subject, first).moved
    assert moved.sel(weights="dense1").isnull() and moved.sel(weights="dense2") == 0


def test_a_shifted_set_and_checkpoints_add_their_readings_and_all_are_drawn(tmp_path):
    model, data = copy.deepcopy(trained()), images()
    for step in range(3):
        training.train(model, data.train, steps=30, lr=3e-3, seed=step)
        torch.save(model.state_dict(), tmp_path / f"step_{step}.pt")
    moved = Split(data.test.x.roll(2, -1), data.test.y)
    result = inspected(model, data, shifted=moved, checkpoints=tmp_path)
    assert result["shift"].gap[0] > result["shift"].floor[0]
    truth = training.evaluate(model, moved)["accuracy"]
    assert result["shift"].shifted_accuracy == pytest.approx(truth)
    assert result["estimate"].low < truth < result["estimate"].labelled_accuracy - 0.2
    assert result["layers"].moved.min() > 0
    bare = inspected(model, data, shifted=moved.x, checkpoints=tmp_path)
    assert "shift" not in bare.children and bare["estimate"].accuracy == result["estimate"].accuracy

    analysis.save(result, tmp_path / "mine.nc")
    drawings = dict(Saved(tmp_path / "mine.nc", None).drawings())
    assert [name for name, made in drawings.items() if not made.figures] == ["findings", "examples"]
    assert not [fault for made in drawings.values() for fault in faults(made)]


@pytest.mark.parametrize("name", ["transformer", "lstm", "mlp"])
def test_a_reader_of_tokens_is_inspected_at_its_embedding(name):
    x = torch.randint(1, 9, (80, 6))
    x[::2, 4:] = 0
    model = models.build(name, (6,), 2, vocabulary=9, width=16, device="cpu").eval()
    result = analysis.inspect(model, (x, y := x[:, 0] % 2), n_points=16)
    assert result["performance"].test_accuracy == (model(x).argmax(1) == y).double().mean().item()
    assert {"directions", "layers", "features", "health"} <= {*result.children}
    with plotting.collected():
        assert all(
            made.figures or made.findings for _, made in Saved(result, None).drawings(result)
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.rand(9, 1, 14, 14), "has no labels"),
        (
            Data("wide", ["a", "b"], *[Split(torch.rand(9, 7), torch.arange(9) % 2)] * 2),
            "fails on the examples of wide",
        ),
        (
            Data("few", ["a", "b"], *[Split(torch.rand(9, 196), torch.arange(9) % 2)] * 2),
            "label_map '.=0'",
        ),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        analysis.inspect(trained(), data)


def test_a_diverged_model_is_refused():
    model = copy.deepcopy(trained())
    model.head.bias.data[0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        inspected(model, images())
