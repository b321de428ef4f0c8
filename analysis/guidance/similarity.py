"""Differentiable similarities between two representations of the same examples."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import cosine_similarity, pad

from analysis import checks
from analysis.probing import as_tensor
from analysis.products import own_precision, row_products
from analysis.runtime import CPU, float64_device, generator, to_numpy

_TINY = 1e-12


def cka(x: Any, y: Any, *, debiased: bool = False) -> Tensor:
    """Linear CKA: ⟨K, L⟩ / (‖K‖ ‖L‖) for centred Gram matrices (Kornblith et al. 2019).

    Unrelated data of width d scores about d / (d + n) unless debiased. A constant side gives 0.
    """
    x, y = (rescaled(from_first(side)) for side in _matched(x, y, least=4 if debiased else 2))
    if not debiased and 2 * max(x.shape[1], y.shape[1]) < len(x):
        with own_precision(x):  # The same ratio from feature × feature matrices, here smaller.
            x, y = x - x.mean(0), y - y.mean(0)
            norms = (x.T @ x).norm() * (y.T @ y).norm()
            return (x.T @ y).square().sum() / norms.clamp(min=_TINY)
    k, m = (unit(doubly_centred(row_products(s), debiased)) for s in (x, y))
    return (k * m).sum()


def rsa(x: Any, y: Any, *, triangle: bool = False) -> Tensor:
    """Pearson correlation of the two cosine-similarity matrices.

    The paper takes one `triangle` (App. J.1). Its code takes all entries, and then the diagonal
    makes unrelated data of width d score about d / (d + n).
    """
    sides = _matched(x, y, least=3 if triangle else 2)
    k, m = (unit(centred_cosines(side, triangle)) for side in sides)
    return (k * m).sum()


def ridge_similarity(
    x: Any,
    y: Any,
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
    with own_precision(x):
        if distortion is not None:
            error = checks.real("distortion", distortion, 0, 1)
            width = int(4 * math.log(len(x)) / (error**2 / 2 - error**3 / 3))
            x, y = (_projected(from_first(side), width) for side in (x, y))
        split = z_scores if standardise else _centred
        (x_fit, x_new), (y_fit, y_new) = split(x, half), split(y, half)
        predicted = ridge_prediction(x_fit, y_fit, x_new, penalty)
        return cosine_similarity(predicted, y_new, dim=1).mean()


def ridge_prediction(x_fit: Tensor, y_fit: Tensor, x_new: Tensor, penalty: float) -> Tensor:
    identity = torch.eye(min(x_fit.shape), dtype=x_fit.dtype, device=x_fit.device)
    ridge = checks.real("penalty", penalty) * identity
    if x_fit.shape[1] > len(x_fit):  # The dual form solves the smaller system.
        return x_new @ x_fit.T @ _solved(x_fit @ x_fit.T + ridge, y_fit)
    return x_new @ _solved(x_fit.T @ x_fit + ridge, x_fit.T @ y_fit)


def _solved(matrix: Tensor, values: Tensor) -> Tensor:
    # On MPS the gradient of a solve is missing in torch 2.9, and wrong in 2.10.
    device = float64_device(matrix.device)
    return torch.linalg.solve(matrix.to(device), values.to(device)).to(matrix.device)


def z_scores(x: Tensor, n_fit: int) -> tuple[Tensor, Tensor]:
    """The first `n_fit` rows and the rest, by the mean and deviation of the first."""
    x = from_first(x)
    x = x - x[:n_fit].mean(0)
    deviation = x[:n_fit].norm(dim=0) / (n_fit - 1) ** 0.5  # Unlike std, has a gradient at 0.
    x = x / (deviation + 1e-5)
    return x[:n_fit], x[n_fit:]


def _centred(x: Tensor, n_fit: int) -> tuple[Tensor, Tensor]:
    x = from_first(x)
    x = x - x.mean(0)
    return x[:n_fit], x[n_fit:]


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


def _matched(x: Any, y: Any, least: int) -> tuple[Tensor, Tensor]:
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


def error_consistency(correct_a: Any, correct_b: Any) -> float:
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


Similarity = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Metric:
    """compare(ours, gather(theirs)) has a value for each pair.

    Inside its hook, each of the target's layers goes through `hold`, which copies it, and each of
    the guide's through `reduce`. Arithmetic that autograd must remember would upset activation
    checkpointing there. What `gather` gives can be cached.
    """

    compare: Callable[[Sequence[Tensor], Any], Tensor]
    hold: Callable[[Tensor], Tensor] = torch.clone
    reduce: Callable[[Tensor], Tensor] = torch.clone
    gather: Callable[[list[Tensor]], Any] = list
    fewest_examples: int = 2


class _Alignments(torch.autograd.Function):
    """c = ⟨K, U⟩ / ‖K‖ for each pair, with dc/dX = 2 (U − c K / ‖K‖) X / ‖K‖: one product."""

    @staticmethod
    def forward(ctx: Any, theirs: Tensor, debiased: bool, owners: list[int], *ours: Tensor) -> Any:
        ctx.debiased, ctx.owners = debiased, owners
        parts = _Alignments.parts(ctx, theirs, ours)
        ctx.save_for_backward(*parts, theirs, *ours)
        return parts[0].flatten().clone()

    @staticmethod
    def parts(ctx: Any, theirs: Tensor, ours: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        products = [row_products(x) for x in ours]
        stack = torch.stack([products[i] for i in ctx.owners])
        k, norms = normalised(doubly_centred(stack, ctx.debiased))
        return (k * theirs).sum((1, 2), keepdim=True), k, norms

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, k, norms, theirs, *ours = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs them as functions of the rows.
            values, k, norms = _Alignments.parts(ctx, theirs, ours)
        weights = torch.addcmul(theirs, values, k, value=-1) * (2 * gradient[:, None, None] / norms)
        merged: dict[int, Tensor] = {}
        for i, weight in zip(ctx.owners, weights, strict=True):
            merged[i] = merged[i] + weight if i in merged else weight
        with own_precision(theirs):
            return None, None, None, *(merged[i] @ x for i, x in enumerate(ours))


def _cka(*, debiased: bool) -> Metric:
    compare, gather = partial(_alignments, debiased), partial(_centred_units, debiased)
    return Metric(compare, from_first, gram, gather, 4 if debiased else 2)


def _alignments(debiased: bool, ours: Sequence[Tensor], theirs: Tensor) -> Tensor:
    distinct = {id(x): x for x in ours}  # A target layer may be in several pairs.
    owners = [list(distinct).index(id(x)) for x in ours]
    return _Alignments.apply(theirs.to(ours[0]), debiased, owners, *distinct.values())


def _centred_units(debiased: bool, matrices: list[Tensor]) -> Tensor:
    return unit(doubly_centred(torch.stack(matrices), debiased))


def _stacked_units(matrices: list[Tensor]) -> Tensor:
    return unit(torch.stack(matrices))


def _rsa(*, triangle: bool) -> Metric:
    cosines = partial(centred_cosines, triangle=triangle)
    compare = partial(_correlations, cosines)
    return Metric(compare, torch.clone, cosines, _stacked_units, 3 if triangle else 2)


def _correlations(cosines: Callable[..., Tensor], ours: Sequence[Tensor], theirs: Tensor) -> Tensor:
    k = _stacked_units([cosines(x) for x in ours])
    return (k * theirs.to(k)).sum((1, 2))


def _pair_by_pair(function: Similarity, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor:
    values = [function(a, b.to(a)) for a, b in zip(ours, theirs, strict=True)]
    if not all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
        raise ValueError("metric(target rows, guide rows) must return one number, as a tensor.")
    if any(a.requires_grad for a in ours) and not any(value.requires_grad for value in values):
        raise ValueError("metric returns a value without a gradient. Write it in torch alone.")
    return torch.stack([value.reshape(()) for value in values])


_MATRIX = (-2, -1)


def gram(x: Tensor) -> Tensor:
    """The Gram matrix up to a shift of the features, which `doubly_centred` removes."""
    return row_products(from_first(x))


def from_first(x: Tensor) -> Tensor:
    """Rows less the first, so that no big mean swamps the signal and a constant column is 0."""
    x = floating(x)
    return x - x.detach()[0]


def doubly_centred(grams: Tensor, debiased: bool, *, in_place: bool = False) -> Tensor:
    """Rows and columns that sum to 0, for one matrix or a stack. If debiased, without diagonal."""
    n, less = grams.shape[-1], grams.sub_ if in_place else grams.sub
    if not debiased:
        means = grams.mean(-1, keepdim=True)
        means = means - means.mean(-2, keepdim=True) / 2
        return less(means).sub_(means.mT)
    sums = grams.sum(-1, keepdim=True) - grams.diagonal(0, *_MATRIX)[..., None]
    means = sums / (n - 2) - sums.sum(-2, keepdim=True) / (2 * (n - 1) * (n - 2))
    centred = less(means).sub_(means.mT)
    centred.diagonal(0, *_MATRIX).zero_()
    return centred


def centred_cosines(x: Tensor, triangle: bool = False) -> Tensor:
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


def normalised(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix over its Frobenius norm, and those norms. A zero matrix is divided by 1."""
    scales = _scales(matrices)
    norms = vector_norm(matrices / scales, dim=_MATRIX, keepdim=True) * scales
    norms = norms.where(norms > 0, 1)
    return matrices / norms, norms


def unit(matrices: Tensor) -> Tensor:
    return normalised(matrices)[0]


def rescaled(matrices: Tensor) -> Tensor:
    """Largest entry 1, so that powers neither overflow nor vanish."""
    return matrices / _scales(matrices)


def floating(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def _scales(matrices: Tensor) -> Tensor:
    largest = matrices.detach().abs().amax(_MATRIX, keepdim=True)
    return largest.where(largest > 0, 1)


_NAMED = {
    "cka": _cka(debiased=False),
    "debiased_cka": _cka(debiased=True),
    "rsa": _rsa(triangle=False),
    "ridge": Metric(partial(_pair_by_pair, ridge_similarity), fewest_examples=4),
    "triangle_rsa": _rsa(triangle=True),
}
METRICS = list(_NAMED)


def resolve(metric: str | Similarity) -> Metric:
    if callable(metric):
        return Metric(partial(_pair_by_pair, metric))
    return _NAMED[checks.one_of("metric", metric, METRICS)]
