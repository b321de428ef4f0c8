import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry, models
from analysis.geometry import population
from tests.geometry.closed_forms import (
    fixed_features,
    gaussian_layer,
    lenet,
    lenet_geometry,
    relative_error,
)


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
    assert_allclose(geometry.participation_ratio(result.G), np.trace(exact) ** 2 / (exact**2).sum())
    between = np.trace(halves[0]) * np.trace(halves[1]) / np.trace(halves[0] @ halves[1])
    assert_allclose(result.debiased_participation_ratio, between)
    assert_allclose(result.participation_ratio, min(between, 5))
    cosine = np.trace(halves[0] @ halves[1]) / np.prod([np.linalg.norm(h) for h in halves])
    assert_allclose(result.split_half, cosine)


def test_a_linear_model_has_its_own_weight_variance_times_the_identity():
    result = geometry.average_geometry(lambda: gaussian_layer(6, 1, 9), (6,), n_models=3000)
    assert relative_error(result.G, 9 * np.eye(6)) < 0.1
    assert result.attrs.items() >= {"n_probes": 1, "sigma": 1e-3, "batch_norm": "eval"}.items()


def test_fixed_features_give_their_gram_matrix():
    features = torch.randn(3, 7)
    result = geometry.average_geometry(fixed_features(features, 0.5), (7,), n_models=2000)
    assert relative_error(result.G, 0.5 * features.T @ features) < 0.1
    assert (result.G.values == result.G.values.T).all()
    assert np.linalg.eigvalsh(result.G).min() > -1e-12


@pytest.mark.parametrize(
    ("depth", "sigma", "bias", "n_probes"),
    [(1, 1.0, True, 8), (2, 1e-3, True, 1), (2, 1e-3, False, 8)],
)
def test_a_relu_mlp_is_isotropic_at_a_known_scale(depth, sigma, bias, n_probes):
    def make():
        hidden = [(nn.Linear(size, 24, bias), nn.ReLU()) for size in [6, 24][:depth]]
        return nn.Sequential(*(layer for pair in hidden for layer in pair), nn.Linear(24, 1))

    result = geometry.average_geometry(make, (6,), n_models=2500, sigma=sigma)
    assert relative_error(result.G, np.eye(6) / (3 * 6 * 6**depth)) < 0.12
    assert result.attrs["n_probes"] == n_probes


def test_the_reliability_figures_describe_the_noise_in_a_flat_spectrum():
    result = geometry.average_geometry(lambda: gaussian_layer(200, 1, 1), (200,), n_models=800)
    assert result.tail_shrinkage == 0.25
    assert result.eigenvalue[-1] == pytest.approx(0.25, abs=0.03)
    assert geometry.participation_ratio(result.G) == pytest.approx(200 / (1 + 200 / 800), rel=0.02)
    assert result.participation_ratio == pytest.approx(200, rel=0.02)
    assert result.debiased_participation_ratio == pytest.approx(200, rel=0.02)


@pytest.mark.parametrize("running", [True, False])
def test_batch_statistics_divide_by_the_probes_variance(running):
    def make():
        return nn.Sequential(
            nn.BatchNorm1d(4, track_running_stats=running), gaussian_layer(4, 1, 1)
        )

    result = geometry.average_geometry(make, (4,), n_models=1000, sigma=3, batch_norm="train")
    # For each input, ∂f/∂x projects out 2 of the 32 probes' directions, and E[1/s²] is 32/29σ².
    assert relative_error(result.G, np.eye(4) * 30 / 32 * 32 / 29 / 9) < 0.12
    assert result.attrs["batch_norm"] == "train"


def test_a_fresh_batch_norm_does_nothing_in_eval_mode():
    def g(normalised):
        def make():
            return models.build("resnet", (1, 3, 3), 2, normalised=normalised, device="cpu")

        return geometry.average_geometry(make, (1, 3, 3), n_models=10, n_probes=4).G

    assert relative_error(g(True), g(False)) < 1e-3


def test_lenet_matches_its_closed_form():
    exact = lenet_geometry()
    assert geometry.participation_ratio(exact) == pytest.approx(77.5, abs=0.05)
    result = geometry.average_geometry(lenet, (1, 32, 32), n_models=4096)
    assert geometry.correlation(result.G, exact) > 0.975
    assert np.trace(result.G) / np.trace(exact) == pytest.approx(1, abs=0.08)


@pytest.mark.filterwarnings("ignore:.*too few")
def test_lenet_with_gelu_keeps_the_shape_and_the_rank():
    result = geometry.average_geometry(
        lambda: lenet(nn.GELU).double(), (1, 32, 32), n_models=1200, sigma=0
    )
    assert geometry.correlation(result.G, lenet_geometry()) > 0.94
    assert (result.eigenvalue > 1e-14 * result.eigenvalue[0]).sum() == 29**2


def test_large_probes_give_a_pooled_relu_convolution_full_rank():
    def make():
        return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.AvgPool2d(8))

    values = geometry.average_geometry(make, (1, 8, 8), n_models=100, sigma=1.0).eigenvalue
    assert values[-1] > 1e-4 * values[0]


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


def test_stacking_changes_nothing_and_a_seed_repeats(monkeypatch):
    def run(seed):
        return geometry.average_geometry(tanh_net, (5,), n_models=30, sigma=1.0, seed=seed).G

    stacked = run(3)
    monkeypatch.setattr(population, "LARGEST_STACK", 1)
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


@pytest.mark.parametrize("odd_one", [3, 20])
def test_a_model_of_another_build_is_measured_as_it_is(odd_one):
    drawn = [tanh_net() for _ in range(30)]
    drawn[odd_one][1] = nn.Sigmoid()
    result = geometry.average_geometry(iter(drawn).__next__, (5,), n_models=30, sigma=0)
    assert_allclose(result.G, geometry.geometry_at(drawn, (5,), sigma=0).G)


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


def test_too_few_gradients_are_warned_of():
    with pytest.warns(UserWarning, match="tail of the spectrum"):
        geometry.average_geometry(tanh_net, (5,), n_models=19)
    with warnings.catch_warnings(action="error"):
        geometry.average_geometry(tanh_net, (5,), n_models=20)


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
        ({"batch_norm": "training"}, "Did you mean 'train'"),
        ({"batch_norm": "train", "n_probes": 1}, "two probes"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        geometry.average_geometry(
            **{"make_model": tanh_net, "input_shape": (5,), "n_models": 8, **arguments}
        )
