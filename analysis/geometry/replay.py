"""Get a factory's next weights, bit for bit, by repeating its random draws without building."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis.geometry.stacks import contents
from analysis.probing.torch_internals import DispatchMode, tree_leaves

_aten = torch.ops.aten
_DRAWS: dict[Any, Callable[..., Tensor]] = {
    _aten.uniform_.default: Tensor.uniform_,
    _aten.normal_.default: Tensor.normal_,
    _aten.randn.default: Tensor.normal_,
}
_FILLS = {_aten.zero_.default, _aten.fill_.Scalar}


class Recorder(DispatchMode):
    """Notes the draws made within it. They are `plain` if nothing is computed from any of them."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[tuple[Callable[..., Tensor], Sequence[float], Tensor]] = []
        self.drawn: set[int] = set()  # The addresses that still hold a draw.
        self.plain = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _DRAWS and result.is_cpu:
            self.draws.append((_DRAWS[func], args[1:], result))
            self.drawn.add(result.data_ptr())
        elif func in _FILLS:
            self.drawn.discard(result.data_ptr())
        elif func is not _aten.detach.default:
            given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
            reads = any(t.layout != torch.strided or t.data_ptr() in self.drawn for t in given)
            self.plain &= not reads and torch.Tag.nondeterministic_seeded not in func.tags
        return result


class Replay:
    """The recorded draws behind a model, each of whose tensors is one of them or a constant."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self._layout, named = contents(model)
        tensors = [tensor.detach() for tensor in named.values()]
        places = {tensor.data_ptr(): i for i, tensor in enumerate(tensors)}
        self._spare = [tensor.new_empty(tensor.shape) for tensor in tensors]
        # A layer that was thrown away has no place, but its draws still move the generator.
        self._draws = [
            (draw, law, places.get(target.data_ptr()), torch.empty_like(target))
            for draw, law, target in recorder.draws
        ]
        self._constants = [
            (i, t.clone()) for i, t in enumerate(tensors) if t.data_ptr() not in recorder.drawn
        ]

    def draw_into(self, tensors: Sequence[Tensor]) -> None:
        for draw, law, place, discarded in self._draws:
            draw(discarded if place is None else tensors[place], *law)
        for place, constant in self._constants:
            tensors[place].copy_(constant)

    def checked(self, make_model: Callable[[], nn.Module]) -> tuple[nn.Module, bool]:
        """The factory's next model, and whether a replay gives it and leaves the same state."""
        before = torch.get_rng_state()
        self.draw_into(self._spare)
        expected = _generators()
        torch.set_rng_state(before)
        layout, tensors = contents(model := make_model())
        is_same = layout == self._layout and _generators() == expected
        return model, is_same and all(map(torch.equal, tensors.values(), self._spare))


def _generators() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()  # noqa: NPY002
    own = torch.get_rng_state().numpy().tobytes()
    return own, random.getstate(), np.asarray(keys).tobytes(), position
