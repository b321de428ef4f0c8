from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import partition
from analysis.partition import tracing
from tests.partition.networks import NETWORKS, inputs_at, patterns, random_network

SQUARE = (torch.zeros(2), *torch.eye(2))


def with_lines(lines):
    lines = torch.tensor(np.asarray(lines, float))
    layer = nn.Linear(2, len(lines))
    layer.weight.data, layer.bias.data = lines[:, :2], lines[:, 2]
    return nn.Sequential(layer, nn.ReLU())


def n_regions(lines):
    return partition.slice_partition(with_lines(lines), *SQUARE).sizes["region"]


def pattern_at(model, points, square):
    return torch.cat(patterns(model, inputs_at(np.asarray(points), *square)), dim=1)


def edges_of(result):
    """Each edge's two ends, and its layer."""
    for ring, makers in zip(result.vertices.values, result.edge_layer.values, strict=True):
        ring = ring[~np.isnan(makers)]
        yield from zip(ring, np.roll(ring, -1, 0), makers, strict=False)


@pytest.mark.parametrize("count", [5, 40, 200])
def test_an_arrangement_has_one_region_plus_its_lines_plus_their_crossings(count):
    lines = np.random.default_rng(count).normal(size=(count, 3))
    meeting = (np.abs(lines[:, 2]) < np.abs(lines[:, :2]).sum(1)).sum()
    points = np.array([np.cross(a, b) for a, b in combinations(lines, 2)])
    crossings = (np.abs(points[:, :2]).max(1) < np.abs(points[:, 2])).sum()
    assert n_regions(lines) == 1 + meeting + crossings


def test_degenerate_lines():
    fan = [[np.cos(a), np.sin(a), -0.1 * np.cos(a) - 0.3 * np.sin(a)] for a in np.arange(7) * 0.4]
    grid = [[1, 0, c] for c in (-0.7, 0.1, 0.3)] + [[0, 1, c] for c in (-0.2, 0.6)]
    idle = [*grid, *(-3.3 * np.array(grid)), [1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert n_regions(fan) == 14
    assert n_regions(grid) == n_regions([*grid, *idle]) == 12
    assert n_regions([[1, 1, 0], [1, -1, 0]]) == 4


@pytest.mark.parametrize("depth", [3, 6])
def test_repeated_folds_give_a_grid(depth):
    class Fold(nn.Module):
        def forward(self, x):
            return 2 * (x.relu() + (-x).relu()) - 1

    result = partition.slice_partition(nn.Sequential(*[Fold()] * depth), *SQUARE)
    assert_allclose(result.area, np.full(4**depth, 4 / 4**depth))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NETWORKS)
def test_regions_tile_the_square_and_are_exactly_the_activation_patterns(name, seed):
    model, square = random_network(name, seed)
    result = partition.slice_partition(model, *square)
    assert result.sizes["region"] > 5
    assert result.area.min() > 0
    assert result.area.sum() == pytest.approx(4, abs=1e-13)

    centres = result.vertices.mean("vertex")
    at_centres = pattern_at(model, centres, square)
    assert len(at_centres.unique(dim=0)) == len(centres)
    for vertex in result.vertex:
        near = (0.01 * centres + 0.99 * result.vertices.sel(vertex=vertex)).fillna(centres)
        assert torch.equal(pattern_at(model, near, square), at_centres)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NETWORKS)
def test_each_regions_map_is_the_network_throughout_it(name, seed):
    model, square = random_network(name, seed)
    result = partition.slice_partition(model, *square, maps=True, predictions=seed == 0)
    weights = np.random.default_rng(seed).random(result.edge_layer.shape) + 0 * result.edge_layer
    inside = (weights * result.vertices).sum("vertex") / weights.sum("vertex")
    for points in (inside, result.vertices.isel(vertex=1)):
        expected = model(inputs_at(points.values, *square)).flatten(1)
        assert_allclose(result.slope.dot(points, "axis") + result.intercept, expected, atol=1e-9)


@pytest.mark.parametrize("name", NETWORKS)
def test_an_edge_belongs_to_the_first_layer_that_changes_across_it(name):
    model, square = random_network(name, 0)
    result = partition.slice_partition(model, *square)
    start, end, maker = map(np.array, zip(*edges_of(result), strict=True))
    middle, normal = (start + end) / 2, (end - start) @ [[0, -1], [1, 0]]
    normal *= 1e-9 / np.linalg.norm(normal, axis=1, keepdims=True)
    sides = (patterns(model, inputs_at(middle + side * normal, *square)) for side in (-1, 1))
    changes = np.array([(a != b).any(1) for a, b in zip(*sides, strict=True)])
    on_border = np.abs(middle).max(1) > 1 - 1e-12
    assert changes.any(0)[~on_border].all()
    assert maker.tolist() == np.where(on_border, -1, changes.argmax(0)).tolist()


@pytest.mark.parametrize("name", ["mlp", "leaky with batch norm", "average pool"])
def test_eulers_formula_holds(name):
    result = partition.slice_partition(NETWORKS[name](), *torch.randn(3, 1, 5, 6))
    rings = [
        [tuple(v) for v in ring.round(9) if not np.isnan(v[0])] for ring in result.vertices.values
    ]
    vertices = {vertex for ring in rings for vertex in ring}
    edges = {frozenset((ring[i - 1], ring[i])) for ring in rings for i in range(len(ring))}
    assert len(vertices) - len(edges) + len(rings) == 1


def test_a_network_without_biases_makes_a_fan():
    model = nn.Sequential(nn.Linear(2, 9, False), nn.ReLU(), nn.Linear(9, 9, False), nn.ReLU())
    result = partition.slice_partition(model, *SQUARE)
    assert result.sizes["region"] > 18
    assert abs(result.vertices).max("axis").min("vertex").max() < 1e-12


def test_chunking_changes_nothing(monkeypatch):
    model, square = NETWORKS["mlp"](), torch.randn(3, 1, 5, 6)
    whole = partition.slice_partition(model, *square)
    monkeypatch.setattr(tracing, "chunk_elements", lambda device: 200)
    assert_allclose(np.sort(partition.slice_partition(model, *square).area), np.sort(whole.area))


def test_predictions_cut_regions_at_the_decision_boundary():
    model = nn.Linear(2, 3)
    model.weight.data, model.bias.data = torch.tensor([[0.0, 0], [1, 0], [0, 1]]), torch.zeros(3)
    result = partition.slice_partition(model, *SQUARE, predictions=True)
    assert_allclose(result.sortby("prediction").area, [1, 1.5, 1.5])
    assert result.cell.values.tolist() == [0, 0, 0]
    assert result.layer.values.tolist() == ["decision"]
    segments = {frozenset(map(tuple, ends)) for ends in result.boundary.values.round(12)}
    assert result.sizes["segment"] == 3
    assert segments == {frozenset([(0, 0), end]) for end in [(-1, 0), (0, -1), (1, 1)]}


@pytest.mark.parametrize(("weights", "length"), [([1, -1], 2), ([1, 0], 2), ([1, 1], 0)])
def test_a_boundary_along_a_units_edge_is_found_unless_the_class_stays(weights, length):
    model = with_lines([[1, 0, -0.2], [-1, 0, 0.2]]).append(nn.Linear(2, 1, bias=False))
    model[2].weight.data = torch.tensor([weights]).double()
    ends = partition.slice_partition(model, *SQUARE, predictions=True).boundary.values
    assert np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1).sum() == pytest.approx(length)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_boundary_is_what_the_classes_share_of_their_outlines(name):
    model, square = random_network(name, 1)
    at_origin = model(square[:1]).flatten()
    head = nn.Linear(len(at_origin), 3).double().requires_grad_(False)
    head.bias.data = 1e-3 * head.bias - head.weight @ at_origin  # So that the classes meet nearby.
    model = nn.Sequential(model, nn.Flatten(), head)
    result = partition.slice_partition(model, *square, predictions=True)
    cells = partition.slice_partition(model, *square)
    assert_allclose(np.bincount(result.cell, result.area), cells.area, atol=1e-14)

    start, end, _ = map(np.array, zip(*edges_of(result), strict=True))
    middle, normal = (start + end) / 2, (end - start) @ [[0, -1], [1, 0]]
    normal *= 1e-10 / np.linalg.norm(normal, axis=1, keepdims=True)
    a, b = (model(inputs_at(middle + side * normal, *square)).argmax(1) for side in (-1, 1))
    expected = np.linalg.norm(end - start, axis=1)[a != b].sum() / 2
    ends = result.boundary.values
    assert np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1).sum() == pytest.approx(expected)
    assert expected > 0


def test_a_grid_finds_fewer_patterns_than_there_are_regions():
    model, square = random_network("mlp", 0)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 30).double()] * 2)
    on_grid = len(pattern_at(model, grid, square).unique(dim=0))
    assert 0.5 < on_grid / partition.slice_partition(model, *square).sizes["region"] < 1


def test_the_plane_through_three_examples_holds_them():
    examples = torch.randn(3, 2, 4).double()
    origin, u, v, anchors = partition.plane_through(examples)
    assert_allclose(inputs_at(anchors, origin, u, v), examples)
    assert_allclose(
        [anchors.norm(dim=1).max(), (u * v).sum(), u.norm()], [0.8, 0, v.norm()], atol=1e-12
    )


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.Tanh(), "tanh"),
        (nn.LayerNorm(5), "layer_norm"),
        (nn.Hardswish(), "hardswish"),
    ],
)
def test_a_model_that_is_not_piecewise_linear_is_refused_by_name(layer, name):
    model = nn.Sequential(nn.Linear(2, 5, False), layer, nn.Linear(5, 5, False), nn.ReLU())
    with pytest.raises(partition.NotPiecewiseLinearError, match=f"{name}.*complexity_map"):
        partition.slice_partition(model, *SQUARE)


def test_hopeless_and_malformed_requests_are_refused():
    with pytest.raises(partition.TooManyRegionsError, match="more than 50 regions"):
        partition.slice_partition(with_lines(torch.randn(99, 3)), *SQUARE, max_regions=50)
    with pytest.raises(ValueError, match="not parallel"):
        partition.slice_partition(nn.ReLU(), torch.zeros(2), torch.ones(2), 2 * torch.ones(2))
    with pytest.raises(ValueError, match="one example's shape"):
        partition.slice_partition(nn.ReLU(), torch.zeros(3), *torch.eye(2))
