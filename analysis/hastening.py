"""Ways to a quicker training step, for networks made of known layers only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from analysis import probing

# Their layers use every weight at every step, and take any memory layout.
_KNOWN = ("torch.nn.modules.", "analysis.")
_MOST_WEIGHTS = 2**22  # Beyond this the arithmetic is all that counts.


def is_known(model: nn.Module) -> bool:
    return all(
        type(module).__module__.startswith(_KNOWN)
        and not isinstance(module, LazyModuleMixin)
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        for module in model.modules()
    )


class Weights:
    """What the optimiser updates. In a small network its time goes on the number of tensors, so
    there the weights become views of one tensor, and their gradients of another."""

    def __init__(self, model: nn.Module, *, entry_by_entry: bool = True) -> None:
        self.tensors = own = [*model.parameters()]
        self._views: list[tuple[nn.Parameter, Tensor, Tensor]] = []
        if not (entry_by_entry and is_known(model)):
            return
        sizes, kinds = [w.numel() for w in own], {(w.dtype, w.device.type) for w in own}
        is_small = kinds in [{(t, "cpu")} for t in (torch.float32, torch.float64)]
        is_small = is_small and sum(sizes) <= _MOST_WEIGHTS
        are_plain = all(w.requires_grad and w.is_contiguous() for w in own)
        if is_small and are_plain:
            whole = nn.Parameter(torch.cat([w.detach().flatten() for w in own]))
            whole.grad, self.tensors = torch.zeros_like(whole), [whole]
            parts = zip(own, whole.detach().split(sizes), whole.grad.split(sizes), strict=True)
            self._views = [(w, value.view_as(w), slope.view_as(w)) for w, value, slope in parts]

    def forget_gradients(self) -> None:
        for tensor in self.tensors:
            tensor.grad = tensor.grad.zero_() if self._views and tensor.grad is not None else None

    @contextmanager
    def joined(self) -> Iterator[None]:
        self._join()
        try:
            yield
        finally:
            self._part()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For code that may copy, save or change the model."""
        self._part()
        try:
            yield
        finally:
            self._join()

    def _join(self) -> None:
        for weight, value, slope in self._views:
            weight.data, weight.grad = value.copy_(weight.detach()), slope

    def _part(self) -> None:
        for weight, value, slope in self._views:
            weight.data, weight.grad = value.clone(), slope.clone()


def still_modules(model: nn.Module) -> list[nn.Module] | None:
    """All of them, if in evaluation mode none writes or draws, and so none needs borrowing."""
    modules = [*model.modules()]
    writes = any(getattr(module, "max_norm", None) for module in modules)
    draws = any("Fractional" in type(module).__name__ for module in modules)
    return modules if is_known(model) and not (writes or draws) else None


@contextmanager
def evaluating(modules: list[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    try:
        for module in training:
            vars(module)["training"] = False
        with torch.no_grad(), probing.eager():
            yield
    finally:
        for module in training:
            vars(module)["training"] = True


def wants_channels_last(model: nn.Module) -> bool:
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    return convolves and is_known(model) and all(w.is_cpu for w in model.parameters())


def channels_last(x: Any) -> Any:
    is_image = isinstance(x, Tensor) and x.ndim == 4
    return x.clone(memory_format=torch.channels_last) if is_image else x
