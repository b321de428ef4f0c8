import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.functional import cross_entropy

from analysis import gradients, models


def bias_between(a, b, share, dtype=torch.float64):
    """A linear model whose gradient on an example is that example."""
    a, b = (torch.as_tensor(v, dtype=dtype)[None] for v in (a, b))
    model, y = nn.Linear(a.shape[1], 1, bias=False, dtype=dtype), torch.zeros(1)
    return gradients.gradient_bias(
        model, lambda out, y: out.mean(), (a, y), (b, y), test_share=share
    )


def products(a, b):
    return np.stack([(a * a).sum(-1), (a * b).sum(-1), (b * b).sum(-1)], axis=-1)


@pytest.mark.parametrize(
    ("a", "b", "share", "expected"),
    [
        ((1, 0), (0, 1), 1 / 2, (1 / 2**0.5, 0, 1, 1, 1)),
        ((1, 0), (1, 1), 1 / 2, (2 / 5**0.5, 1, 3 / 2, 1 / 2, 1)),
        ((3, 4), (4, -3), 2 / 5, (15 / 13**0.5, 0, 2 / 3, 2 / 3, 1)),
        ((1, 2, 2), (2, 0, 1), 1 / 4, (2.955734, 4 / 9, 17 / 31, 29 / 279, 1)),
        ((1, 0), (-1, 1), 1 / 2, (0, -1, math.inf, math.inf, 2)),
        ((1, 0), (-1, 0), 1 / 2, (0, -1, 0, 1, 2)),
        ((0, 0), (0, 1), 1 / 2, (0, 0, math.inf, math.inf, 2)),
        ((1, 0), (-3, 1), 1 / 2, (-2 / 5**0.5, -3, 7 / 2, 13 / 2, 3)),
        ((1, 0), (-3, 0), 1 / 2, (-1, -3, 3, 6, 3)),
        ((1, 0), (2, 0), 1 / 2, (1, 2, 2, 0, 4)),
        ((1, 0), (-1 / 2, 0), 1 / 2, (1, -1 / 2, -1 / 2, 0, 4)),
        ((0, 0), (0, 0), 1 / 2, (0, 0, 0, 0, 5)),
    ],
)
def test_each_case(a, b, share, expected):
    result = bias_between(a, b, share)
    found = [result[name].item() for name in ("delta", "uddr_train", "uddr_all", "gap", "case")]
    assert found == pytest.approx(expected)


def test_the_cases_of_all_small_integer_gradients_number_as_in_exact_fractions():
    pairs = np.array(list(product(range(-3, 4), repeat=4)))
    counts = Counter()
    for share in (1 / 2, 2 / 5, 1 / 4):
        result = gradients.from_products(products(pairs[:, :2], pairs[:, 2:]), share)
        counts.update(result["case"].tolist())
        assert ((result["gap"] > 0) == (result["case"] <= 3)).all()
    assert counts == {1: 5896, 2: 384, 3: 304, 4: 616, 5: 3}


@pytest.mark.parametrize("size", [2, 5, 300])
def test_the_gap_and_angle_equal_their_definitions(size):
    a, b = np.random.default_rng(size).normal(size=(2, 500, size))
    c = 0.7 * a + 0.3 * b
    result = gradients.from_products(products(a, b), 0.3)
    along_a, along_c = ((b * u).sum(1) / np.abs((a * u).sum(1)) for u in (a, c))
    assert_allclose(result["gap"], along_c - along_a, rtol=1e-7, atol=1e-12)
    cosine = (a * c).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(c, axis=1)
    assert_allclose(np.cos(result["angle"]), cosine, atol=1e-12)
    assert (result["gap"] > 0).all()


def test_a_linear_regression_through_autograd():
    model = nn.Sequential(nn.Linear(2, 1))
    model[0].weight.data, model[0].bias.data = torch.tensor([[1.0, -1]]), torch.zeros(1)
    x, y = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]]), np.array([[0.0], [1], [1], [2]])
    result = gradients.gradient_bias(
        model,
        lambda out, y: (out - y).square().mean() / 2,
        (x[:3], y[:3]),
        (x[3:], y[3:]),
        test_share=1 / 4,
    )
    names = ["train_loss", "test_loss", "uddr_train", "uddr_all", "gap", "delta"]
    assert_allclose(result[names].to_dataarray(), [2 / 3, 2, 3, 15 / 4, 3 / 4, 8 / 9], rtol=1e-6)
    assert_allclose(result.products.sel(layer="0"), [8 / 9, 8 / 3, 12], rtol=1e-6)


def test_uneven_batches_layers_and_the_floor_match_a_pass_over_the_union():
    model = models.build("mlp", (4,), 3, width=5, depth=1, device="cpu").double()
    x, y = torch.randn(25, 4).double(), torch.randint(3, (25,))

    def gap(parameters):
        a, b, c = (
            nn.utils.parameters_to_vector(
                torch.autograd.grad(cross_entropy(model(x[r]), y[r]), parameters)
            )
            for r in (slice(15), slice(15, 25), slice(25))
        )
        return (b @ c / (a @ c).abs() - a @ b / (a @ a)).item()

    train, test = [(x[:2], y[:2]), (x[2:15], y[2:15])], (x[15:], y[15:])
    result = gradients.gradient_bias(
        model, cross_entropy, train, test, test_share=0.4, control=test, batch_size=6
    )
    assert_allclose([result.gap, result.floor], gap([*model.parameters()]))
    assert result.layer.values.tolist() == ["dense1", "head"]
    assert_allclose(result.layer_gap, [gap([*m.parameters()]) for m in (model.dense1, model.head)])


def test_a_tiny_gap_survives_float32():
    a = torch.randn(2_000_000)
    b = a + 1e-3 * torch.randn_like(a)
    exact = bias_between(a, b, 0.5).gap.item()
    result = bias_between(a, b, 0.5, torch.float32)
    assert exact == pytest.approx(5e-7, rel=0.01)
    assert (result.gap.item(), result.case.item()) == (pytest.approx(exact, rel=1e-6), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"test_share": 1}, "test_share"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "mean over the examples"),
        ({"test": torch.ones(3, 2)}, "no labels"),
        ({"test": (torch.full((1, 2), torch.nan), torch.tensor([0]))}, "NaN"),
        ({"model": nn.Linear(2, 2).requires_grad_(False)}, "frozen"),
    ],
)
def test_bad_input_is_named(arguments, message):
    data = torch.ones(3, 2), torch.tensor([0, 1, 1])
    with pytest.raises(ValueError, match=message):
        gradients.gradient_bias(
            **{
                "model": nn.Linear(2, 2),
                "loss": cross_entropy,
                "train": data,
                "test": data,
                **arguments,
            }
        )
