"""Run several models of one architecture in a single forward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from analysis import probing
from analysis.probing import torch_internals

BATCH_NORM_MODES = ("eval", "train")


@dataclass(frozen=True)
class Stack:
    """Models that are called together. The gradient of a sum over them keeps them apart."""

    size: int
    dtype: torch.dtype
    parameters: Sequence[Tensor]  # The trainable ones.
    call: Callable[[Tensor], Tensor]  # (model, example, *input) -> (model, example, output)


def borrowed(
    model: nn.Module, batch_norm: str, device: torch.device | None = None
) -> AbstractContextManager[nn.Module]:
    return probing.borrowed(model, grad=True, device=device, batch_statistics=batch_norm == "train")


def alone(model: nn.Module, *others: Any) -> Stack:
    """A stack of one borrowed model, called as it is, with any `others` as further arguments."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    dtype = probing.placement(model)[1]
    return Stack(
        1, dtype, trainable, lambda x: _as_rows(model(x[0].clone(), *others), len(x[0]))[None]
    )


class Shelf:
    """Room for the tensors of `capacity` models like a template.

    Copying them in lets each model be freed at once, which keeps building the next one cheap.
    """

    def __init__(self, template: nn.Module, capacity: int) -> None:
        self.template, self.capacity, self.count = template, capacity, 0
        self._layout, tensors = contents(template)
        self._stacked = {name: t.new_empty(capacity, *t.shape) for name, t in tensors.items()}
        self._slots = [[t[i] for t in self._stacked.values()] for i in range(capacity)]

    def add(self, model: nn.Module) -> bool:
        """False, and nothing is added, if the model is built differently from the template."""
        layout, tensors = contents(model)
        if layout != self._layout:
            return False
        with torch.no_grad():
            for slot, tensor in zip(self.next_slots(), tensors.values(), strict=True):
                slot.copy_(tensor)
        return True

    def next_slots(self) -> list[Tensor]:
        """The tensors of one more model, to be filled."""
        self.count += 1
        return self._slots[self.count - 1]

    def take(self, trainable: bool) -> Stack:
        """Empty the shelf into a stack. It lasts until the next `add`; borrow the template."""
        count, self.count = self.count, 0
        tensors = {
            name: self._stacked[name][:count].to(like.device, like.dtype).detach()
            for name, like in contents(self.template)[1].items()
        }
        names = [n for n, p in self.template.named_parameters() if p.requires_grad and trainable]

        def call(own: dict[str, Tensor], x: Tensor) -> Tensor:
            return _as_rows(functional_call(self.template, own, (x.clone(),)), len(x))

        parameters = [tensors[name].requires_grad_() for name in names]
        dtype = probing.placement(self.template)[1]
        return Stack(count, dtype, parameters, lambda x: vmap(call)(tensors, x))


def _as_rows(output: Any, n_examples: int) -> Tensor:
    return probing.main_tensor(output).reshape(n_examples, -1)


def contents(model: nn.Module) -> tuple[list[Any], dict[str, Tensor]]:
    """What must be equal for models to share one forward pass, and what may differ."""
    layout: list[Any] = []
    tensors: dict[int, tuple[str, Tensor]] = {}  # By identity, so that a tied one counts once.
    for prefix, module in model.named_modules():  # One walk: three would cost a fifth of the time.
        layout.append(type(module))
        parameters, buffers = torch_internals.tensor_tables(module)
        for name, tensor in chain(parameters.items(), buffers.items()):
            if tensor is not None:
                tensors.setdefault(id(tensor), (f"{prefix}.{name}" if prefix else name, tensor))
                layout += name, tensor.shape, tensor.requires_grad
    return layout, dict(tensors.values())
