"""Differentiable similarities between two representations of the same examples.

Each takes (example, ...) tensors, flattens the other axes, and works in float32 or better.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from analysis import checks
from analysis.guidance import grams
from analysis.probing import as_tensor
from analysis.products import own_precision, row_products
from analysis.runtime import CPU, float64_device, generator

_TINY = 1e-12


def cka(x: Any, y: Any, *, debiased: bool = False) -> Tensor:
    """Linear CKA: ⟨K, L⟩ / (‖K‖ ‖L‖) for centred Gram matrices (Kornblith et al. 2019).

    Unrelated data of width d scores about d / (d + n) unless debiased. A constant side gives 0.
    """
    x, y = (
        grams.rescaled(grams.from_first(side))
        for side in _matched(x, y, least=4 if debiased else 2)
    )
    if not debiased and 2 * max(x.shape[1], y.shape[1]) < len(x):
        with own_precision(x):  # The same ratio from feature × feature matrices, here smaller.
            x, y = x - x.mean(0), y - y.mean(0)
            norms = (x.T @ x).norm() * (y.T @ y).norm()
            return (x.T @ y).square().sum() / norms.clamp(min=_TINY)
    k, m = (grams.unit(grams.doubly_centred(row_products(s), debiased)) for s in (x, y))
    return (k * m).sum()


def rsa(x: Any, y: Any, *, triangle: bool = False) -> Tensor:
    """Pearson correlation of the two cosine-similarity matrices.

    The paper takes one `triangle` (App. J.1). Its code takes all entries, and then the diagonal
    makes unrelated data of width d score about d / (d + n).
    """
    sides = _matched(x, y, least=3 if triangle else 2)
    k, m = (grams.unit(grams.centred_cosines(side, triangle)) for side in sides)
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
            x, y = (_projected(grams.from_first(side), width) for side in (x, y))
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
    x = grams.from_first(x)
    x = x - x[:n_fit].mean(0)
    deviation = x[:n_fit].norm(dim=0) / (n_fit - 1) ** 0.5  # Unlike std, has a gradient at 0.
    x = x / (deviation + 1e-5)
    return x[:n_fit], x[n_fit:]


def _centred(x: Tensor, n_fit: int) -> tuple[Tensor, Tensor]:
    x = grams.from_first(x)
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
    dtype = torch.promote_types(grams.floating(x[:0]).dtype, grams.floating(y[:0]).dtype)
    return x.reshape(len(x), -1).to(dtype), y.reshape(len(y), -1).to(dtype)
