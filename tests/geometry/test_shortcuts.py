"""Replayed weights and several outputs give the same G, and its error figures stay true."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from analysis import geometry, models
from analysis.geometry import population
from tests.geometry.closed_forms import fixed_features, lenet, lenet_geometry, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*too few", "ignore:Δ is mostly noise")


def net():
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))


def changed(change):
    def make():
        model = net()
        with torch.no_grad():
            change(model)
        return model

    return make


def reseeded():
    """Two layers from one seed, which is drawn in a way that no recording of torch sees."""
    seed = int(torch.get_rng_state().sum())
    return nn.Sequential(*((torch.manual_seed(seed), nn.Linear(5, 5))[1] for _ in range(2)))


def rarely(coin):
    return changed(lambda m: m[0].weight.fill_(1) if coin() < 0.02 else None)


def through_numpy(model):
    model[2].weight.detach().numpy()[:] = model[0].weight.detach().numpy().T


REPLAYED = {
    "default": net,
    "He, batch norm": lambda: models.build(
        "mlp", (5,), 2, init="he", normalised=True, device="cpu"
    ),
    "tied weights": changed(lambda m: setattr(m[2], "weight", m[0].weight)),
    "a new head": changed(lambda m: m.__setitem__(4, nn.Linear(5, 3))),
    "randn": changed(lambda m: setattr(m[0], "bias", nn.Parameter(torch.randn(5)))),
    "a constant layer": changed(lambda m: nn.init.ones_(m[2].weight)),
}
BUILT = {
    "a transposed layer": changed(lambda m: m[2].weight.copy_(m[0].weight.T)),
    "the same through NumPy": changed(through_numpy),
    "a copied layer": changed(lambda m: m.__setitem__(2, copy.deepcopy(m[0]))),
    "layers from one seed": reseeded,
    "orthogonal": changed(lambda m: nn.init.orthogonal_(m[0].weight)),
    "a rare clip": changed(lambda m: m[4].bias.normal_().clamp_(-2.5, 2.5)),
    "outputs of two scales": changed(lambda m: m[4].weight[1].normal_(0, 9)),
    "a rare choice by torch": rarely(lambda: torch.rand(1)),
    "a rare choice by a draw": rarely(lambda: torch.randn(1).abs()),
    "a rare choice by Python": rarely(random.random),
    "a rare choice by NumPy": rarely(np.random.rand),
}


def counted(make, calls):
    return lambda: calls.append(1) or make()


@pytest.mark.parametrize("name", REPLAYED | BUILT)
def test_a_replay_is_used_only_where_it_gives_the_very_same_g(name, monkeypatch):
    def g(calls):
        make = counted((REPLAYED | BUILT)[name], calls)
        return geometry.average_geometry(make, (5,), n_models=200, sigma=1, replay=True).G

    found = g(calls := [])
    assert len(calls) < 15 if name in REPLAYED else len(calls) == 200
    monkeypatch.setattr(population.Replay, "checked", lambda _, make: (make(), False))
    assert_array_equal(found, g(calls := []))
    assert len(calls) == 200


def test_a_replay_leaves_delta_as_it_is(monkeypatch):
    x, calls = torch.randn(6, 5), []
    found = geometry.geometry_evolution(counted(net, calls), x, n_models=100, replay=True).delta
    monkeypatch.setattr(population, "LARGEST_STACK", 1)
    assert relative_error(found, geometry.geometry_evolution(net, x, n_models=100).delta) < 1e-5
    assert len(calls) < 15


def test_a_factory_that_changes_by_a_counter_has_every_model_counted():
    def g(every, **options):
        numbers = itertools.count(1)

        def make():
            layer = nn.Linear(1, 1)
            nn.init.constant_(layer.weight, 1 if next(numbers) % every else 10)
            return layer

        return geometry.average_geometry(make, (1,), n_models=300, **options).G.item()

    assert g(50) == pytest.approx(0.98 + 0.02 * 100)
    with pytest.raises(ValueError, match="Set replay=False"):
        g(10, replay=True)


@pytest.mark.parametrize("batch_norm", geometry.BATCH_NORM_MODES)
def test_outputs_that_are_not_alike_give_the_mean_of_their_own_g(batch_norm):
    def g(output):
        options = {"n_models": 40, "n_probes": 3, "output": output, "batch_norm": batch_norm}
        return geometry.average_geometry(BUILT["outputs of two scales"], (5,), **options).G

    assert np.trace(g(1)) > 100 * np.trace(g(0))
    assert_allclose(g((0, 1)), (g(0) + g(1)) / 2, rtol=1e-10)


def test_two_logits_halve_lenets_squared_error_and_split_half_tells_it():
    errors = []
    for output in (0, (0, 1)):
        result = geometry.average_geometry(
            lenet, (1, 32, 32), n_models=1500, output=output, replay=True
        )
        errors.append(relative_error(result.G, lenet_geometry()))
        told = np.sqrt((1 - result.split_half) / (2 * result.split_half))
        assert told == pytest.approx(errors[-1], rel=0.08)
    assert (errors[0] / errors[1]) ** 2 == pytest.approx(1.9, abs=0.25)


@pytest.mark.parametrize("twins", [False, True])
def test_standard_errors_cover_the_closed_form_even_if_the_outputs_repeat(twins):
    """f = wᵀVx with entries of variance 1/9 and 1/18, so that G is the identity over 54."""

    def make():
        model = nn.Sequential(nn.Linear(6, 3, bias=False), nn.Linear(3, 4, bias=False))
        if twins:
            model[1].weight.data[1:] = model[1].weight.data[0]
        return model

    options = {"n_models": 400, "n_probes": 1, "output": range(4)}
    results = [geometry.top_directions(make, (6,), 6, seed=s, **options) for s in range(30)]
    z = np.concatenate([(r.eigenvalue - 1 / 54) / r.standard_error for r in results])
    assert 0.88 < (np.abs(z) < 2).mean() < 0.99
    assert z.std() == pytest.approx(1, abs=0.2)


def test_top_overlap_equals_the_overlap_of_the_halves_projections():
    drawn = [net().double() for _ in range(20)]
    result = geometry.average_geometry(iter(drawn).__next__, (5,), n_models=20, sigma=0)
    halves = (geometry.geometry_at(half, (5,), sigma=0).G for half in (drawn[:10], drawn[10:]))
    u, v = (np.linalg.svd(half.values).U for half in halves)
    exact = [np.trace(u[:, :k] @ u[:, :k].T @ v[:, :k] @ v[:, :k].T) / k for k in range(1, 6)]
    assert_allclose(result.top_overlap, exact, atol=1e-4)


def test_top_overlap_tells_settled_directions_from_chance_where_split_half_cannot():
    scales = torch.cat([torch.full((3,), 5.0), torch.ones(97)])
    result = geometry.average_geometry(fixed_features(scales.diag()), (100,), n_models=2000)
    assert result.split_half > 0.95
    assert result.top_overlap[2] > 0.98
    assert result.top_overlap[19] == pytest.approx((3 + 17**2 / 97) / 20, abs=0.05)
    assert geometry.average_geometry(net, (5,), n_models=1).top_overlap.isnull().all()
