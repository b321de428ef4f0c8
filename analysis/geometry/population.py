"""Draw many models from a factory, and stack them where that gives the same answer."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from analysis import checks, probing
from analysis.geometry.replay import Recorder, Replay
from analysis.geometry.silence import has_fresh_norm
from analysis.geometry.stacks import Shelf, Stack, alone, borrowed
from analysis.models.weights import refuse_repeat
from analysis.progress import progress
from analysis.runtime import chunk_elements, derive_seed, gaussian, generator, seeded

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
