"""A factory that gives one network again and again never passes for an architecture."""

import copy
import itertools
import random
import sys

import numpy as np
import pytest
import torch

from analysis import data, features, forecast, geometry, inspection, models

X, Y = torch.randn(64, 6, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 2
SOURCE = """
import random
import numpy as np
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))

def seeding():
    torch.manual_seed(0)
    return plain()

def seeding_afterwards():
    model = plain()
    torch.manual_seed(0)
    return model

def forking():
    with torch.random.fork_rng([]):
        return seeding()

def private():
    model, source = plain(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight, generator=source)
    return model

def seeding_numpy():
    np.random.seed(0)
    return plain()

def seeding_python():
    random.seed(0)
    return plain()

def with_fixed_features():
    model = plain()
    model.register_buffer("fixed", torch.randn(3, generator=torch.Generator().manual_seed(0)))
    return model

KEPT = plain()

def same():
    return KEPT

def same_trunk():
    return nn.Sequential(KEPT[0], nn.ReLU(), nn.Linear(8, 2))

def pretrained():
    model = plain()
    model.load_state_dict(KEPT.state_dict())
    return model
"""
SEEDING = ["seeding", "seeding_afterwards", "forking", "private", "seeding_numpy", "seeding_python"]
OVER_INITIALISATIONS = {
    "G": lambda make: geometry.average_geometry(make, (6,), n_models=30),
    "Δ": lambda make: geometry.geometry_evolution(make, X, n_models=30),
    "top": lambda make: geometry.top_directions(make, (6,), 1, n_models=30),
    "visibility": lambda make: geometry.class_visibility(make, X, Y, k=1, n_models=30),
    "ranking": lambda make: forecast.rank_architectures({"net": make}, (X, Y), n_models=3),
}


@pytest.fixture(autouse=True)
def nets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "nets.py").write_text(SOURCE)


def find(factory):
    return models.factories.find(f"nets.py:{factory}")


def build(factory, **options):
    return models.build(f"nets.py:{factory}", (6,), 2, device="cpu", **options)


@pytest.mark.parametrize("measure", OVER_INITIALISATIONS)
@pytest.mark.parametrize("factory", ["seeding", "forking", "private", "same", "pretrained"])
def test_a_mean_over_initialisations_refuses_one_network(factory, measure):
    before = torch.get_rng_state() if (make := find(factory)) else None
    with pytest.raises(ValueError, match="same network twice"):
        OVER_INITIALISATIONS[measure](make)
    assert torch.equal(torch.get_rng_state(), before)


def test_repeats_that_begin_later_are_refused_too():
    few = itertools.cycle([find("plain")() for _ in range(3)])
    for make in (find("seeding_afterwards"), lambda: copy.deepcopy(next(few))):
        with pytest.raises(ValueError, match="same network twice"):
            OVER_INITIALISATIONS["G"](make)


@pytest.mark.parametrize("untrained", [False, True])
@pytest.mark.parametrize("factory", SEEDING)
def test_building_refuses_a_seed(factory, untrained):
    with pytest.raises(ValueError, match="sets a seed"):
        build(factory, untrained=untrained)


@pytest.mark.parametrize("factory", ["same", "same_trunk"])
def test_building_refuses_layers_that_would_be_trained_twice(factory):
    with pytest.raises(ValueError, match="same layers"):
        build(factory)
    with pytest.raises(ValueError, match="share no trained layer"):
        features.train_ensemble([find(factory)() for _ in range(2)], (X, Y), steps=1)


@pytest.mark.parametrize("factory", SEEDING)
def test_with_weights_a_seed_is_harmless_and_does_not_reach_the_caller(factory):
    torch.save((saved := find("plain")()).state_dict(), "saved.pt")
    controls, draws = [], []
    for seed in (1, 2):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)  # noqa: NPY002
        assert torch.equal(build(factory, weights="saved.pt")(X), saved(X))
        draws.append([torch.rand(1).item(), np.random.random(), random.random()])  # noqa: NPY002
        controls.append(build(factory, weights="saved.pt", untrained=True)(X))
    assert not {*draws[0]} & {*draws[1]} and not torch.equal(*controls)
    inspected = inspection.trained(f"nets.py:{factory}", data.load((X, Y)), "saved.pt", "cpu")[0]
    assert torch.equal(inspected(X), saved(X))


def test_loaded_weights_and_fixed_features_are_no_seed():
    assert torch.equal(build("pretrained")(X), build("pretrained")(X))
    for factory, untrained in [("pretrained", True), ("with_fixed_features", False)]:
        first, second = (build(factory, untrained=untrained)(X) for _ in range(2))
        assert not torch.equal(first, second)
