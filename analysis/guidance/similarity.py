"""Differentiable similarities between two representations of the same examples.

Each takes (example, ...) tensors, flattens the other axes, and works in float32 or better.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from analysis import checks
from analysis.probing import as_tensor

_TINY = 1e-12


def cka(x: Any, y: Any, *, debiased: bool = False) -> Tensor:
    """Linear CKA: ⟨K, L⟩ / (‖K‖ ‖L‖) for centred Gram matrices (Kornblith et al. 2019).

    Unrelated data of width d scores about d / (d + n) unless debiased. A constant side gives 0.
    """
    x, y = _matched(x, y, least=4 if debiased else 2)
    if not debiased and 2 * max(x.shape[1], y.shape[1]) < len(x):
        with _own_precision(x):  # The same ratio from feature × feature matrices, here smaller.
            x, y = _rescaled(centred(x)), _rescaled(centred(y))
            norms = (x.T @ x).norm() * (y.T @ y).norm()
            return (x.T @ y).square().sum() / norms.clamp(min=_TINY)
    return (cka_signature(x, debiased) * cka_signature(y, debiased)).sum()


def rsa(x: Any, y: Any) -> Tensor:
    """Pearson correlation of the two cosine-similarity matrices, diagonal included.

    This is the form used for guidance. Textbook RSA takes one triangle and gives another value.
    """
    x, y = _matched(x, y, least=2)
    return (rsa_signature(x) * rsa_signature(y)).sum()


def ridge_similarity(x: Any, y: Any, *, penalty: float = 100.0) -> Tensor:
    """The mean cosine between y and its ridge prediction from x. Not symmetric.

    The first half of the examples fits the z-scores and the map, and the second half is scored.
    """
    x, y = _matched(x, y, least=4)
    half = len(x) // 2
    with _own_precision(x):
        (x_fit, x_new), (y_fit, y_new) = (_z_scores(side, half) for side in (x, y))
        ridge = checks.real("penalty", penalty) * torch.eye(
            min(x_fit.shape), dtype=x.dtype, device=x.device
        )
        if x.shape[1] > half:  # The dual form solves the smaller system.
            predicted = x_new @ x_fit.T @ torch.linalg.solve(x_fit @ x_fit.T + ridge, y_fit)
        else:
            predicted = x_new @ torch.linalg.solve(x_fit.T @ x_fit + ridge, x_fit.T @ y_fit)
        return cosine_similarity(predicted, y_new, dim=1).mean()


def cka_signature(x: Tensor, debiased: bool = False) -> Tensor:
    return _unit(gram(_rescaled(centred(x)), debiased))


def rsa_signature(x: Tensor) -> Tensor:
    with _own_precision(x):
        x = _rescaled(_floating(x))
        lengths = x.norm(dim=1, keepdim=True)
        rows = x / lengths.where(lengths > 0, 1)
        # Cosine − 1 from differences between rows, which is exactly 0 for a constant layer.
        offsets = rows - rows[:1]
        products = offsets @ offsets.T
        halves = (products.diagonal()[:, None] + (lengths == 0)) / 2
        cosines = products - halves - halves.T
        return _unit(cosines - cosines.mean())


# Metrics that are the inner product of two unit-norm (example, example) matrices, one per side.
SIGNATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "cka": cka_signature,
    "debiased_cka": partial(cka_signature, debiased=True),
    "rsa": rsa_signature,
}


def centred(x: Tensor) -> Tensor:
    """Columns with mean 0. Centring the Gram matrix would lose a small signal on a big mean."""
    x = _floating(x)
    x = x - x[:1].detach()  # Makes a constant column exactly 0.
    return x - x.mean(0)


def gram(x: Tensor, debiased: bool) -> Tensor:
    """The Gram matrix of centred features, or if debiased its U-centred form."""
    with _own_precision(x):
        products = x @ x.T
    if not debiased:
        return products
    n = len(x)
    off_diagonal = 1 - torch.eye(n, dtype=x.dtype, device=x.device)
    sums = (products * off_diagonal).sum(1)
    means = sums / (n - 2) - sums.sum() / (2 * (n - 1) * (n - 2))
    return (products - means - means[:, None]) * off_diagonal


def _matched(x: Any, y: Any, least: int) -> tuple[Tensor, Tensor]:
    x, y = as_tensor(x, "x"), as_tensor(y, "y")
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise ValueError(
            f"x and y must have one row for each of the same examples, but their shapes are "
            f"{tuple(x.shape)} and {tuple(y.shape)}. Put the example axis first."
        )
    if len(x) < least:
        raise ValueError(f"This similarity needs at least {least} examples, not {len(x)}.")
    dtype = torch.promote_types(_floating(x[:0]).dtype, _floating(y[:0]).dtype)
    return x.reshape(len(x), -1).to(dtype), y.reshape(len(y), -1).to(dtype)


def _floating(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _own_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Under autocast a Gram matrix overflows, and the similarity silently becomes 0."""
    kind = x.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if casting else nullcontext()


def _rescaled(x: Tensor) -> Tensor:
    """Largest entry 1, so that fourth powers neither overflow nor vanish."""
    largest = x.detach().abs().amax()
    return x / largest.where(largest > 0, 1)


def _unit(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp(min=_TINY)


def _z_scores(x: Tensor, half: int) -> tuple[Tensor, Tensor]:
    x = x - x[:1].detach()
    x = x - x[:half].mean(0)
    deviation = x[:half].norm(dim=0) / (half - 1) ** 0.5  # Unlike std, has a gradient at 0.
    x = x / (deviation + 1e-5)
    return x[:half], x[half:]
