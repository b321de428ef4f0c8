"""Matrix products that keep their precision under autocast and TF32."""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

_BACKENDS: Any = torch.backends
_KERNELS = {
    "cuda": (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    "cpu": (_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
}


def row_products(x: Tensor) -> Tensor:
    """x xᵀ. On a CPU a large one is faster in strips that stop at the diagonal."""
    n = len(x)
    with full_precision(x.device):
        if n < 64 or x.shape[1] < max(512, 2**18 / n) or not x.is_cpu:
            return x @ x.T
        products, rows = x.new_empty(n, n), min(n // 2, 64)
        for start in range(0, n, rows):
            end = start + rows
            strip = x[start:end] @ x[:end].T
            products[start:end, :end], products[:start, start:end] = strip, strip[:, :start].T
        return products


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """For a `with` block: no autocast, in which a Gram matrix overflows, and no TF32."""
    kind = device.type
    casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    rounding = [k for k in _KERNELS.get(kind, ()) if k.fp32_precision not in ("none", "ieee")]
    if not casting and not rounding:  # A guided step asks once for each layer.
        return nullcontext()
    stack = ExitStack()
    if casting:
        stack.enter_context(torch.autocast(kind, enabled=False))
    if rounding:
        _set_ieee(stack)
    return stack


def _set_ieee(stack: ExitStack) -> None:
    """Torch has older and newer switches, and reading an older one raises while they disagree."""
    kernels = [*_KERNELS["cuda"], *_KERNELS["cpu"]]
    for kernel in kernels:
        stack.callback(_restore, kernel, kernel.fp32_precision)
    with suppress(RuntimeError):  # The caller may have set only the newer ones.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
        _BACKENDS.cudnn.allow_tf32 = False
    for kernel in kernels:
        kernel.fp32_precision = "ieee"


def _restore(kernel: Any, precision: str) -> None:
    for value in ("none", precision):  # One that followed the global switch goes on following it.
        if kernel.fp32_precision != precision:
            kernel.fp32_precision = value
