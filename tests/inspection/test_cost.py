"""How many examples go through the model, with as many behind a reading as ResNet-18 gets."""

from collections import Counter
from functools import cache

import pytest
import torch
from torch import nn

import analysis
from analysis import inspection, progress
from analysis.data import Data
from analysis.inspection import inspecting, labels, readings
from analysis.notebook import turns
from analysis.runtime import seeded
from tests.benchmarks import planted
from tests.studies import study_of

N, POINTS = 500, 55


@cache
def case(defect):
    clothes = analysis.data.load("fashion-mnist-14")
    train, test = clothes.train.sample(N, 0), clothes.test.sample(N, 0)
    if defect == "on all":
        train.x[..., :2, :3] = 3 * torch.eye(10)[train.y, None, :6].reshape(N, 1, 2, 3)
    elif defect == "on one":
        train.x[train.y == 6, :, 5:8, -2:] = 3
    with seeded(0):
        model = planted.fitted(Data("clothes", clothes.classes, train, test), "convolutional", 20)
    return model, train, test


@pytest.fixture
def work(monkeypatch):
    """Of the model, its copies and its controls, by whether a backward pass follows."""
    counts = Counter()

    def count(layer, args):
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 1:
            counts["with gradients" if torch.is_grad_enabled() else "plain"] += len(args[0])

    case("none"), case("on all"), case("on one")
    monkeypatch.setattr(readings, "FOR_A_READING", 0)  # The slice is then as coarse as a ResNet's.
    with nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


@pytest.mark.parametrize("defect", ["none", "on all", "on one"])
def test_all_readings_take_under_eight_passes_of_the_test_set(work, defect):
    model, train, test = case(defect)
    found = analysis.inspect(model, test, train=train, n_points=POINTS)
    assert {*found.children} == {"findings", *inspection.READINGS}
    assert ("shortcut" in found["findings"].defect) == (defect != "none")
    assert 2 * N < work.total() < 8 * N and 0 < work["with gradients"] < N


def test_without_training_examples_the_neighbours_vote_once(work, monkeypatch):
    model, _, test = case("none")
    votes, left_out = [], labels.left_out
    monkeypatch.setattr(labels, "left_out", lambda *given: votes.append(1) or left_out(*given))
    analysis.inspect(model, test, n_points=POINTS)
    assert len(votes) == 4 and work.total() < 7 * N  # Among the inputs, and in three layers.


def test_the_score_is_printed_after_one_pass(work, monkeypatch, capsys):
    def shortcuts(subject):
        raise KeyboardInterrupt

    monkeypatch.setenv("ANALYSIS_PROGRESS", "1")
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(inspecting, "READINGS", inspection.READINGS | {"shortcuts": shortcuts})
    model, train, test = case("none")
    with pytest.raises(KeyboardInterrupt):
        analysis.inspect(model, test, train=train, n_points=POINTS)
    assert "Its accuracy on 500 test examples is" in capsys.readouterr().err
    assert N < work.total() < 1.3 * N


@pytest.mark.parametrize("in_batch", [False, True])
def test_the_notebook_and_the_terminal_get_the_score_before_any_check(
    in_batch, monkeypatch, tmp_path
):
    def shortcuts(subject):
        raise RuntimeError("The first check begins.")

    shown, events = [], tmp_path / "events"
    monkeypatch.setenv("ANALYSIS_EVENTS", str(events))
    monkeypatch.setenv("ANALYSIS_BATCH", "1" * in_batch)
    monkeypatch.setattr(turns, "get_ipython", lambda: True)
    monkeypatch.setattr(turns, "display", lambda html, **_: shown.append(html.data) or Handle())
    monkeypatch.setitem(inspection.READINGS, "shortcuts", shortcuts)
    study = study_of("inspect_model", output_dir=tmp_path, n_test=40, n_train=40, n_points=8)
    with pytest.raises(RuntimeError, match="first check"):
        study.experiments["findings"].run()
    assert "Its accuracy on 40 of" in (events.read_text() if in_batch else shown[0])


class Handle:
    def update(self, *given, **options):
        pass


class Viewing(nn.Module):
    """Its `view` fails if the channels come last."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 36, 2)

    def forward(self, x):
        return self.head(self.convolution(x).relu().view(len(x), -1))


@pytest.mark.parametrize("allows_it", [False, True])
def test_channels_come_last_only_where_the_model_allows_it(allows_it):
    model, layouts = Viewing(), []
    if allows_it:
        model = nn.Sequential(model.convolution, nn.ReLU(), nn.Flatten(), model.head)
    next(model.children()).register_forward_hook(lambda *call: layouts.append(call[2].stride(1)))
    x, y = torch.randn(100, 3, 8, 8), torch.arange(100) % 2
    found = analysis.inspect(model, (x, y), shifted=(x + 1, y), n_points=32)
    assert (layouts[-1] == 1) == allows_it and "shift" in found
    assert found["performance"].test_accuracy == (model(x).argmax(1) == y).double().mean().item()
