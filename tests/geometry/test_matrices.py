import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from scipy.linalg import eigh

from analysis import geometry

RANDOM = np.random.default_rng(0)
BASIS = np.linalg.qr(RANDOM.normal(size=(6, 6))).Q
VALUES = np.array([9, 5, 4, 2, 1, 0.5])
G = BASIS.T * VALUES @ BASIS
X = RANDOM.normal(size=(1500, 2, 3)) + 1
ROWS = X.reshape(1500, 6)


def test_correlation_is_the_uncentred_cosine_and_ignores_scale():
    assert geometry.correlation(3 * G, torch.eye(6) / 7) == pytest.approx(
        VALUES.sum() / np.sqrt(6 * VALUES @ VALUES)
    )
    assert geometry.correlation(G, -G) == pytest.approx(-1)


def test_flip_reverses_the_spectrum_and_undoes_itself():
    assert_allclose(geometry.flip(G), BASIS.T * VALUES[::-1] @ BASIS)
    assert_allclose(geometry.flip(geometry.flip(G)), G)


def test_the_data_matrix_is_an_uncentred_mean_over_any_batches():
    assert_allclose(geometry.data_matrix([X[:7], X[7:]]), ROWS.T @ ROWS / 1500)


def test_features_are_the_eigenvectors_of_gsg():
    s = BASIS.T * np.array([0.01, 1, 4, 1, 1, 1]) @ BASIS
    result = geometry.gsg_features(G, s)
    assert_allclose(result.eigenvalue, [64, 25, 4, 1, 0.81, 0.25])
    assert_allclose(
        np.abs(result.eigenvector.values @ BASIS.T), np.eye(6)[[2, 1, 3, 4, 0, 5]], atol=1e-12
    )
    assert_allclose(geometry.variance_shares(s, result.eigenvector[:2]), np.array([4, 1]) / 8.01)


def test_unseen_directions_span_the_leading_generalised_eigenvectors():
    s = ROWS.T @ ROWS
    rows, solutions = geometry.unseen_directions(G, s).values, eigh(s, G)[1][:, ::-1]
    assert_allclose(rows @ rows.T, np.eye(6), atol=1e-12)
    assert_allclose(np.tril(rows @ solutions, -1), 0, atol=1e-12)


def test_a_blind_direction_comes_first_only_if_the_data_varies_along_it():
    g = BASIS.T * np.array([9, 5, 4, 2, 0, 0]) @ BASIS
    s = BASIS.T * np.array([9, 1, 8, 1, 0, 0.1]) @ BASIS
    rows = geometry.unseen_directions(g, s).values
    assert_allclose(np.abs(rows @ BASIS.T), np.eye(6)[[5, 2, 0, 3, 1, 4]], atol=1e-6)


def test_scores_are_rayleigh_quotients_that_ignore_scale():
    x = np.vstack([BASIS * np.arange(1, 7)[:, None], 1e-3 * (BASIS[0] + BASIS[1]), np.zeros(6)])
    assert_allclose(geometry.sample_scores(G, x), [*VALUES, 7, 0])


def test_removal_projects_out_the_span_and_leaves_the_rest():
    removed = geometry.remove_directions(X, [2 * BASIS[0], BASIS[0] + BASIS[1]])
    assert removed.shape == X.shape
    assert_allclose(removed.flatten(1), ROWS @ BASIS[2:].T @ BASIS[2:], atol=1e-12)
    assert_allclose(geometry.remove_directions(X, BASIS[:0]), X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: geometry.remove_directions(X, BASIS[[0, 0]]), "independent"),
        (lambda: geometry.sample_scores(G, X[:, 0]), "shape of these examples"),
        (lambda: geometry.unseen_directions(-G, G), "no positive eigenvalue"),
        (lambda: geometry.cosine_basis((6,)), "channel"),
        (lambda: geometry.flip(xr.Dataset()), "result.G"),
        (lambda: geometry.correlation(G, ROWS), "one D x D matrix"),
        (lambda: geometry.data_matrix(torch.zeros(1, 3, 224, 224)), "91 GB"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
