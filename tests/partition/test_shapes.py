import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from torch import nn

from analysis import partition
from tests.partition.networks import random_network


def test_an_untouched_neighbourhood_has_the_cross_polytopes_size_and_no_bend():
    result = partition.deformation(nn.ReLU(), torch.randn(4, 40) + 10, radius=0.05, directions=20)
    assert_allclose([result.eccentricity, result.diameter], 2 * 2**0.5 * 0.05, rtol=1e-3)
    assert result.bending.max() < 1e-3


@pytest.mark.parametrize("batch_size", [None, 2])
def test_it_equals_a_search_for_shortest_paths(batch_size):
    model, x = random_network("mlp", 0)
    frame = partition.random_frame(4, 30).reshape(4, 1, 5, 6)
    result = partition.deformation(model, x, radius=4, directions=frame, batch_size=batch_size)
    for i, point in enumerate(x):
        z = model[:-2](point + 4 * torch.cat([frame, -frame])).numpy()
        edges = cdist(z, z) * (1 - np.roll(np.eye(8), 4, axis=1))
        farthest = shortest_path(edges).max(1)
        midpoints, halves = (z[:4] + z[4:]) / 2, (z[:4] - z[4:]) / 2
        bending = np.sqrt(midpoints.var(0).sum() / (halves**2).sum(1).mean())
        found = result.isel(example=i, layer=-1).to_dataarray()
        assert_allclose(found, [farthest.mean(), farthest.max(), bending])
    assert result.bending[:, 0].max() < 1e-12 < result.bending[:, -1].min()


def test_one_direction_is_refused():
    with pytest.raises(ValueError, match="at least 2"):
        partition.deformation(nn.ReLU(), torch.ones(2, 3), radius=1, directions=1)
