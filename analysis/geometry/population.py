"""Draw many models from a factory, and run several at once where that gives the same answer."""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis import checks, probing
from analysis.models.weights import refuse_repeat
from analysis.probing import torch_internals
from analysis.probing.torch_internals import DispatchMode, tree_leaves
from analysis.progress import progress
from analysis.runtime import chunk_elements, derive_seed, gaussian, generator, seeded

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


Factory = Callable[[], nn.Module]

LARGEST_STACK = 64
_ON_TRIAL = 8  # The first models run alone, and their stack must give the same outputs.


def _from_layer(
    make_model: Factory, at: str, shape: tuple[int, ...]
) -> tuple[Factory, tuple[int, ...]]:
    """A factory of the models from that layer on, and the shape that those take."""
    first = probing.from_layer(make_model(), at, shape)
    return lambda: probing.FromLayer(make_model(), at, first.filler), first.input_shape


class Population:
    """The models of a factory, with its own initialisation.

    Building costs more than measuring. So with `replay`, where the models stack and a replay of one
    model's draws gave all later ones on trial, only the first of every stack is built, as a check.
    """

    def __init__(
        self,
        make_model: Factory,
        input_shape: Sequence[int],
        batch_norm: str,
        seed: int,
        device: torch.device,
        at: str | None = None,
        replay: bool = False,
    ) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                "make_model must be a function that builds a freshly initialised model, as in "
                f"lambda: MyNet(), not a {type(make_model).__name__}."
            )
        self.shape, self.batch_norm = checks.shape("input_shape", input_shape), batch_norm
        self.at = at
        if at is not None:
            with seeded(seed):
                make_model, self.shape = _from_layer(make_model, at, self.shape)
        self.dimension = math.prod(self.shape)
        self.make_model, self.seed, self.device = make_model, seed, device
        self._example = gaussian(generator(seed, "example"), 1, 4, *self.shape).to(device)
        self._drawn, self.has_fresh_norm = 0, False
        self._shelf: Shelf | None = None  # Stays None if these models cannot be stacked.
        self._trial: list[Tensor] = []
        self._replay: Replay | None = None  # Becomes None if it ever differs from the factory.
        self._may_replay, self._has_replayed = replay, False
        self._seen: set[str] = set()

    def visit(
        self, n_models: int, rows: int, measure: Callable[[Stack], None], *, trainable: bool = False
    ) -> None:
        """Pass `n_models` further models to `measure`, which feeds each up to `rows` inputs."""

        def empty_shelf() -> None:
            if self._shelf and self._shelf.count and len(self._trial) == _ON_TRIAL:
                with self._borrowed(self._shelf.template):
                    measure(self._shelf.take(trainable))

        with (
            seeded(derive_seed(self.seed, "models", self._drawn), self.device),
            sdpa_kernel(SDPBackend.MATH),  # Fused attention has no second derivative.
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "There is a performance drop")  # From vmap.
            self._drawn += n_models
            for _ in progress(range(n_models), "models"):
                shelf = self._shelf if len(self._trial) == _ON_TRIAL else None
                if shelf and shelf.count and self._replay:
                    self._replay.draw_into(shelf.next_slots())
                    self._has_replayed = True
                else:
                    model = self._build()
                    if len(self._trial) < _ON_TRIAL:
                        self._try(model, rows)
                    if not (shelf and shelf.add(model)):
                        empty_shelf()
                        with self._borrowed(model):
                            measure(alone(model))
                if shelf and shelf.count == shelf.capacity:
                    empty_shelf()
            empty_shelf()

    def _build(self) -> nn.Module:
        def make() -> nn.Module:
            return probing.unwrap(self.make_model())

        # Not the first, in which factories fill caches.
        if self._may_replay and self._shelf and len(self._trial) == 1:
            with Recorder() as recorder:
                model = make()
            if recorder.drawn and recorder.plain:
                self._replay = Replay(model, recorder)
            return model
        if not (self._shelf and self._replay):
            return make()
        model, is_same = self._replay.checked(make)
        if not is_same:
            self._replay = None
        if not is_same and self._has_replayed:
            raise ValueError(
                "make_model changed its way of building, so its draws cannot be replayed. "
                "Set replay=False."
            )
        return model

    def _try(self, model: nn.Module, rows: int) -> None:
        """Give up stacking if vmap fails, or if more than their tensors sets the models apart."""
        with self._borrowed(model):
            self._trial.append(self._outputs(alone(model))[0])
        refuse_repeat(self._seen, model, self._trial[-1])
        self.has_fresh_norm |= self.batch_norm == "eval" and has_fresh_norm(model)
        if len(self._trial) == 1 and (size := self._stack_size(model, rows)) >= _ON_TRIAL:
            self._shelf = Shelf(model, size)
        if self._shelf and not (self._shelf.add(model) and self._is_faithful(self._shelf)):
            self._shelf = None

    def _is_faithful(self, shelf: Shelf) -> bool:
        if shelf.count < _ON_TRIAL:
            return True
        try:
            with self._borrowed(shelf.template):
                together = self._outputs(shelf.take(trainable=False), backward=True)
        except ValueError:
            return False
        expected = torch.stack(self._trial)
        return bool((together - expected).abs().max() <= 1e-3 * expected.abs().max())

    def _borrowed(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        return borrowed(model, self.batch_norm, self.device)

    def _outputs(self, stack: Stack, backward: bool = False) -> Tensor:
        """What each model of the stack makes of a fixed input."""
        inputs = self._example.to(stack.dtype).expand(stack.size, -1, *self.shape)
        try:
            outputs = stack.call(inputs.requires_grad_(backward))
            if backward:  # Some layers fail under vmap only here.
                torch.autograd.grad(outputs.real.sum(), inputs)
            return outputs.detach()
        except RuntimeError as error:
            raise ValueError(
                f"The model does not run on float inputs of shape {self.shape}: {error}. "
                "Give the shape of one example, without the batch axis."
            ) from error

    def _stack_size(self, model: nn.Module, rows: int) -> int:
        activations = 16 * self.dimension * rows  # A rough guess is enough to bound memory.
        per_model = activations + sum(parameter.numel() for parameter in model.parameters())
        return min(LARGEST_STACK, 16 * chunk_elements(self.device) // per_model)


def has_fresh_norm(model: nn.Module) -> bool:
    """Whether it has batch norm that never gathered any statistics."""
    return any(
        isinstance(module, torch_internals.BatchNorm)
        and module.running_var is not None
        and bool((module.running_var == 1).all())
        for module in model.modules()
    )
