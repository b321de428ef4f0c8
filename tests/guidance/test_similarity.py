from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist, squareform

from analysis import guidance

METRICS = {
    "cka": guidance.cka,
    "debiased": partial(guidance.cka, debiased=True),
    "rsa": guidance.rsa,
    "ridge": guidance.ridge_similarity,
}
PUBLISHED = {
    "cka": 0.557613256612,
    "debiased": 0.513456489506,
    "rsa": 0.539777902,
    "ridge": 0.599850275808,
}
STATE = np.random.RandomState(1337)
X = STATE.randn(100, 10)
Y = STATE.randn(100, 10) + X


@pytest.mark.parametrize("name", METRICS)
def test_reference_values(name):
    assert METRICS[name](X, Y).item() == pytest.approx(PUBLISHED[name], abs=1e-11)


@pytest.mark.parametrize("name", METRICS)
def test_zero_columns_change_the_algorithm_and_not_the_value(name):
    wide = np.pad(X, [(0, 0), (0, 200)])
    assert METRICS[name](wide, Y).item() == pytest.approx(PUBLISHED[name], abs=1e-11)


CHANGES = {
    "rotated": (X @ np.linalg.qr(STATE.randn(10, 10)).Q, {"cka", "debiased", "rsa"}),
    "scaled": (7 * X, set(METRICS)),
    "shifted": (X + STATE.randn(10), {"cka", "debiased", "ridge"}),
    "scaled per column": (X * np.arange(1, 11), {"ridge"}),
    "scaled per row": (X * np.arange(1, 101)[:, None], {"rsa"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_metric_ignores_exactly_what_it_should(change):
    changed, expected = CHANGES[change]
    unmoved = {name for name in METRICS if abs(METRICS[name](changed, Y) - PUBLISHED[name]) < 1e-5}
    assert unmoved == expected


def test_cka_of_single_columns_and_of_two_examples():
    assert guidance.cka(X[:, 0], Y[:, 0]).item() == pytest.approx(
        np.corrcoef(X[:, 0], Y[:, 0])[0, 1] ** 2
    )
    assert guidance.cka(X[:2], Y[:2]).item() == pytest.approx(1)


@pytest.mark.parametrize(("n", "d"), [(64, 64), (64, 1024), (256, 1024)])
def test_unrelated_wide_data_looks_alike_unless_debiased(n, d):
    draws = torch.randn(20, 2, n, d)
    values = {name: torch.stack([METRICS[name](*pair) for pair in draws]) for name in METRICS}
    assert values["cka"].mean().item() == pytest.approx(d / (d + n), abs=0.015)
    assert values["rsa"].mean().item() == pytest.approx(d / (d + n), abs=0.015)
    assert abs(values["debiased"].mean()) < 0.015
    assert 1 < n * values["debiased"].std() < 2.2


def test_rsa_takes_the_whole_matrix_or_the_papers_triangle():
    k, m = (1 - squareform(pdist(side, "cosine")) for side in (X, Y))
    triangle = np.triu_indices(100, 1)
    assert np.corrcoef(k[triangle], m[triangle])[0, 1] == pytest.approx(0.493616188063, abs=1e-11)
    assert guidance.rsa(X, Y, triangle=True).item() == pytest.approx(0.493616188063, abs=1e-11)
    assert guidance.rsa(X, Y).item() == pytest.approx(np.corrcoef(k.flat, m.flat)[0, 1])
    assert abs(guidance.rsa(*torch.randn(2, 256, 2048), triangle=True)) < 0.03


def test_the_papers_ridge_centres_all_examples_and_does_not_standardise():
    x, y = (3 * X + 5 - (3 * X + 5).mean(0)), Y[:, :7] - Y[:, :7].mean(0)
    guess = x[50:] @ np.linalg.inv(x[:50].T @ x[:50] + 10 * np.eye(10)) @ x[:50].T @ y[:50]
    expected = 1 - cdist(guess, y[50:], "cosine").diagonal().mean()
    found = guidance.ridge_similarity(3 * X + 5, Y[:, :7], penalty=10, standardise=False)
    assert found.item() == pytest.approx(expected, abs=1e-11)


def test_ridge_projects_only_wide_layers_and_that_barely_moves_it():
    ridge = partial(guidance.ridge_similarity, standardise=False)
    assert ridge(X, Y, distortion=0.2).item() == pytest.approx(ridge(X, Y).item(), abs=1e-12)
    x, y = (side @ np.random.default_rng(0).random((10, 5000)) / 20 for side in (X, Y))
    assert 1e-9 < abs(ridge(x, y, distortion=0.2) - ridge(x, y)) < 0.02
    wide = torch.randn(2, 4, 90, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda both: ridge(*both, distortion=0.9), wide)


@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("name", METRICS)
def test_gradients(name, width):
    x, y = (torch.randn(9, w, dtype=torch.float64, requires_grad=True) for w in (width, 3))
    assert torch.autograd.gradcheck(METRICS[name], (x, y))


@pytest.mark.parametrize("name", METRICS)
def test_a_constant_layer_gives_zero_with_a_finite_gradient(name):
    x = (torch.rand(1, 20) + 0.1).repeat(12, 1).requires_grad_()
    value = METRICS[name](x, torch.randn(12, 5))
    value.backward()
    assert value == 0
    assert x.grad.isfinite().all()
    assert name == "ridge" or not x.grad.any()


@pytest.mark.parametrize("name", ["cka", "debiased"])
def test_float32_survives_offsets_extreme_scales_and_autocast(name):
    x, y = torch.tensor(X).float(), torch.tensor(Y).float()
    values = [METRICS[name](changed, y) for changed in (x + 1e4, x * 1e15, x * 1e-15)]
    with torch.autocast("cpu", torch.float16):
        values.append(METRICS[name]((300 * x).half(), y))
    np.testing.assert_allclose(values, PUBLISHED[name], atol=1e-4)


def test_mismatched_or_too_few_examples_are_refused():
    with pytest.raises(ValueError, match="same examples"):
        guidance.cka(X, Y[:50])
    with pytest.raises(ValueError, match="at least 4"):
        guidance.cka(X[:3], Y[:3], debiased=True)


def test_error_consistency():
    a, b = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [40, 20, 10, 30], axis=1)
    assert guidance.error_consistency(a, torch.tensor(b).bool()) == pytest.approx(0.4)
    with pytest.warns(UserWarning, match="undefined"):
        assert np.isnan(guidance.error_consistency([True] * 3, [True] * 3))
    with pytest.raises(ValueError, match="predictions == labels"):
        guidance.error_consistency([0, 2], [1, 1])


def test_unequal_accuracies_put_a_ceiling_on_error_consistency():
    nested = [np.arange(10_000) < right for right in (1310, 165)]
    assert guidance.error_consistency(*nested) == pytest.approx(0.20, abs=0.005)
