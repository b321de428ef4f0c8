import math

import pytest
import torch
from torch import nn

from analysis import geometry

SCALES = torch.tensor([4.0, 2, 1, 0.5, 0.1, 0])


def scaled():
    """Its G is diagonal, in proportion to the squared scales."""
    layer = nn.Linear(6, 1)
    layer.weight.data *= SCALES
    return layer


def test_the_response_and_the_top_share_equal_their_closed_forms():
    y, means = torch.arange(3000) % 3, torch.randn(3, 6)
    x = means[y] + 0.3 * torch.randn(3000, 6)
    scatter = (means - means.mean(0)).square().mean(0)  # The diagonal of B.
    found = geometry.class_visibility(scaled, x, y, k=2, n_models=3000)
    assert float(found.top_share) == pytest.approx(
        float(scatter[:2].sum() / scatter.sum()), abs=0.03
    )
    exact = 6 * (SCALES**2 * scatter).sum() / (SCALES**2).sum() / scatter.sum()
    assert float(found.response) == pytest.approx(float(exact), rel=0.1)
    assert found.chance == 2 / 6


def test_classes_with_one_mean_have_no_reading():
    y = torch.arange(1000) % 2
    found = geometry.class_visibility(
        scaled, torch.randn(1000, 6) * (1 + y[:, None]), y, k=2, n_models=40
    )
    assert math.isnan(found.response) and math.isnan(found.top_share)


def test_the_correlation_of_gradients_is_that_of_their_matrices():
    nets = [nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2)) for _ in range(2)]
    dense = geometry.correlation(*(geometry.geometry_at(net, (6,)).G for net in nets))
    rows = (geometry.input_gradients(net, (6,)) for net in nets)
    assert geometry.gradient_correlation(*rows) == pytest.approx(dense)
