"""Draw many models from a factory, and run several at once where that gives the same answer."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis import checks, probing, runtime
from analysis.models.weights import refuse_repeat
from analysis.probing import torch_internals
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, gaussian, generator, seeded

Factory = Callable[[], nn.Module]
Contents = tuple[list[object], dict[str, Tensor]]

BATCH_NORM_MODES = ("eval", "train")
LARGEST_STACK = 64
_ON_TRIAL = 8  # The first models run alone, and their stack must give the same outputs.
_DRAWS: dict[object, Callable[..., Tensor]] = {
    torch.ops.aten.uniform_.default: Tensor.uniform_,
    torch.ops.aten.normal_.default: Tensor.normal_,
    torch.ops.aten.randn.default: Tensor.normal_,
}
_FILLS = {torch.ops.aten.zero_.default, torch.ops.aten.fill_.Scalar}


class Stack(NamedTuple):
    """Models that are called together. The gradient of a sum over them keeps them apart."""

    size: int
    dtype: torch.dtype
    parameters: Sequence[Tensor]  # The trainable ones.
    call: Callable[[Tensor], Tensor]  # (model, example, *input) -> (model, example, output)


def alone(model: nn.Module, *others: object) -> Stack:
    """A stack of one borrowed model, called as it is, with any `others` as further arguments."""

    def call(x: Tensor) -> Tensor:
        return probing.main_tensor(model(x[0].clone(), *others)).reshape(*x.shape[:2], -1)

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return Stack(1, probing.placement(model)[1], trainable, call)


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
        device: str | torch.device,
        at: str | None = None,
        replay: bool = False,
    ) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                "make_model must be a function that builds a freshly initialised model, as in "
                f"lambda: MyNet(), not a {type(make_model).__name__}."
            )
        self.batch_norm, self.seed, self.at = batch_norm, seed, at
        self.device = runtime.resolve_device(device)
        self.shape = checks.shape("input_shape", input_shape)
        self._make_model = lambda: probing.unwrap(make_model())
        if at is not None:
            with seeded(seed):
                first = probing.from_layer(make_model(), at, self.shape)
                self.shape = first.input_shape
            self._make_model = lambda: probing.FromLayer(make_model(), at, first.filler)
        self.dimension = math.prod(self.shape)
        self.has_fresh_norm = False
        self._example = gaussian(generator(seed, "example"), 1, 4, *self.shape).to(self.device)
        self._drawn, self._may_replay = 0, replay
        self._trial: list[Tensor] = []  # What the models on trial made of the example.
        self._seen: set[str] = set()
        self._shelf: Shelf | None = None  # Stays None if these models cannot be stacked.
        self._replay: Replay | None = None  # Becomes None if it differs from the factory on trial.

    def visit(self, n_models: int, rows: int, measure: Callable[[Stack], None]) -> None:
        """Pass `n_models` further models to `measure`, which feeds each up to `rows` inputs."""

        def empty(shelf: Shelf | None) -> None:
            if shelf and shelf.count:
                with self._borrowed(shelf.template):
                    measure(shelf.take())

        with (
            seeded(derive_seed(self.seed, "models", self._drawn), self.device),
            sdpa_kernel(SDPBackend.MATH),  # Fused attention has no second derivative.
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "There is a performance drop")  # From vmap.
            self._drawn += n_models
            shelf = None
            for _ in progress(range(n_models), "models"):
                shelf = self._shelf if len(self._trial) == _ON_TRIAL else None
                if shelf and shelf.count and self._replay:
                    shelf.add(self._replay.redrawn())
                else:
                    model = self._build()
                    if len(self._trial) < _ON_TRIAL:
                        self._try(model, rows)
                    if not (shelf and shelf.add(_contents(model))):
                        empty(shelf)
                        with self._borrowed(model):
                            measure(alone(model))
                if shelf and shelf.count == shelf.capacity:
                    empty(shelf)
            empty(shelf)

    def _build(self) -> nn.Module:
        # The second model is the one recorded, since factories fill caches in the first.
        if self._may_replay and self._shelf and len(self._trial) == 1:
            replay = Replay(self._make_model)
            self._replay = replay if replay.drawn and replay.is_plain else None
            return replay.model
        if not (self._shelf and self._replay):
            return self._make_model()
        model, is_same = self._replay.checked(self._make_model)
        if not is_same and len(self._trial) == _ON_TRIAL:
            raise ValueError(
                "make_model changed its way of building, so its draws cannot be replayed. "
                "Set replay=False."
            )
        if not is_same:
            self._replay = None
        return model

    def _try(self, model: nn.Module, rows: int) -> None:
        """Give up stacking if vmap fails, or if more than their tensors sets the models apart."""
        with self._borrowed(model):
            self._trial.append(self._outputs(alone(model))[0])
        refuse_repeat(self._seen, model, self._trial[-1])
        self.has_fresh_norm |= self.batch_norm == "eval" and has_fresh_norm(model)
        if len(self._trial) == 1:
            activations = 16 * self.dimension * rows  # A rough guess is enough to bound memory.
            per_model = activations + sum(parameter.numel() for parameter in model.parameters())
            capacity = min(LARGEST_STACK, 16 * runtime.chunk_elements(self.device) // per_model)
            self._shelf = Shelf(model, capacity) if capacity >= _ON_TRIAL else None
        if self._shelf and not self._is_faithful(self._shelf, model):
            self._shelf = None

    def _is_faithful(self, shelf: "Shelf", model: nn.Module) -> bool:
        """Shelve one more model on trial, and after the last compare the stack's outputs."""
        if not shelf.add(_contents(model)):
            return False
        if shelf.count < _ON_TRIAL:
            return True
        try:
            with self._borrowed(shelf.template):
                together = self._outputs(shelf.take(), backward=True)
        except ValueError:
            return False
        expected = torch.stack(self._trial)
        return bool((together - expected).abs().max() <= 1e-3 * expected.abs().max())

    def _borrowed(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        is_train = self.batch_norm == "train"
        return probing.borrowed(model, grad=True, device=self.device, batch_statistics=is_train)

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


class Shelf:
    """Room for the tensors of `capacity` models like a template.

    Copying them in lets each model be freed at once, which keeps building the next one cheap.
    """

    def __init__(self, template: nn.Module, capacity: int) -> None:
        self.template, self.capacity, self.count = template, capacity, 0
        self._layout, tensors = _contents(template)
        self._stacked = {name: t.new_empty(capacity, *t.shape) for name, t in tensors.items()}

    def add(self, contents: Contents) -> bool:
        """False, and nothing is added, if the model is built differently from the template."""
        layout, tensors = contents
        if layout != self._layout:
            return False
        for stacked, tensor in zip(self._stacked.values(), tensors.values(), strict=True):
            stacked[self.count] = tensor.detach()
        self.count += 1
        return True

    def take(self) -> Stack:
        """Empty the shelf into a stack. It lasts until the next `add`; borrow the template."""
        count, self.count = self.count, 0
        tensors = {
            name: self._stacked[name][:count].to(like).requires_grad_(like.requires_grad)
            for name, like in _contents(self.template)[1].items()
        }

        def call(own: dict[str, Tensor], x: Tensor) -> Tensor:
            output = functional_call(self.template, own, (x.clone(),))
            return probing.main_tensor(output).reshape(len(x), -1)

        trainable = [tensor for tensor in tensors.values() if tensor.requires_grad]
        dtype = probing.placement(self.template)[1]
        return Stack(count, dtype, trainable, lambda x: vmap(call)(tensors, x))


class Replay(torch_internals.DispatchMode):
    """Builds one `model` and notes its random draws, to repeat them in place of building more.

    That can give the factory's next weights, bit for bit, if nothing is computed from any draw.
    """

    def __init__(self, make_model: Factory) -> None:
        super().__init__()
        self._draws: list[tuple[Callable[..., Tensor], Tensor, Sequence[float]]] = []
        self.drawn: set[int] = set()  # The addresses that still hold a draw.
        self.is_plain = True
        with self:
            self.model = make_model()
        self._contents = _contents(self.model)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _DRAWS and result.is_cpu:
            self._draws.append((_DRAWS[func], result, args[1:]))
            self.drawn.add(result.data_ptr())
        elif func in _FILLS:
            self.drawn.discard(result.data_ptr())
        elif func is not torch.ops.aten.detach.default:
            given = probing.tensors_in((args, kwargs))
            reads = any(t.layout != torch.strided or t.data_ptr() in self.drawn for t in given)
            self.is_plain &= not reads and torch.Tag.nondeterministic_seeded not in func.tags
        return result

    def redrawn(self) -> Contents:
        """The next model's tensors. A draw that was overwritten only moves the generator."""
        for draw, target, law in self._draws:
            is_kept = target.data_ptr() in self.drawn
            draw(target.detach() if is_kept else torch.empty_like(target), *law)
        return self._contents

    def checked(self, make_model: Factory) -> tuple[nn.Module, bool]:
        """The factory's next model, and whether a replay gives it and leaves the same state."""
        before = torch.get_rng_state()
        layout, tensors = self.redrawn()
        replayed = [tensor.clone() for tensor in tensors.values()]  # A factory may reuse its model.
        expected = _generators()
        torch.set_rng_state(before)
        model = make_model()
        built_layout, built = _contents(model)
        is_same = built_layout == layout and _generators() == expected
        return model, is_same and all(map(torch.equal, built.values(), replayed))


def has_fresh_norm(model: nn.Module) -> bool:
    """Whether it has batch norm that never gathered any statistics."""
    norms = [module for module in model.modules() if isinstance(module, torch_internals.BatchNorm)]
    return any(norm.running_var is not None and (norm.running_var == 1).all() for norm in norms)


def _contents(model: nn.Module) -> Contents:
    """What must be equal for models to share one forward pass, and what may differ."""
    layout: list[object] = []
    tensors: dict[int, tuple[str, Tensor]] = {}  # By identity, so that a tied one counts once.
    for prefix, module in model.named_modules():  # One walk: three would cost a fifth of the time.
        layout.append(type(module))
        parameters, buffers = torch_internals.tensor_tables(module)
        for name, tensor in chain(parameters.items(), buffers.items()):
            if tensor is not None:
                tensors.setdefault(id(tensor), (f"{prefix}.{name}" if prefix else name, tensor))
                layout += name, tensor.shape, tensor.requires_grad
    return layout, dict(tensors.values())


def _generators() -> dict[str, object]:
    """The state of the global generators, in a form that == compares."""
    state = runtime.random_state(CPU)
    return state | {"torch": state["torch"].tolist()}
