from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional

from analysis import models, partition
from analysis.partition import slices

SQUARE = (torch.zeros(2), *torch.eye(2))


def with_lines(lines):
    lines = torch.tensor(np.asarray(lines, float))
    layer = nn.Linear(2, len(lines))
    layer.weight.data, layer.bias.data = lines[:, :2], lines[:, 2]
    return nn.Sequential(layer, nn.ReLU())


def n_regions(lines):
    return partition.slice_partition(with_lines(lines), *SQUARE).sizes["region"]


def inputs_at(points, origin, u, v):
    return origin + torch.tensordot(torch.as_tensor(points), torch.stack([u, v]), dims=1)


def patterns(model, x):
    """Which units are on and which pool inputs win, read by plain hooks."""
    parts, hooks = [], []

    def read(layer, args):
        if isinstance(layer, nn.MaxPool2d):
            settings = (
                layer.kernel_size,
                layer.stride,
                layer.padding,
                layer.dilation,
                layer.ceil_mode,
            )
            parts.append(functional.max_pool2d_with_indices(args[0], *settings)[1].flatten(1))
        else:
            parts.append((args[0] > 0).flatten(1).long())

    for layer in model.modules():
        if isinstance(layer, nn.ReLU | nn.LeakyReLU | nn.MaxPool2d):
            hooks.append(layer.register_forward_pre_hook(read))
    model(x)
    for hook in hooks:
        hook.remove()
    return torch.cat(parts, dim=1)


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


NETWORKS = {
    "mlp": lambda: models.build("mlp", (1, 5, 6), 3, width=12, depth=3, device="cpu"),
    "leaky with batch norm": lambda: nn.Sequential(
        *(nn.Flatten(), nn.Linear(30, 9), nn.BatchNorm1d(9), nn.LeakyReLU(0.1, inplace=True)),
        *(nn.Linear(9, 9), nn.LeakyReLU(), nn.Linear(9, 3)),
    ),
    "average pool": lambda: nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4, 5), nn.ReLU())
    ),
    "residual": lambda: nn.Sequential(nn.Conv2d(1, 2, 3, 2), models.ResidualBlock(2, 2, 1)),
    "max pool": lambda: nn.Sequential(
        *(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 5), nn.ReLU())
    ),
    "padded max pool": lambda: nn.Sequential(
        nn.Conv2d(1, 1, 2), nn.MaxPool2d((3, 2), 2, padding=1, dilation=(1, 2), ceil_mode=True)
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NETWORKS)
def test_regions_tile_the_square_and_are_exactly_the_activation_patterns(name, seed):
    torch.manual_seed(seed)
    model, square = NETWORKS[name]().double(), torch.randn(3, 1, 5, 6).double()
    model(torch.randn(8, 1, 5, 6).double())
    result = partition.slice_partition(model.eval(), *square)
    assert result.sizes["region"] > 5
    assert result.area.min() > 0
    assert result.area.sum() == pytest.approx(4, abs=1e-13)

    centres = result.vertices.mean("vertex")
    at_centres = patterns(model, inputs_at(centres.values, *square))
    assert len(at_centres.unique(dim=0)) == len(centres)
    for vertex in result.vertex:
        near = (0.01 * centres + 0.99 * result.vertices.sel(vertex=vertex)).fillna(centres)
        assert torch.equal(patterns(model, inputs_at(near.values, *square)), at_centres)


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


def test_local_complexity_is_exact_in_the_first_layer_and_a_lower_bound_later():
    model = models.build("mlp", (6,), 2, width=30, device="cpu").double()
    x, frame = torch.randn(6).double(), torch.linalg.qr(torch.randn(6, 2).double()).Q.T
    diamond = x, frame[0] + frame[1], frame[0] - frame[1]
    result = partition.slice_partition(model, *diamond)
    on = patterns(model, inputs_at(result.vertices.mean("vertex").values, *diamond))
    cutting = (on.amin(0) < on.amax(0)).reshape(2, 30).sum(1)
    counted = partition.local_complexity(model, x[None], radius=2, directions=frame).crossings[0]
    assert counted[0] == cutting[0].item() > 0
    assert counted[1] <= cutting[1].item()
    assert result.sizes["region"] >= 1 + counted.sum()


def test_chunking_changes_nothing(monkeypatch):
    model, square = NETWORKS["mlp"](), torch.randn(3, 1, 5, 6)
    whole = partition.slice_partition(model, *square)
    monkeypatch.setattr(slices, "chunk_elements", lambda device: 200)
    assert_allclose(np.sort(partition.slice_partition(model, *square).area), np.sort(whole.area))


def test_predictions_cut_regions_at_the_decision_boundary():
    model = nn.Linear(2, 3)
    model.weight.data, model.bias.data = torch.tensor([[0.0, 0], [1, 0], [0, 1]]), torch.zeros(3)
    result = partition.slice_partition(model, *SQUARE, predictions=True)
    assert_allclose(result.sortby("prediction").area, [1, 1.5, 1.5])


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
    with pytest.raises(ValueError, match=f"{name}.*local_complexity"):
        partition.slice_partition(model, *SQUARE)


def test_hopeless_and_malformed_requests_are_refused():
    with pytest.raises(partition.TooManyRegionsError, match="more than 50 regions"):
        partition.slice_partition(with_lines(torch.randn(99, 3)), *SQUARE, max_regions=50)
    with pytest.raises(ValueError, match="not parallel"):
        partition.slice_partition(nn.ReLU(), torch.zeros(2), torch.ones(2), 2 * torch.ones(2))
    with pytest.raises(ValueError, match="one example's shape"):
        partition.slice_partition(nn.ReLU(), torch.zeros(3), *torch.eye(2))
