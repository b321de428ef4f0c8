import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from analysis import partition
from analysis.partition import slices, tracing
from tests.partition.networks import NETWORKS, inputs_at, patterns, random_network


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "padded max pool"])
def test_exact_counts_equal_those_of_one_slice_at_a_time(name):
    model, x = random_network(name, 0)
    result = partition.count_regions(model, x, radius=3, seed=4)
    a, b = 1.5 * partition.random_frame(2, 30, seed=4).reshape(2, 1, 5, 6)
    for point, regions, crossings in zip(x, result.regions, result.crossings, strict=True):
        alone = partition.slice_partition(model, point, a + b, a - b)
        by_layer = patterns(
            model, inputs_at(alone.vertices.mean("vertex").values, point, a + b, a - b)
        )
        switching = [int((on.amin(0) < on.amax(0)).sum()) for on in by_layer]
        expected = dict(zip(alone.layer.values, switching, strict=True))
        assert regions == alone.sizes["region"]
        assert crossings.values.tolist() == [expected[layer] for layer in result.layer.values]
    assert result.regions.sum() > 2 * len(x)


def test_local_complexity_is_exact_in_the_first_layer_and_a_lower_bound_later():
    model, x = random_network("mlp", 0)[0], torch.randn(70, 1, 5, 6).double()
    exact = partition.count_regions(model, x, radius=9)
    counted = partition.local_complexity(model, x, radius=9, directions=2).crossings
    assert_array_equal(counted[:, 0], exact.crossings[:, 0])
    assert (counted <= exact.crossings).all()
    assert (counted < exact.crossings).any()
    assert (exact.regions >= 1 + counted.sum("layer")).all()


def test_chunking_changes_nothing(monkeypatch):
    model, x = random_network("mlp", 0)
    whole = partition.count_regions(model, x, radius=5)
    monkeypatch.setattr(slices, "_AT_ONCE", 2)
    monkeypatch.setattr(tracing, "chunk_elements", lambda device: 100)
    assert partition.count_regions(model, x, radius=5).identical(whole)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"directions": 3}, "Give 2 directions"),
        ({"model": nn.GELU()}, "is smooth"),
        ({"model": nn.Linear(4, 4)}, "no unit that switches"),
        ({"x": torch.tensor([[0.0, 1], [torch.nan, 1]])}, "NaN"),
        ({"x": {"a": torch.ones(3, 4)}}, "one tensor"),
        ({"max_regions": 3, "radius": 99}, "more than 3 regions"),
    ],
)
def test_what_cannot_be_counted_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        partition.count_regions(
            **{"model": nn.ReLU(), "x": torch.randn(3, 4), "radius": 1, **arguments}
        )
