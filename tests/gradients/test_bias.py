import math
from collections import Counter
from fractions import Fraction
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


def by_definition(a, b, share):
    """The case and the gap in exact fractions."""
    c = [(1 - share) * x + share * y for x, y in zip(a, b, strict=True)]

    def dot(u, v):
        return sum(x * y for x, y in zip(u, v, strict=True))

    def uddr(u):
        return Fraction(dot(b, u)) / abs(dot(a, u)) if dot(a, u) else dot(b, u) and math.inf

    gap, ac = uddr(c) - uddr(a), dot(a, c)
    return (3 if ac < 0 else (1 if gap else 4) if ac else 2 if gap else 5), gap


def test_the_cases_of_all_small_integer_gradients_equal_those_in_exact_fractions():
    pairs, counts = np.array(list(product(range(-3, 4), repeat=4))), Counter()
    for share in map(Fraction, ("1/2", "2/5", "1/4")):
        result = gradients.from_vectors(pairs[:, :2], pairs[:, 2:], float(share))
        cases, gaps = zip(
            *(by_definition(p[:2], p[2:], share) for p in pairs.tolist()), strict=True
        )
        assert result["case"].tolist() == list(cases)
        assert_allclose(result["gap"], [*map(float, gaps)], rtol=1e-12)
        counts.update(cases)
    assert counts == {1: 5896, 2: 384, 3: 304, 4: 616, 5: 3}


@pytest.mark.parametrize("preconditioned", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_theorem_zero_and_opposite_gradients_included(seed, preconditioned):
    random = np.random.default_rng(seed)
    size, share = random.integers(2, 12), random.uniform(0.05, 0.95)
    root = np.eye(size) + random.normal(size=(size, size)) / 8
    metric = root @ root.T if preconditioned else None
    a, b = random.normal(size=(2, 200, size)) * 10.0 ** random.integers(-6, 6, size=(2, 200, 1))
    edge = (1 - share) / share  # At b = −edge × a, the mixture c is zero.
    kinds = [(a, b, {1, 3}), (0 * a, b, {2}), (a, 0 * b, {4}), (0 * a, 0 * b, {5}), (a, 3 * a, {4})]
    kinds += [(a, -edge / 2 * a, {4}), (a, -edge * a, {2}), (a, -2 * edge * a, {3})]
    for first, second, cases in kinds:
        result = gradients.from_vectors(first, second, share, preconditioner=metric)
        assert set(result["case"]) == cases
        assert (result["gap"] == 0).all() if cases & {4, 5} else (result["gap"] > 0).all()


@pytest.mark.parametrize("size", [2, 10, 100, 1000])
def test_the_derivatives_and_the_sine_form_equal_their_definitions(size):
    a, b = np.random.default_rng(size).normal(size=(2, 20_000 if size < 1000 else 4000, size))
    c = 0.4 * a + 0.6 * b
    result, length = gradients.from_vectors(a, b, 0.6), np.linalg.norm
    for suffix, u in [("train", a), ("all", c)]:
        assert_allclose(result[f"d_{suffix}"], np.vecdot(b, u) / length(u, axis=1), atol=1e-9)
        assert_allclose(result[f"ddr_{suffix}"], np.vecdot(b, u) / np.vecdot(a, u), rtol=1e-7)
    assert_allclose(result["train_norm"], length(a, axis=1))
    assert (result["gap"] > 0).all()
    sine_form = length(c, axis=1) * np.sin(result["angle"]) ** 2 / (0.6 * result["delta"])
    downhill = result["delta"] > 0
    assert_allclose(result["gap"][downhill], sine_form[downhill], rtol=1e-9, atol=1e-12)


def test_the_weight_and_the_bias_of_the_regression_have_gaps_of_their_own():
    result = gradients.from_products([[4 / 9, 4 / 3, 8], [4 / 9, 4 / 3, 4]], 1 / 4)
    assert result["gap"].tolist() == pytest.approx([3 / 2, 0])


A, B = np.diag([1.0, 4]), np.array([[2.0, 1], [1, 2]])


def test_the_convex_example_with_the_plain_and_the_natural_gradient():
    steps = np.arange(201)[:, None]
    plain, natural = np.array([0.9, 0.6]) ** steps, np.array([0.9, 0.9]) ** steps
    result = gradients.from_vectors(plain @ A, plain @ B)
    assert_allclose(result["uddr_train"][[0, -1]], [15 / 17, 2])
    assert_allclose(result["gap"][[0, -1]], [81 / 544, 1 / 3])
    assert result["gap"].min() == pytest.approx(0.0037, abs=1e-4)
    result = gradients.from_vectors(natural @ A, natural @ B, preconditioner=np.linalg.inv(A))
    assert_allclose(result["uddr_train"], 6 / 5)
    assert_allclose(result["gap"], 81 / 220)
    assert gradients.from_vectors([1, 0], [3, 3])["gap"] == pytest.approx(9 / 4)


@pytest.mark.parametrize(("step", "total"), [(0.1, 2.83763), (0.01, 2.98484), (0.001, 2.99849)])
def test_local_efficiencies_sum_to_the_drop_in_test_loss_as_steps_shrink(step, total):
    w = (1 - step * np.diag(A)) ** np.arange(round(15 / step) + 1)[:, None]
    ddr, train_loss = gradients.from_vectors(w @ A, w @ B)["ddr_train"], np.vecdot(w, w @ A) / 2
    assert ddr[:-1] @ -np.diff(train_loss) == pytest.approx(total, abs=1e-5)


def test_a_preconditioner_changes_the_inner_product():
    model, (a, b) = nn.Linear(4, 1, bias=False).double(), torch.randn(2, 1, 4).double()
    root, y = torch.randn(4, 4).double(), torch.zeros(1)

    def gap(preconditioner):
        arguments = {"test_share": 0.3, "preconditioner": preconditioner, "control": (b, y)}
        result = gradients.gradient_bias(
            model, lambda out, y: out.mean(), (a, y), (b, y), **arguments
        )
        assert result.floor == pytest.approx(result.gap)
        return result.gap.item()

    def expected(p):
        along_a, along_c = ((b @ p @ u.T) / (a @ p @ u.T).abs() for u in (a, 0.7 * a + 0.3 * b))
        return pytest.approx((along_c - along_a).item())

    assert gap({"weight": root[0].abs().numpy()}) == expected(root[0].abs().diag())
    assert gap(lambda g: {"weight": g["weight"] @ root @ root.T}) == expected(root @ root.T)
    for wrong, message in [
        ({"weight": -torch.ones(4)}, "no negative"),
        ({"bias": torch.ones(1)}, "lacks 'weight'"),
        (lambda g: {"weight": -g["weight"]}, "use step_bias"),
        (lambda g: g["weight"], "return a mapping"),
    ]:
        with pytest.raises(ValueError, match=message):
            gap(wrong)
