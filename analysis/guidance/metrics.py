"""The similarities in the form that Guidance needs: all pairs of layers at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from analysis import checks
from analysis.guidance import grams
from analysis.guidance.similarity import ridge_similarity
from analysis.products import own_precision, row_products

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
        k, norms = grams.normalised(grams.doubly_centred(stack, ctx.debiased))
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
    return Metric(compare, grams.from_first, grams.gram, gather, 4 if debiased else 2)


def _alignments(debiased: bool, ours: Sequence[Tensor], theirs: Tensor) -> Tensor:
    distinct = {id(x): x for x in ours}  # A target layer may be in several pairs.
    owners = [list(distinct).index(id(x)) for x in ours]
    return _Alignments.apply(theirs.to(ours[0]), debiased, owners, *distinct.values())


def _centred_units(debiased: bool, matrices: list[Tensor]) -> Tensor:
    return grams.unit(grams.doubly_centred(torch.stack(matrices), debiased))


def _stacked_units(matrices: list[Tensor]) -> Tensor:
    return grams.unit(torch.stack(matrices))


def _rsa(*, triangle: bool) -> Metric:
    cosines = partial(grams.centred_cosines, triangle=triangle)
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
