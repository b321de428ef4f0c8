from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import analysis
from analysis import models, training
from analysis.comparison.trials import Trials, divided


def dense(*widths, norm=nn.Identity, inputs=64, outputs=4):
    layers = [nn.Flatten()]
    for width in widths:
        layers += [nn.Linear(inputs, width), norm(width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def boards(n, signal=0.5):
    """Four classes that differ only within squares of 2 × 2 pixels."""
    y, rows = torch.arange(n) % 4, (-1.0) ** torch.arange(8)
    patterns = torch.stack([rows[:, None] * rows, rows.expand(8, 8)])
    return (torch.randn(n, 8, 8) + signal * torch.cat([patterns, -patterns])[y])[:, None], y


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


LOSERS = {
    "fading": (partial(dense, *[32] * 24), "too deep"),
    "scrambling": (partial(dense, *[32] * 24, norm=nn.BatchNorm1d), "too deep"),
    "pooled": (lambda: nn.Sequential(nn.AvgPool2d(2), dense(32, inputs=16)), "blind"),
    "thin": (partial(dense, 1), "too small"),
    "exploding": (lambda: nn.Sequential(dense(32), Scaled(torch.inf)), "wrong rate"),
}


def test_each_loser_gets_its_cause(tmp_path):
    factories = {name: make for name, (make, _) in LOSERS.items()}
    factories |= {"wide": partial(dense, 200), "sound": partial(dense, 32)}
    found = analysis.compare(factories, (boards(2000), boards(800)), steps=240)
    expected = {name: cause for name, (_, cause) in LOSERS.items()}
    assert found.cause.to_series().to_dict() == expected | {"wide": "tied", "sound": "chosen"}
    assert (found.choice, found.certainty) == ("sound", "tied")
    sound = found.sel(architecture="sound")
    assert 0.97 < sound.low < sound.score <= sound.high <= 1 and sound.steps == 240
    analysis.save(found, tmp_path / "found.nc")
    assert analysis.load(tmp_path / "found.nc").equals(found)


def test_a_model_that_wants_a_higher_rate_is_told_so():
    factories = {f"{width}": partial(dense, width) for width in range(30, 34)}
    factories["muffled"] = lambda: nn.Sequential(Scaled(0.003), dense(32))
    found = analysis.compare(factories, (boards(2000), boards(800)), steps=240)
    assert found.cause[-1] == "wrong rate" and "highest that was tried" in found.why[-1].item()


def test_a_model_that_memorises_loses_to_one_that_cannot():
    def shifted(n):
        x, y = torch.randn(n, 1, 8, 8), torch.arange(n) % 2
        return x + 0.18 * (2 * y - 1)[:, None, None, None], y

    factories = {
        "dense": partial(dense, 300, outputs=2),
        "mean": lambda: nn.Sequential(nn.AvgPool2d(8), dense(inputs=1, outputs=2), Scaled(10)),
    }
    found = analysis.compare(factories, (shifted(40), shifted(2000)), steps=150)
    assert found.choice == "mean" and found.cause.values.tolist() == ["memorising", "chosen"]


def test_random_labels_still_get_a_choice_that_is_said_to_mean_little():
    factories = {"a": partial(dense, 8), "b": partial(dense, 16)}
    found = analysis.compare(factories, (boards(200, 0), boards(400, 0)), steps=20)
    assert found.choice in factories and found.certainty == "none" and "guessing" in found.reason


def test_a_seed_repeats_it_and_the_data_may_come_in_loaders():
    factories, parts = {"a": partial(dense, 4), "b": dense}, (boards(200, 0.1), boards(100, 0.1))
    state, compare = torch.get_rng_state(), partial(analysis.compare, factories, steps=20)
    first = compare(parts)
    assert torch.equal(state, torch.get_rng_state())
    assert compare(parts).identical(first)
    loaded = compare([DataLoader(TensorDataset(*part), 7) for part in parts])
    assert loaded.n_test == 100 and abs(loaded.score - first.score).max() < 0.2
    assert not compare(parts, seed=1).score.equals(first.score)


@pytest.mark.parametrize("metric", ["accuracy", "r2"])
def test_the_parts_give_the_score_and_its_standard_error(metric):
    x = torch.randn(4000, 3)
    y = x[:, :1] + torch.randn(4000, 1) if metric == "r2" else (x[:, 0] + x[:, 1] > 0).long()
    model = nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 0, 0]])
    examples = divided(((x[:20], y[:20]), (x, y)), model, 1, 0)
    trials = Trials({}, *examples, {"batch_size": 8, "task": None}, 0, torch.device("cpu"))
    parts = trials._run("", model, 0.1).test
    assert parts.mean() == pytest.approx(training.evaluate(model, (x, y))[metric])
    error = np.sqrt({"accuracy": 0.75 * 0.25, "r2": 4 * 0.5 * 0.5**2}[metric] / 4000)
    assert parts.std(ddof=1) / np.sqrt(40) == pytest.approx(error, rel=0.3)


def test_texts_and_a_regression_are_compared_too():
    tokens = torch.randint(1, 9, (600, 5))
    y = (tokens == 3).sum(1).float()
    make = partial(models.build, input_shape=(5,), outputs=1, vocabulary=9, device="cpu")
    factories = {"mlp": partial(make, "mlp"), "thin": partial(make, "lstm", width=1)}
    found = analysis.compare(factories, ((tokens, y), (tokens[:200], y[:200])), steps=60)
    assert (found.choice, found.metric) == ("mlp", "r2") and "R² is 0.9" in found.reason


DATA, ONE = (boards(40), boards(20)), dense(4)


@pytest.mark.parametrize(
    ("factories", "data", "message"),
    [
        ([dense], DATA, "by name"),
        ({"a": ONE}, DATA, "'a' is a Sequential"),
        ({"a": dense, "b": lambda: ONE}, DATA, "'b' gives the same weights"),
        ({"a": dense, "b": partial(dense, inputs=3)}, DATA, "architecture 'b'"),
        ({"a": dense}, DATA[0], r"or \(train, test\)"),
        ({"a": dense}, (DATA[0], DATA[0]), "Set some aside"),
        ({"a": dense}, (boards(5), boards(20)), "5 training and 20 test"),
    ],
)
def test_a_wrong_request_is_refused_before_any_training(monkeypatch, factories, data, message):
    monkeypatch.setattr("analysis.training.train", None)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        analysis.compare(factories, data, steps=5)
