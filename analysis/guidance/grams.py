"""(example, example) matrices of (example, feature) rows, accurate in float32 at any scale."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from analysis.products import row_products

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
