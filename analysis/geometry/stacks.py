"""Draw many models from a factory and run them a stack at a time."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis import checks, probing
from analysis.progress import progress
from analysis.runtime import chunk_elements, derive_seed, gaussian, generator, seeded

Factory = Callable[[], nn.Module]

LARGEST_STACK = 64
BATCH_NORM_MODES = ("eval", "train")


@dataclass(frozen=True)
class Stack:
    """Models that are called together. The gradient of a sum over them keeps them apart."""

    size: int
    dtype: torch.dtype
    parameters: Sequence[Tensor]  # The trainable ones.
    call: Callable[[Tensor], Tensor]  # (model, example, *input) -> (model, example, output)


class Population:
    """The models of a factory. It is called once for each, so its own initialisation counts."""

    def __init__(
        self,
        make_model: Factory,
        input_shape: Sequence[int],
        batch_norm: str,
        seed: int,
        device: torch.device,
    ) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                "make_model must be a function that builds a freshly initialised model, as in "
                f"lambda: MyNet(), not a {type(make_model).__name__}."
            )
        self.shape, self.batch_norm = checks.shape("input_shape", input_shape), batch_norm
        self.dimension = math.prod(self.shape)
        self.make_model, self.seed, self.device = make_model, seed, device
        self._example = gaussian(generator(seed, "example"), 1, 4, *self.shape).to(device)
        self._drawn = 0

    def visit(
        self, n_models: int, rows: int, measure: Callable[[Stack], None], *, trainable: bool = False
    ) -> None:
        """Pass `n_models` further models to `measure`, which feeds each up to `rows` inputs."""
        models = (probing.unwrap(self.make_model()) for _ in progress(range(n_models), "models"))
        with (
            seeded(derive_seed(self.seed, "models", self._drawn), self.device),
            _older_objects_frozen(),
            sdpa_kernel(SDPBackend.MATH),  # Fused attention has no second derivative.
        ):
            self._drawn += n_models
            leaders, outputs = [], []
            for model in islice(models, 2):  # Alone, since a factory may reuse one instance.
                leaders.append(model)
                with self._borrowed(model):
                    outputs.append(self._output(alone(model)))
                    measure(alone(model))
            if len(outputs) < 2:
                return
            if torch.equal(*outputs) and outputs[0].any():
                warnings.warn(
                    "make_model gave the same network twice, so this describes that network and "
                    "not its architecture. Build a new model in it, and set no seed there.",
                    stacklevel=2,
                )
            size = 1 if leaders[0] is leaders[1] else self._stack_size(leaders[0], rows)
            while group := list(islice(models, size)):
                if not self._visit_together(group, measure, trainable):
                    for model in group:
                        with self._borrowed(model):
                            measure(alone(model))

    def _visit_together(
        self, group: list[nn.Module], measure: Callable[[Stack], None], trainable: bool
    ) -> bool:
        """False if vmap cannot run these models, or if more than their tensors sets them apart."""
        if len(group) == 1:
            return False
        with self._borrowed(group[-1]):
            expected = self._output(alone(group[-1]))
        contents = [_contents(model) for model in group]
        if any(layout != contents[0][0] for layout, _ in contents):
            return False
        with self._borrowed(group[0]) as template, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                stack = _together(template, [tensors for _, tensors in contents], trainable)
                error = (self._output(stack) - expected).abs().max()
            except (RuntimeError, ValueError):
                return False
            if not error <= 1e-3 * expected.abs().max():
                return False
            measure(stack)
        return True

    def _borrowed(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        return borrowed(model, self.batch_norm, self.device)

    def _output(self, stack: Stack) -> Tensor:
        """What the stack's last model makes of a fixed input."""
        inputs = self._example.to(stack.dtype).expand(stack.size, -1, *self.shape)
        try:
            return stack.call(inputs)[-1].detach()
        except RuntimeError as error:
            raise ValueError(
                f"The model does not run on float inputs of shape {self.shape}: {error}. "
                "Give the shape of one example, without the batch axis."
            ) from error

    def _stack_size(self, model: nn.Module, rows: int) -> int:
        activations = 16 * self.dimension * rows  # A rough guess is enough to bound memory.
        per_model = activations + sum(parameter.numel() for parameter in model.parameters())
        return max(1, min(LARGEST_STACK, 16 * chunk_elements(self.device) // per_model))


def borrowed(
    model: nn.Module, batch_norm: str, device: torch.device | None = None
) -> AbstractContextManager[nn.Module]:
    return probing.borrowed(model, grad=True, device=device, batch_statistics=batch_norm == "train")


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Building many modules sets off full garbage collections, a third of the whole time."""
    ours = not gc.get_freeze_count()
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


def _outputs(output: Any, n_examples: int) -> Tensor:
    return probing.main_tensor(output).reshape(n_examples, -1)


def alone(model: nn.Module) -> Stack:
    """A stack of one model, called as it is."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    dtype = probing.placement(model)[1]
    return Stack(1, dtype, trainable, lambda x: _outputs(model(x[0].clone()), len(x[0]))[None])


def _contents(model: nn.Module) -> tuple[list[Any], dict[str, Tensor]]:
    """What must be equal for models to share one forward pass, and what may differ."""
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    layout = [(name, tensor.shape, tensor.requires_grad) for name, tensor in tensors.items()]
    return [*layout, *map(type, model.modules())], tensors


def _together(template: nn.Module, members: list[dict[str, Tensor]], trainable: bool) -> Stack:
    with torch.no_grad():
        stacked = {
            name: torch.stack([member[name] for member in members]).to(like.device, like.dtype)
            for name, like in _contents(template)[1].items()
        }
    names = [name for name, p in template.named_parameters() if p.requires_grad and trainable]

    def call(tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        return _outputs(functional_call(template, tensors, (x.clone(),)), len(x))

    parameters = [stacked[name].requires_grad_() for name in names]
    dtype = probing.placement(template)[1]
    return Stack(len(members), dtype, parameters, lambda x: vmap(call)(stacked, x))
