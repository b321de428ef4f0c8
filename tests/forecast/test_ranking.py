from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import entropy
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import DataLoader, TensorDataset

from analysis import models
from analysis.forecast import rank_architectures

SOURCE = torch.Generator().manual_seed(0)
X, Y = torch.randn(12, 2, 5, 4, generator=SOURCE), torch.arange(12) % 3


def mlp(width, activation=nn.ReLU, outputs=3):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(40, width), activation(), nn.Linear(width, outputs)
    )


def of_one(model, data, **options):
    """Its definitions are checked on one known network, which it would otherwise refuse."""
    with mock.patch("analysis.forecast.ranking.refuse_repeat"):
        return rank_architectures({"": lambda: model}, data, **options).squeeze()


def test_the_counts_equal_their_definitions():
    model = nn.Sequential(
        *(nn.Conv2d(2, 6, 2), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Flatten()),
        *(nn.Linear(72, 7), nn.GELU(), nn.Linear(7, 3)),
    ).double()
    found = of_one(model, (X, Y))

    x = X.double().requires_grad_()
    cross_entropy(model(x), Y).backward()
    received = model[:2](x).permute(0, 2, 3, 1).reshape(-1, 6), model[:5](x)
    spectra = [np.linalg.svd((z - z.mean(0)).detach(), compute_uv=False) for z in received]
    ranks = np.exp([entropy(spectrum**2) for spectrum in spectra])
    capacity, features = (ranks**2 / [6, 7]).sum(), np.exp(np.mean([*map(entropy, spectra)]))
    g = x.grad.flatten(1).T @ x.grad.flatten(1)
    directions = (g.trace() ** 2 / (g @ g).trace()).item()
    operations = 2 * (12 * 48 + 72 * 7 + 7 * 3)

    logits = model(x).detach()
    asked = (logits.softmax(1) - torch.eye(3)[Y]) / 12
    by_slopes = (x.grad * (x - x.mean(0))).square().sum()
    chaos = (
        by_slopes / (asked.square().sum() * logits.var(0, correction=0).mean()) / (72 * 7) ** 0.5
    )
    centred = logits - logits.mean(1, keepdim=True)
    varying = centred.var(0, correction=0).sum() / centred.square().mean(0).sum()
    signal = 1 / ((1 + chaos / 2) * (1 + 0.01 / varying).sqrt()).item()
    score = np.log(capacity * (directions * operations) ** 0.5 * signal)
    names = ["capacity", "directions", "operations", "signal", "score"]
    assert_allclose(found[names].to_dataarray(), [capacity, directions, operations, signal, score])
    slope = torch.cat([model[i].weight.grad.flatten() for i in (0, 4, 6)])
    weights = (slope.abs().sum() ** 2 / (slope @ slope)).item()
    assert_allclose([found.features, found.weights], [features, weights])
    assert found.parameters == 54 + 12 + 511 + 24


def test_a_linear_model_of_one_output_has_one_direction():
    model = nn.Sequential(nn.Flatten(), nn.Linear(40, 1))
    assert_allclose(of_one(model, (X, X.sum((1, 2, 3)))).directions, 1, rtol=1e-5)


def test_the_channels_are_found_after_a_convolution_and_after_a_linear_layer():
    along, across = nn.Conv1d(10, 6, 1), nn.Linear(10, 6)
    across.weight.data, across.bias.data = along.weight.data[..., 0], along.bias.data
    head, x = (nn.Tanh(), nn.Flatten(), nn.Linear(24, 3)), X.flatten(1, 2)
    a, b = (
        of_one(nn.Sequential(along, *head), (x, Y)),
        of_one(nn.Sequential(across, *head), (x.mT, Y)),
    )
    assert 4 < a.features < 6
    assert_allclose(a.features, b.features, rtol=1e-5)


@pytest.mark.parametrize("name", ["transformer", "lstm", "mlp"])
def test_padding_changes_nothing(name):
    tokens = torch.randint(1, 9, (12, 5), generator=SOURCE)
    tokens[::2, 3:] = 0
    factory = {name: partial(models.build, name, (9,), 3, vocabulary=9, width=8, device="cpu")}
    short, long = (rank_architectures(factory, (pad(tokens, (0, n)), Y)) for n in (0, 4))
    assert short.score > 2
    assert_allclose(short.score, long.score, rtol=1e-3)


def test_a_score_depends_on_the_seed_and_not_on_its_company_or_the_form_of_the_data():
    factories = {"narrow": partial(mlp, 2), "wide": partial(mlp, 30)}
    state, both = torch.get_rng_state(), rank_architectures(factories, (X, Y), batch_size=4)
    assert torch.equal(state, torch.get_rng_state())
    assert both.score.idxmax() == "wide"
    loader, wide = DataLoader(TensorDataset(X, Y), 5), {"wide": factories["wide"]}
    assert rank_architectures(wide, (X, Y), batch_size=4).score == both.score[1]
    assert rank_architectures(wide, (X, Y), batch_size=4, seed=1).score != both.score[1]
    assert_allclose(rank_architectures(wide, loader).score, rank_architectures(wide, (X, Y)).score)


def test_the_standard_error_is_the_spread_between_seeds():
    data = torch.randn(500, 40), torch.arange(500) % 3
    runs = [rank_architectures({"": partial(mlp, 9)}, data, seed=seed) for seed in range(60)]
    stated = np.sqrt(np.mean([run.standard_error**2 for run in runs]))
    assert 0.7 < stated / np.std([run.score for run in runs], ddof=1) < 1.4


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.GELU])
def test_rounding_in_a_deep_network_counts_for_nothing(activation):
    def deep(depth, dtype):
        hidden = [layer for _ in range(depth) for layer in (nn.Linear(12, 12), activation())]
        return nn.Sequential(mlp(12, activation, 12), *hidden, nn.Linear(12, 3)).to(dtype)

    kinds = [(8, torch.float32), (30, torch.float32), (60, torch.float32), (60, torch.float64)]
    found = rank_architectures({str(kind): partial(deep, *kind) for kind in kinds}, (X, Y))
    assert found.score[0] > found.score[1:].max() + 2
    assert_allclose(found.score[2], found.score[3], atol=0.01)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_a_network_that_is_too_deep_ranks_below_its_residual_twin_and_a_shallow_one(norm):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def deep(depth, block):
        blocks = (block(nn.Linear(32, 32), norm(32), nn.ReLU()) for _ in range(depth))
        return nn.Sequential(mlp(32, outputs=32), *blocks, nn.Linear(32, 3))

    kinds = {"plain": (24, nn.Sequential), "residual": (24, Residual), "short": (2, nn.Sequential)}
    data = torch.randn(64, 40), torch.arange(64) % 3
    found = rank_architectures({name: partial(deep, *kind) for name, kind in kinds.items()}, data)
    assert found.score.idxmin() == "plain" and found.signal[0] < 0.05 < 0.3 < found.signal[1:].min()


def test_the_operations_of_recurrent_layers_count():
    tokens = torch.randint(1, 9, (12, 5), generator=SOURCE)
    make = partial(models.build, "lstm", (5,), 3, vocabulary=9, width=8, depth=1, device="cpu")
    found = rank_architectures({"": make}, (tokens, Y))
    assert found.operations == pytest.approx(2 * (5 * 4 * 8 * 16 + 8 * 3))


def test_a_dead_model_has_no_features_and_a_broken_one_has_no_score():
    dead, broken = mlp(4), mlp(4)
    for weight in dead.parameters():
        nn.init.zeros_(weight)
    nn.init.constant_(broken[1].weight, torch.nan)
    assert of_one(dead, (X, Y)).features == 1
    assert of_one(broken, (X, Y)).score.isnull()


@pytest.mark.parametrize(
    ("factories", "data", "message"),
    [
        ([partial(mlp, 3)], (X, Y), "by name"),
        ({"a": mlp(3)}, (X, Y), "'a' is a Sequential"),
        ({"a": partial(mlp, 3)}, X, "no labels"),
        ({"a": partial(mlp, 3)}, (X[:2], Y[:2]), "2 examples"),
        ({"a": partial(mlp, 3), "b": lambda: nn.Linear(3, 3)}, (X, Y), "architecture 'b'"),
    ],
)
def test_a_wrong_request_says_what_to_give(factories, data, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        rank_architectures(factories, data)


@pytest.mark.parametrize("shape", [(1, 7, 9), (3, 16, 16), (11,), (2, 12)])
def test_a_family_has_each_kind_at_each_size(shape):
    family = models.family(shape, 4, 6, sizes=[20_000, 40_000], seed=1)
    assert [d.kind for d in family.values()] == ["mlp", "cnn", "transformer"] * 2
    for design in family.values():
        assert design()(torch.rand(2, *shape)).shape == (2, 4)
        assert abs(design.count_parameters() / design.size - 1) < 0.15
