"""Similarities between two representations of the same examples.

Each takes (example, ...) tensors, flattens the other axes, is differentiable, and works in float32
or better. A `Metric` is the form that Guidance needs: all pairs of layers at once.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import cosine_similarity, pad

from analysis import checks
from analysis.probing import as_tensor
from analysis.runtime import CPU, float64_device, full_precision, generator, row_products, to_numpy

Similarity = Callable[[Tensor, Tensor], Tensor]

_MATRIX = (-2, -1)


def cka(x: ArrayLike, y: ArrayLike, *, debiased: bool = False) -> Tensor:
    """Linear CKA: ⟨K, L⟩ / (‖K‖ ‖L‖) for centred Gram matrices (Kornblith et al. 2019).

    Unrelated data of width d scores about d / (d + n) unless debiased. A constant side gives 0.
    """
    x, y = (rescaled(from_first(side)) for side in _matched(x, y, least=4 if debiased else 2))
    if not debiased and 2 * max(x.shape[1], y.shape[1]) < len(x):
        with full_precision(x.device):  # The same ratio, from smaller feature × feature matrices.
            x, y = x - x.mean(0), y - y.mean(0)
            norms = (x.T @ x).norm() * (y.T @ y).norm()
            return (x.T @ y).square().sum() / norms.clamp(min=1e-12)
    return _cosine(*(doubly_centred(row_products(side), debiased) for side in (x, y)))


def rsa(x: ArrayLike, y: ArrayLike, *, triangle: bool = False) -> Tensor:
    """Pearson correlation of the two cosine-similarity matrices.

    The paper takes one `triangle` (App. J.1). Its code takes all entries, and then the diagonal
    makes unrelated data of width d score about d / (d + n).
    """
    sides = _matched(x, y, least=3 if triangle else 2)
    return _cosine(*(_centred_cosines(triangle, side) for side in sides))


def ridge_similarity(
    x: ArrayLike,
    y: ArrayLike,
    *,
    penalty: float = 100.0,
    standardise: bool = True,
    distortion: float | None = None,
) -> Tensor:
    """The mean cosine between y and its ridge prediction from x. Not symmetric.

    The first half of the examples fits the z-scores and the map, and the second half is scored.
    The paper (App. J.2) does not `standardise`, but centres over all examples. It also projects at
    random, to the width at which distances suffer this `distortion` (Johnson and Lindenstrauss).
    """
    x, y = _matched(x, y, least=4)
    half = len(x) // 2
    with full_precision(x.device):
        if distortion is not None:
            error = checks.real("distortion", distortion, 0, 1)
            width = int(4 * math.log(len(x)) / (error**2 / 2 - error**3 / 3))
            x, y = (_projected(from_first(side), width) for side in (x, y))
        x, y = (z_scores(side, half) if standardise else centred(side) for side in (x, y))
        return cosine_similarity(ridge_prediction(x, y[:half], penalty), y[half:], dim=1).mean()


def error_consistency(correct_a: ArrayLike, correct_b: ArrayLike) -> float:
    """Cohen's κ between two right-or-wrong vectors (Geirhos et al. 2020).

    0 is what independent errors give at these accuracies, and 1 needs equal accuracies.
    """
    a, b = to_numpy(as_tensor(correct_a, "correct_a")), to_numpy(as_tensor(correct_b, "correct_b"))
    if a.ndim != 1 or a.shape != b.shape or not a.size:
        raise ValueError(f"Give one entry per example in both, not shapes {a.shape} and {b.shape}.")
    if not np.isin([a, b], (0, 1)).all():
        raise ValueError("The entries must be true or false. Pass `predictions == labels`.")
    accuracy_a, accuracy_b = a.mean(dtype=float), b.mean(dtype=float)
    expected = accuracy_a * accuracy_b + (1 - accuracy_a) * (1 - accuracy_b)
    if expected == 1:
        warnings.warn("Both are always right, or always wrong, so κ is undefined.", stacklevel=2)
        return math.nan
    return float(((a == b).mean() - expected) / (1 - expected))


def _matched(x: ArrayLike, y: ArrayLike, least: int) -> tuple[Tensor, Tensor]:
    x, y = as_tensor(x, "x"), as_tensor(y, "y")
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise ValueError(
            f"x and y must have one row for each of the same examples, but their shapes are "
            f"{tuple(x.shape)} and {tuple(y.shape)}. Put the example axis first."
        )
    if len(x) < least:
        raise ValueError(f"This similarity needs at least {least} examples, not {len(x)}.")
    dtype = torch.promote_types(floating(x[:0]).dtype, floating(y[:0]).dtype)
    return x.reshape(len(x), -1).to(dtype), y.reshape(len(y), -1).to(dtype)


def floating(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def from_first(x: Tensor) -> Tensor:
    """Rows less the first, so that no big mean swamps the signal and a constant column is 0."""
    x = floating(x)
    return x - x.detach()[0]


def centred(x: Tensor, n_fit: int | None = None) -> Tensor:
    """Rows less their mean, or less that of the first `n_fit`."""
    x = from_first(x)
    return x - x[:n_fit].mean(0)


def z_scores(x: Tensor, n_fit: int) -> Tensor:
    """By the mean and deviation of the first `n_fit` rows."""
    x = centred(x, n_fit)
    deviation = x[:n_fit].norm(dim=0) / (n_fit - 1) ** 0.5  # Unlike std, has a gradient at 0.
    return x / (deviation + 1e-5)


def ridge_prediction(x: Tensor, y_fit: Tensor, penalty: float) -> Tensor:
    """Fit the first rows of x to `y_fit`, and predict from the other rows."""
    x_fit, x_new = x.tensor_split([len(y_fit)])
    if x_fit.shape[1] > len(x_fit):  # The dual form solves the smaller system.
        matrix, values, x_new = row_products(x_fit), y_fit, x_new @ x_fit.T
    else:
        matrix, values = row_products(x_fit.T), x_fit.T @ y_fit
    # On MPS the gradient of a solve is missing in torch 2.9, and wrong in 2.10.
    device = float64_device(x.device)
    ridge = checks.real("penalty", penalty) * torch.eye(len(matrix), dtype=x.dtype, device=device)
    return x_new @ torch.linalg.solve(matrix.to(device) + ridge, values.to(device)).to(x.device)


def _projected(x: Tensor, width: int) -> Tensor:
    """A sparse projection: each column is added to one of `width`, with a random sign."""
    if x.shape[1] <= width:
        return x
    order, signs = _scramble(x.shape[1], x.device)
    mixed = pad(x.index_select(1, order) * signs, (0, -x.shape[1] % width))
    return mixed.unflatten(1, (-1, width)).sum(1)


@lru_cache(maxsize=64)
def _scramble(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    source = generator(0, "projection")
    with torch.inference_mode(False):  # A later call may need them in a backward pass.
        order = torch.randperm(size, generator=source, device=CPU)
        signs = 2 * torch.randint(2, (size,), generator=source, device=CPU) - 1
        return order.to(device), signs.to(device)


def gram(x: Tensor) -> Tensor:
    """The Gram matrix up to a shift of the features, which `doubly_centred` removes."""
    return row_products(from_first(x))


def doubly_centred(grams: Tensor, debiased: bool) -> Tensor:
    """Make rows and columns sum to 0, in place. If debiased, the diagonal is left out, as 0."""
    if not debiased:
        means = grams.mean(-1, keepdim=True)
        means = means - means.mean(-2, keepdim=True) / 2
        return grams.sub_(means).sub_(means.mT)
    n = grams.shape[-1]
    sums = grams.sum(-1, keepdim=True) - grams.diagonal(0, *_MATRIX)[..., None]
    means = sums / (n - 2) - sums.sum(-2, keepdim=True) / (2 * (n - 1) * (n - 2))
    grams.sub_(means).sub_(means.mT).diagonal(0, *_MATRIX).zero_()
    return grams


def _centred_cosines(triangle: bool, x: Tensor) -> Tensor:
    """The cosines between rows, less their mean. With `triangle` the diagonal is left out, as 0."""
    x = rescaled(floating(x))
    lengths = x.norm(dim=1, keepdim=True)
    rows = x / lengths.where(lengths > 0, 1)
    # Cosine − 1 from differences between rows, which is exactly 0 for a constant layer.
    products = row_products(rows - rows[:1])
    halves = (products.diagonal()[:, None] + (lengths == 0)) / 2
    cosines = products - halves - halves.T
    if not triangle:
        return cosines - cosines.mean()
    apart = 1 - torch.eye(len(x), dtype=x.dtype, device=x.device)
    return (cosines - (cosines * apart).sum() / apart.sum()) * apart


def _cosine(k: Tensor, m: Tensor) -> Tensor:
    return (_normalised(k)[0] * _normalised(m)[0]).sum(_MATRIX)


def _normalised(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix over its Frobenius norm, and those norms. A zero matrix is divided by 1."""
    scales = _scales(matrices)
    norms = vector_norm(matrices / scales, dim=_MATRIX, keepdim=True) * scales
    norms = norms.where(norms > 0, 1)
    return matrices / norms, norms


def rescaled(matrices: Tensor) -> Tensor:
    """Largest entry 1, so that powers neither overflow nor vanish."""
    return matrices / _scales(matrices)


def _scales(matrices: Tensor) -> Tensor:
    largest = matrices.detach().abs().amax(_MATRIX, keepdim=True)
    return largest.where(largest > 0, 1)


class Metric(NamedTuple):
    """compare(the target's layers, the guide's layers) has a value for each pair.

    Inside its hook, each of the guide's layers goes through `reduce`, and each of the target's
    through `hold`, which only copies it. Arithmetic that autograd must remember would upset
    activation checkpointing there.
    """

    compare: Callable[[list[Tensor], list[Tensor]], Tensor]
    fewest_examples: int = 2
    reduce: Callable[[Tensor], Tensor] = torch.clone
    hold: Callable[[Tensor], Tensor] = torch.clone


def _cka_of_pairs(debiased: bool, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    units, _ = _normalised(doubly_centred(torch.stack(theirs), debiased))
    distinct = {id(x): x for x in ours}  # A target layer may be in several pairs.
    owners = [list(distinct).index(id(x)) for x in ours]
    return _Alignments.apply(units.to(ours[0]), debiased, owners, *distinct.values())


class _Alignments(torch.autograd.Function):
    """c = ⟨K, U⟩ / ‖K‖ for each pair, with dc/dX = 2 (U − c K / ‖K‖) X / ‖K‖: one product."""

    @staticmethod
    def forward(ctx: Any, units: Tensor, debiased: bool, owners: list[int], *ours: Tensor) -> Any:
        ctx.debiased, ctx.owners = debiased, owners
        values, k, norms = _Alignments.parts(ctx, units, ours)
        ctx.save_for_backward(values, k, norms, units, *ours)
        return values.flatten().clone()

    @staticmethod
    def parts(ctx: Any, units: Tensor, ours: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        products = [row_products(x) for x in ours]
        stack = torch.stack([products[i] for i in ctx.owners])
        k, norms = _normalised(doubly_centred(stack, ctx.debiased))
        return (k * units).sum(_MATRIX, keepdim=True), k, norms

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, k, norms, units, *ours = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs them as functions of the rows.
            values, k, norms = _Alignments.parts(ctx, units, ours)
        weights = torch.addcmul(units, values, k, value=-1) * (2 * gradient[:, None, None] / norms)
        merged: dict[int, Tensor] = {}
        for i, weight in zip(ctx.owners, weights, strict=True):
            merged[i] = merged[i] + weight if i in merged else weight
        with full_precision(units.device):
            return None, None, None, *(merged[i] @ x for i, x in enumerate(ours))


def _rsa_of_pairs(triangle: bool, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    k = torch.stack([_centred_cosines(triangle, x) for x in ours])
    return _cosine(k, torch.stack(theirs).to(k))


def _pair_by_pair(function: Similarity, ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    values = [function(a, b.to(a)) for a, b in zip(ours, theirs, strict=True)]
    if not all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
        raise ValueError("metric(target rows, guide rows) must return one number, as a tensor.")
    if any(a.requires_grad for a in ours) and not any(value.requires_grad for value in values):
        raise ValueError("metric returns a value without a gradient. Write it in torch alone.")
    return torch.stack([value.reshape(()) for value in values])


_NAMED = {
    "cka": Metric(partial(_cka_of_pairs, False), 2, gram, from_first),
    "debiased_cka": Metric(partial(_cka_of_pairs, True), 4, gram, from_first),
    "rsa": Metric(partial(_rsa_of_pairs, False), 2, partial(_centred_cosines, False)),
    "ridge": Metric(partial(_pair_by_pair, ridge_similarity), 4),
    "triangle_rsa": Metric(partial(_rsa_of_pairs, True), 3, partial(_centred_cosines, True)),
}
METRICS = list(_NAMED)


def as_metric(metric: str | Similarity) -> Metric:
    if callable(metric):
        return Metric(partial(_pair_by_pair, metric))
    return _NAMED[checks.one_of("metric", metric, METRICS)]
