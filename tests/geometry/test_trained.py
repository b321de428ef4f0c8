from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry, training


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()


@pytest.mark.parametrize("batch_size", [2, 256])
def test_g_is_the_mean_over_models_and_given_probes(batch_size):
    members, probes = [net(), net(), net()], torch.randn(5, 4).double()
    g = torch.stack([torch.autograd.functional.jacobian(m, x)[1] for m in members for x in probes])
    result = geometry.geometry_at(members, probes=probes, output=1, batch_size=batch_size)
    assert_allclose(result.G, g.T @ g / 15)
    middle = g[5:10].T @ g[5:10]
    assert result.split_half == pytest.approx(geometry.correlation(middle, g.T @ g - middle))


def test_probes_stay_fixed_so_a_resting_model_has_no_velocity():
    model, data = net().requires_grad_(False), (torch.randn(8, 4), torch.arange(8) % 2)
    model[2].bias.requires_grad_()  # It moves, but no input gradient depends on it.
    measure = partial(geometry.geometry_at, input_shape=(4,))
    history = training.train(model, data, steps=4, measure=measure, at=[0, 2, 4])
    assert_allclose(geometry.velocity(history.G), [0, 0], atol=1e-14)
    assert not np.allclose(measure(model, seed=1).G, history.G[0])


def test_velocity_and_accumulated_delta_of_a_linear_model_follow_its_weights():
    model, weights = nn.Linear(4, 2).double(), []

    def measure(model):
        weights.append(model.weight[0].detach().clone())
        return geometry.geometry_at(model, (4,))

    data = torch.randn(8, 4), torch.arange(8) % 2
    g = training.train(model, data, steps=6, lr=0.1, measure=measure, at=[0, 1, 6]).G
    cosines = [torch.cosine_similarity(*weights[i : i + 2], dim=0) for i in (0, 1)]
    assert_allclose(geometry.velocity(g).sel(step=[1, 6]), 1 - np.square(cosines))
    assert_allclose(
        geometry.accumulated_delta(g), weights[2].outer(weights[2]) - weights[0].outer(weights[0])
    )


def test_accumulated_delta_over_a_short_time_is_delta_times_that_time():
    model, x = net(), torch.randn(7, 4).double()
    delta = geometry.geometry_evolution(lambda: model, x, n_models=1, sigma=0).delta
    history = training.train(
        model,
        (x, torch.zeros(7)),
        loss=lambda output, y: output[:, 0].square().sum() / 2,
        measure=partial(geometry.geometry_at, input_shape=(4,), sigma=0),
        **{"steps": 1, "at": [0, 1], "lr": 1e-7, "optimizer": "sgd"},
    )
    assert_allclose(geometry.accumulated_delta(history.G) / 1e-7, delta, rtol=1e-4)


def test_few_probes_do_not_lower_the_participation_ratio():
    class Bowl(nn.Module):
        """Its gradient is its input, so that G is the identity."""

        def forward(self, x):
            return x.square().sum(1, keepdim=True) / 2

    found = geometry.geometry_at(Bowl(), (300,), n_probes=100)
    assert geometry.participation_ratio(found.G) < 100
    assert found.participation_ratio == pytest.approx(300, rel=0.08)


def test_gradients_too_small_for_float32_give_no_participation_ratio():
    model = nn.Sequential(nn.Linear(20, 30, False), nn.ReLU(), nn.Linear(30, 2, False))
    for weight in model.parameters():
        weight.data *= 1e-21
    with pytest.warns(UserWarning, match="Every input gradient is zero"):
        assert np.isnan(geometry.gradient_participation(geometry.input_gradients(model, (20,))))
