"""Matrix products that keep their precision under autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def row_products(x: Tensor) -> Tensor:
    """x xᵀ. On a CPU a large one is faster in strips that stop at the diagonal."""
    n = len(x)
    with own_precision(x):
        if n < 64 or x.shape[1] < max(512, 2**18 / n) or not x.is_cpu:
            return x @ x.T
        products, rows = x.new_empty(n, n), min(n // 2, 64)
        for start in range(0, n, rows):
            end = start + rows
            strip = x[start:end] @ x[:end].T
            products[start:end, :end], products[:start, start:end] = strip, strip[:, :start].T
        return products


def own_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Under autocast a Gram matrix overflows, and the similarity silently becomes 0."""
    kind = x.device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if casting else nullcontext()
