import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry
from tests.geometry.closed_forms import fixed_features


@pytest.mark.filterwarnings("error")
def test_the_top_directions_of_fixed_features_are_their_singular_vectors():
    basis = torch.linalg.qr(torch.randn(300, 100)).Q.T
    scales = torch.cat([torch.tensor([8.0, 4, 2]), torch.full((97,), 0.05)])
    make = fixed_features(scales[:, None] * basis)
    result = geometry.top_directions(make, (300,), 3, n_models=2000)
    assert_allclose(np.abs(result.eigenvector.values @ basis[:3].numpy().T), np.eye(3), atol=0.05)
    assert_allclose(result.eigenvalue, [64, 16, 4], rtol=0.2)
    assert_allclose(result.standard_error, np.sqrt(2 / 500) * np.array([64, 16, 4]), rtol=0.3)
    assert result.captured == pytest.approx(84 / (84 + 97 * 0.05**2), abs=0.002)


def test_held_out_eigenvalues_of_a_flat_spectrum_are_not_inflated():
    with pytest.warns(UserWarning, match="too few for the tail: 10 of the 10"):
        result = geometry.top_directions(lambda: nn.Linear(2000, 1), (2000,), 10, n_models=200)
    assert (result.fitted_eigenvalue * 3 * 2000 > 10).all()
    assert result.eigenvalue.mean() * 3 * 2000 == pytest.approx(1, abs=0.2)


def test_directions_beyond_the_rank_are_orthonormal_with_eigenvalue_zero():
    result = geometry.top_directions(fixed_features(torch.randn(2, 30)), (30,), 5, n_models=400)
    assert_allclose(result.eigenvector.values @ result.eigenvector.values.T, np.eye(5), atol=1e-10)
    assert result.eigenvalue[2:].max() < 1e-10 * result.eigenvalue[1]


@pytest.mark.filterwarnings("ignore:.*too few")
def test_image_net_size_needs_no_dense_matrix():
    def make():
        return nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.AdaptiveAvgPool2d(1))

    result = geometry.top_directions(make, (3, 224, 224), 2, n_models=8)
    assert result.eigenvector.shape == (2, 3 * 224 * 224)


@pytest.mark.parametrize(("k", "message"), [(9, "Lower k"), (6, "Raise n_models")])
def test_too_many_directions_are_refused(k, message):
    with pytest.raises(ValueError, match=message):
        geometry.top_directions(lambda: nn.Linear(8, 1), (8,), k, n_models=4)
