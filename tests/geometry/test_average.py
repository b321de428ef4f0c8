import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry, models
from analysis.geometry import stacks


def relative_error(estimate, exact):
    return np.linalg.norm(estimate - exact) / np.linalg.norm(exact)


def tanh_net():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def test_g_equals_the_mean_outer_product_of_each_models_own_jacobian():
    drawn = [tanh_net() for _ in range(41)]
    result = geometry.average_geometry(iter(drawn).__next__, (5,), n_models=41, sigma=0, output=2)
    origin = torch.zeros(5, dtype=torch.float64)
    g = torch.stack([torch.autograd.functional.jacobian(m, origin)[2] for m in drawn]).numpy()
    exact, halves = g.T @ g / 41, (g[:21].T @ g[:21], g[21:].T @ g[21:])
    assert_allclose(result.G, exact, rtol=1e-10)
    assert_allclose(result.eigenvalue, np.linalg.eigvalsh(exact)[::-1], rtol=1e-10)
    vectors = result.eigenvector.values
    assert_allclose(vectors.T * result.eigenvalue.values @ vectors, exact, rtol=1e-9)
    assert_allclose(result.participation_ratio, np.trace(exact) ** 2 / (exact**2).sum())
    cosine = np.trace(halves[0] @ halves[1]) / np.prod([np.linalg.norm(h) for h in halves])
    assert_allclose(result.split_half, cosine)


def test_a_linear_model_has_its_own_weight_variance_times_the_identity():
    def make():
        layer = nn.Linear(6, 1)
        nn.init.normal_(layer.weight, std=3)
        return layer

    result = geometry.average_geometry(make, (6,), n_models=3000)
    assert relative_error(result.G, 9 * np.eye(6)) < 0.1
    assert result.attrs["n_probes"] == 1


@pytest.mark.parametrize(("depth", "sigma"), [(1, 1.0), (2, 1e-3)])
def test_a_relu_mlp_is_isotropic_at_a_known_scale(depth, sigma):
    def make():
        return models.build("mlp", (6,), 1, width=24, depth=depth, device="cpu")

    result = geometry.average_geometry(make, (6,), n_models=2500, sigma=sigma)
    assert relative_error(result.G, np.eye(6) / (3 * 6 * 6**depth)) < 0.12
    assert result.attrs["n_probes"] == (8 if sigma == 1 else 1)


@pytest.mark.parametrize(
    ("pool", "padding", "rank"), [(8, "zeros", 9), (8, "circular", 1), (4, "zeros", 36)]
)
@pytest.mark.parametrize("relu", [False, True])
def test_a_pooled_convolution_matches_its_sum_over_taps(pool, padding, rank, relu):
    def make():
        conv = nn.Conv2d(1, 4, 3, padding=1, padding_mode=padding)
        head = nn.Linear(4 * (8 // pool) ** 2, 1)
        middle = nn.ReLU() if relu else nn.Identity()
        return nn.Sequential(conv, middle, nn.AvgPool2d(pool), nn.Flatten(), head).double()

    pooling = np.kron(np.eye(8 // pool), np.ones(pool) / pool)
    shifts = [
        np.roll(np.eye(8), s, 1) if padding == "circular" else np.eye(8, k=s) for s in (-1, 0, 1)
    ]
    axis = sum(shift.T @ pooling.T @ pooling @ shift for shift in shifts)
    exact = 4 / (3 * 9) / (3 * 4 * (8 // pool) ** 2) * np.kron(axis, axis) / (2 if relu else 1)
    result = geometry.average_geometry(make, (1, 8, 8), n_models=1500, sigma=1e-9)
    assert relative_error(result.G, exact) < 0.15
    assert (result.eigenvalue > 1e-12 * result.eigenvalue[0]).sum() == rank


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)),
    )


def lenet_geometry():
    b = np.eye(5)
    for _ in range(2):
        b = np.kron(b, np.ones((2, 2)) / 4)
        b = sum(np.pad(b, (shift, 4 - shift)) for shift in range(5))
    return np.kron(b, b) / (3 * 400 * 36) * 16 / (2 * 3 * 150) * 6 / (2 * 3 * 25)


def test_lenet_matches_its_closed_form():
    exact = lenet_geometry()
    assert geometry.participation_ratio(exact) == pytest.approx(77.5, abs=0.05)
    result = geometry.average_geometry(lenet, (1, 32, 32), n_models=3000, sigma=1e-6)
    assert geometry.correlation(result.G, exact) > 0.97
    assert np.trace(result.G) / np.trace(exact) == pytest.approx(1, abs=0.08)


def test_stacking_changes_nothing_and_a_seed_repeats(monkeypatch):
    def run(seed):
        return geometry.average_geometry(tanh_net, (5,), n_models=30, sigma=1.0, seed=seed).G

    stacked = run(3)
    monkeypatch.setattr(stacks, "LARGEST_STACK", 1)
    assert_allclose(run(3), stacked, rtol=1e-10)
    assert not np.allclose(run(4), stacked)


def test_randomness_outside_the_parameters_is_respected():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.randn(4, 1)

        def forward(self, x):
            return x @ self.weights

    result = geometry.average_geometry(Projection, (4,), n_models=200)
    assert result.split_half > 0.9
    assert result.participation_ratio > 3.8


def test_a_factory_may_reset_and_return_one_instance():
    layer = nn.Linear(4, 1)

    def reset():
        layer.reset_parameters()
        return layer

    def fresh():
        copy = nn.utils.skip_init(nn.Linear, 4, 1)
        copy.load_state_dict(reset().state_dict())
        return copy

    reused, separate = (geometry.average_geometry(f, (4,), n_models=40).G for f in (reset, fresh))
    assert_allclose(reused, separate, rtol=1e-5)


def test_a_factory_that_repeats_itself_and_too_few_gradients_are_warned_of():
    model = tanh_net()
    with pytest.warns(UserWarning, match="same network twice"):
        geometry.average_geometry(lambda: model, (5,), n_models=6)
    with pytest.warns(UserWarning, match="tail of the spectrum"):
        geometry.average_geometry(tanh_net, (5,), n_models=4)
    with warnings.catch_warnings(action="error"):
        geometry.average_geometry(tanh_net, (5,), n_models=6)


def test_a_dense_g_that_cannot_fit_is_refused_before_any_model_is_built():
    with pytest.raises(ValueError, match=r"91 GB.*top_directions"):
        geometry.average_geometry(pytest.fail, (3, 224, 224), n_models=10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_model": nn.Linear(5, 1)}, "function that builds"),
        ({"input_shape": (6,)}, "shape of one example"),
        ({"output": 3}, "has 3 output"),
        ({"n_models": 0}, "n_models"),
        ({"sigma": -1}, "sigma"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        geometry.average_geometry(
            **{"make_model": tanh_net, "input_shape": (5,), "n_models": 8, **arguments}
        )
