import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import partition
from analysis.results import stack

SQUARE = (torch.zeros(2), *torch.eye(2))


def with_cuts_at(*places):
    """Units that switch at these values of s. The lone output is s, so the boundary is s = 0."""
    model = nn.Sequential(nn.Linear(2, 1 + len(places)), nn.ReLU(), nn.Linear(1 + len(places), 1))
    model[0].weight.data[:], model[0].bias.data = torch.tensor([1, 0]), -torch.tensor([-9, *places])
    model[2].weight.data[:], model[2].bias.data[:] = torch.eye(1 + len(places))[0], -9
    return model


@pytest.mark.parametrize("batch_size", [3, 256])
def test_boundary_points_lie_where_two_classes_tie_on_the_way_to_another_example(batch_size):
    model, x = nn.Linear(5, 3).double(), 3 * torch.randn(20, 5).double()
    points = partition.boundary_points(model, x, bisections=40, batch_size=batch_size)
    scores = model(points).detach()
    assert_allclose(*scores.topk(2).values.T, atol=1e-9)
    assert_allclose(scores.amax(1), scores[range(20), model(x).argmax(1)], atol=1e-9)
    detours = (points - x).norm(dim=1)[:, None] + torch.cdist(points, x) - torch.cdist(x, x)
    assert detours.amin(1).max() < 1e-9
    assert torch.equal(points, partition.boundary_points(model, x, bisections=40))


def test_the_boundary_ratio_compares_the_cuts_at_the_boundary_with_those_at_the_data():
    x = torch.tensor([[-0.5, 0.0], [0.5, 1]])
    result = partition.boundary_ratio(
        with_cuts_at(-0.02, 0.01, 0.03, 0.52), x, radius=0.1, directions=torch.eye(2)
    )
    assert result.to_dataarray().values.tolist() == [3, 0.5, 6]


def test_the_band_ratio_counts_each_cell_once():
    regions = partition.slice_partition(
        with_cuts_at(-0.06, -0.02, 0.03, 0.07), *SQUARE, predictions=True
    )
    expected = [3 / 0.4, 2 / 3.6, 13.5]
    assert_allclose(partition.band_ratio(regions, width=0.1).to_dataarray(), expected)
    larger = partition.slice_partition(nn.ReLU(), *SQUARE, predictions=True)
    larger = larger.reindex(region=range(9), segment=range(9))
    padded = stack("step", {0: regions, 1: larger}).sel(step=0)
    assert_allclose(partition.band_ratio(padded, width=0.1).to_dataarray(), expected)


def test_with_no_boundary_both_ratios_are_nan():
    model, x = with_cuts_at(3.0), torch.rand(4, 2) + 2
    assert partition.boundary_points(model, x).shape == (0, 2)
    assert np.isnan(partition.boundary_ratio(model, x, radius=1).boundary_ratio)
    regions = partition.slice_partition(model, x[0], *torch.eye(2), predictions=True)
    assert np.isnan(partition.band_ratio(regions).band_ratio)


def test_a_slice_without_predictions_is_refused():
    with pytest.raises(ValueError, match="predictions=True"):
        partition.band_ratio(partition.slice_partition(nn.ReLU(), *SQUARE))
