"""A training run that is cut off goes on bit for bit, and is never mistaken for another."""

import random

import pytest
import torch
import xarray as xr
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from analysis import data, guidance, training
from analysis.cache.steps import Reader, Shared
from analysis.cache.store import Store

X = torch.randn(30, 3, 4, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(30) % 2
STORE = Store()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("ANALYSIS_CHECKPOINT_SECONDS", "0")
    STORE.folder = tmp_path / "store"
    return STORE


def network(seed):
    torch.manual_seed(seed)
    hidden = nn.Linear(48, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 2))


def run(examples, cut_at=None, guide=None, **options):
    model, calls, seen = network(0), [], []
    guided = guide and guidance.Guidance(model, network(guide), **options)

    def loss(output, y):
        calls.append(1)
        if len(calls) == cut_at:
            raise KeyboardInterrupt
        return cross_entropy(output * (1 + random.random()), y)

    def measure(model):
        seen.append(model[1].weight.sum().item())
        return {"drawn": torch.rand(()).item()}

    budget = {"steps": 12, "batch_size": 4, "at": [0, 1, 3, 9, 12], "schedule": "linear"}
    budget["checkpoints"] = Reader({}, STORE).anew("some work")
    history = training.train(model, examples(), loss=loss, guided=guided, measure=measure, **budget)
    history["seen"] = "step", seen
    if guided:
        history["similarity"] = guided.history().similarity.rename(step="update")
    return history, model.state_dict(), len(calls)


def assert_same(found, expected):
    xr.testing.assert_identical(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=0)


@pytest.mark.parametrize("guide", [None, 1])
@pytest.mark.parametrize("form", ["tensors", "generator", "stream", "shuffling loader"])
def test_a_run_goes_on_where_it_was_cut_off(store, imagenet, form, guide):
    examples = {
        "tensors": lambda: (X, Y),
        "generator": lambda: ((X[i : i + 4], Y[i : i + 4]) for i in range(20)),
        "stream": lambda: data.load(imagenet, image_size=4).train,
        "shuffling loader": lambda: DataLoader(TensorDataset(X[:28], Y[:28]), 4, shuffle=True),
    }[form]
    with pytest.raises(KeyboardInterrupt):
        run(examples, cut_at=7, guide=guide)
    resumed, again = run(examples, guide=guide), run(examples, guide=guide)
    store.folder = None
    assert_same(resumed, whole := run(examples, guide=guide))
    assert_same(again, whole)
    # An order from the global generator cannot be replayed, so that run starts again.
    assert (resumed[2], again[2]) == ((12, 12) if form == "shuffling loader" else (7, 1))


def test_runs_that_start_from_the_same_weights_are_told_apart():
    changed = X.clone()
    changed[training.epochs(30, 4, 0).send(None)[-1]] += 1  # Beyond the first batch.
    arms = [{}, {"guide": 1}, {"guide": 2}, {"guide": 1, "disconnect": 5}]
    assert [run(lambda: (X, Y), **arm)[2] for arm in arms] == [12] * 4
    assert run(lambda: (changed, Y))[2] == 12


def test_a_checkpoint_that_cannot_be_written_costs_only_a_warning(store):
    store.folder.write_text("in the way")
    with pytest.warns(ResourceWarning, match="could not be saved"):
        assert run(lambda: (X, Y))[2] == 12


@pytest.mark.parametrize("name", ["3", "latest"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut short", "zeroed", "foreign"])
def test_a_run_with_a_damaged_checkpoint_starts_again_and_mends_it(store, name, damage):
    whole = run(lambda: (X, Y))
    contents = (path := next(store.folder.glob(f"*/{name}.pt"))).read_bytes()
    weights = torch.load(path)["model"]["1.weight"].numpy().tobytes()
    {
        "missing": path.unlink,
        "empty": lambda: path.write_bytes(b""),
        "cut short": lambda: path.write_bytes(contents[:-100]),
        "zeroed": lambda: path.write_bytes(contents.replace(weights, bytes(len(weights)))),
        "foreign": lambda: torch.save({"weight": X}, path),
    }[damage]()
    assert_same(again := run(lambda: (X, Y)), whole)
    assert (again[2], run(lambda: (X, Y))[2]) == (12, 1)


def test_a_parameter_that_is_read_late_in_training_tells_runs_apart(store):
    @Shared
    def weights(p):
        calls, model = iter(range(9)), network(0)

        def loss(output, y):
            return cross_entropy(output, y) * (p.late if next(calls) > 3 else 1)

        training.train(model, (X, Y), steps=8, loss=loss, optimizer="sgd", checkpoints=p)
        return model[1].weight

    first, second, again = (
        weights(Reader({"late": late, "device": "cpu"}, Store(store.folder))) for late in (1, 2, 2)
    )
    assert not first.equal(second) and second.equal(again)
