import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry
from tests.geometry.closed_forms import fixed_features, gaussian_layer, relative_error


@pytest.mark.filterwarnings("ignore:Δ is mostly noise")
@pytest.mark.parametrize("targets", [(9,), (9, 2)])
@pytest.mark.parametrize("batch_size", [4, 256])
def test_delta_equals_the_central_difference_of_g_along_gradient_flow(targets, batch_size):
    drawn = [nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double() for _ in range(12)]
    x, y = torch.randn(9, 4).double(), torch.randn(targets).double()

    def outer_product_after(model, time):
        moved = copy.deepcopy(model)
        output = moved(x) if y.ndim == 2 else moved(x)[:, 0]
        ((output - y).square().sum() / 2).backward()
        for parameter in moved.parameters():
            parameter.data -= time * parameter.grad
        g = torch.autograd.functional.jacobian(moved, torch.zeros_like(x[0]))[0]
        return g.outer(g)

    slopes = [(outer_product_after(m, 1e-6) - outer_product_after(m, -1e-6)) / 2e-6 for m in drawn]
    result = geometry.geometry_evolution(
        iter(drawn).__next__, x, y, n_models=12, sigma=0, batch_size=batch_size
    )
    assert_allclose(result.delta, torch.stack(slopes).mean(0), atol=1e-8)


def test_a_linear_model_moves_against_the_data_matrix_for_any_labels():
    x = torch.randn(10, 4) * torch.tensor([2, 1, 1, 0.5])
    result = geometry.geometry_evolution(
        lambda: gaussian_layer(4, 1, 0.5), x, torch.randn(10), n_models=3000
    )
    assert relative_error(result.delta, -2 * 0.5 * x.T @ x) < 0.1
    assert result.split_half > 0.98


def test_fixed_features_move_along_gsg_and_never_in_their_kernel():
    features, x = torch.randn(2, 5), torch.randn(7, 5)
    make = fixed_features(features, 0.5)
    delta = geometry.geometry_evolution(make, x.numpy(), n_models=2000).delta.values
    g = 0.5 * features.T @ features
    assert relative_error(delta, -2 / 0.5 * g @ x.T @ x @ g) < 0.1
    kernel = torch.linalg.svd(features).Vh[2:].numpy()
    assert np.abs(kernel @ delta).max() < 1e-6 * np.abs(delta).max()


def test_two_linear_layers_match_their_closed_form():
    n, w, a, x = 6, 0.5, 0.2, torch.randn(8, 3)

    def make():
        return nn.Sequential(gaussian_layer(3, n, w), gaussian_layer(n, 1, a))

    s = x.T @ x
    exact = w * a**2 * n * (n + 2) * s + a * w**2 * (n * (n + 1) * s + n * s.trace() * torch.eye(3))
    delta = geometry.geometry_evolution(make, x, n_models=6000, n_probes=1).delta
    assert relative_error(delta, -2 * exact) < 0.12


def test_an_estimate_that_is_mostly_noise_is_warned_of():
    def make():
        return nn.Sequential(nn.Linear(200, 8), nn.ReLU(), nn.Linear(8, 1))

    with pytest.warns(UserWarning, match="mostly noise"):
        geometry.geometry_evolution(make, torch.randn(400, 200), n_models=4)


def test_targets_must_match_the_examples():
    with pytest.raises(ValueError, match="one row per example"):
        geometry.geometry_evolution(
            lambda: nn.Linear(2, 1), torch.ones(4, 2), torch.ones(3), n_models=2
        )
