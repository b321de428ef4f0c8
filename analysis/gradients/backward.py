"""Mean gradients over data, and their inner products in float64."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis import probing
from analysis.progress import progress
from analysis.runtime import to_float64, to_numpy
from analysis.training import Loss

Gradient = dict[str, Tensor]  # By parameter name.

_CAST_SIZE = 2**16  # Entries cast to float64 at a time on a CPU, to stay in its cache.


def mean_gradient(
    model: nn.Module, loss: Loss | None, data: Any, batch_size: int, task: Any = None
) -> tuple[Gradient, Tensor]:
    """The gradient of the mean loss over all targets, and that loss. The model is borrowed."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("Every parameter is frozen. Set requires_grad on those being trained.")
    means: list[Tensor] = []
    total, scoring = 0.0, probing.Scoring(model, loss, task)
    for batch in progress(probing.batches(data, batch_size, model), "gradient"):
        x, y = probing.mapped(Tensor.detach, probing.placed(batch, model))
        value = scoring.loss(x, output := probing.call(model, x), y)
        scoring.require_same_kind(y)
        if not (n := float(scoring.weight(x, output, y))):
            continue
        if not value.requires_grad:
            raise ValueError("The loss has no gradient. Look for detach, no_grad or argmax in it.")
        slopes = torch.autograd.grad(value, [*trainable.values()], materialize_grads=True)
        latest = [
            *(slope.to_dense() if slope.is_sparse else slope for slope in slopes),
            value.detach(),
        ]
        total += n
        means = [m.lerp(now, n / total) for m, now in zip(means, latest, strict=False)] or latest
    if not means:
        raise ValueError("Every label is padding or −100, so there is no loss. Check the labels.")
    return dict(zip(trainable, means, strict=False)), means[-1]


def layer_products(
    left: Sequence[Mapping[str, Tensor]], right: Sequence[Mapping[str, Tensor]] | None = None
) -> tuple[list[str], np.ndarray]:
    """The layers, and products[layer, i, j] = left[i] · right[j]. `right` defaults to `left`.

    In float32, their rounding can turn a gap negative.
    """
    sums: dict[str, Tensor] = {}
    for name, first in left[0].items():
        columns = [_real_parts(vectors[name]) for vectors in [*left, *(right or [])]]
        size = _CAST_SIZE if first.is_cpu else 2**24
        layer = name.partition("parametrizations.")[0].rpartition(".")[0]
        chunks: Iterable[Any] = [columns]
        if first.numel() > size:
            chunks = zip(*(column.split(size) for column in columns), strict=True)
        for chunk in chunks:
            rows = to_float64(torch.stack(chunk))
            gram = rows @ rows.T if right is None else rows[: len(left)] @ rows[len(left) :].T
            sums[layer] = sums[layer] + gram if layer in sums else gram
    device = next(iter(sums.values())).device
    products = to_numpy(torch.stack([gram.to(device) for gram in sums.values()]))
    if not np.isfinite(products).all():
        raise ValueError("A gradient holds NaN or infinity. Check the data, or lower the rate.")
    return list(sums), products


def _real_parts(gradient: Tensor) -> Tensor:
    """A complex weight is two real ones."""
    is_complex = gradient.is_complex()
    return (torch.view_as_real(gradient.resolve_conj()) if is_complex else gradient).reshape(-1)
