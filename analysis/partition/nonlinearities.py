"""Recognise a model's nonlinearities, however they are called, and say where each bends."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.probing import FunctionCall, torch_internals

PIECEWISE_LINEAR = {"relu", "leaky_relu", "prelu", "rrelu", "abs"}
_SWITCHES = {"gt", "ge", "lt", "le", "maximum", "minimum", "max", "min", "fmax", "threshold"}
SMOOTH = {"gelu", "silu", "mish", "elu", "celu", "selu", "softplus", "hardswish"}
MAX_POOLS = {f"max_pool{n}d{suffix}" for n in (1, 2, 3) for suffix in ("", "_with_indices")}
WITHOUT_BENDS = {"tanh", "sigmoid", "hardsigmoid", "glu", "softmax", "lstm", "gru", "rnn_tanh"}
WITHOUT_BENDS |= {"layer_norm", "multi_head_attention_forward", "scaled_dot_product_attention"}
# These count as a ReLU where they switch at 0, and are otherwise named.
_ELSEWHERE = _SWITCHES | {"clamp", "clamp_max", "clip", "sign", "heaviside", "softshrink"}
WITHOUT_BENDS |= _ELSEWHERE

# Activations that libraries write out in tanh or sigmoid, known only by their class name.
_HAND_WRITTEN = re.compile("gelu|silu|swish|mish", re.IGNORECASE)


@dataclass(frozen=True)
class Nonlinearity:
    """One call. A max pool has no bends: it switches where its inputs overtake each other."""

    label: str
    call: FunctionCall
    bends: tuple[float, ...]

    @property
    def input(self) -> Tensor:
        return _input(self.call)


@contextmanager
def watching(model: nn.Module, see: Callable[[Nonlinearity], None]) -> Iterator[set[str]]:
    """Call `see` before each nonlinearity of one forward pass. Yields the other functions seen."""
    labels, others = probing.Labels(), set()

    def recognise(call: FunctionCall) -> None:
        if isinstance(model, probing.FromLayer) and not model.reached:
            return  # Nothing moves before that layer.
        bends = _bends(call)
        if call.function == "rnn_relu":
            raise ValueError(
                f"Layer {call.module_name!r} is a fused ReLU RNN, whose pre-activations cannot be "
                "read. Write its loop with nn.Linear and relu."
            )
        if bends is None or not _input(call).is_floating_point():
            given = call.argument(0, "input")
            if call.function not in _ELSEWHERE or (
                torch.is_tensor(given) and given.is_floating_point()
            ):
                others.add(call.function)
        else:
            see(Nonlinearity(labels.next(_name(call)), call, bends))

    with probing.watching_functions(model, recognise, _hand_written):
        yield others


def inputs_by_label(model: nn.Module, inputs: object, *, pools: bool) -> dict[str, Tensor]:
    """What each nonlinearity receives in one forward pass."""
    received = {}

    def keep(found: Nonlinearity) -> None:
        if found.bends or pools:
            received[found.label] = found.input.clone()

    with watching(model, keep), _refusing_scripts():
        probing.run(model, inputs)
    return received


@contextmanager
def _refusing_scripts() -> Iterator[None]:
    """A scripted function hides its nonlinearities from `watching`."""
    kind: Any = torch.jit.ScriptFunction
    usual = kind.__call__

    def checked(function: Any, *args: Any, **kwargs: Any) -> Any:
        used = {*re.findall(r"aten::(\w+?)_?\(", str(function.inlined_graph))}
        if hidden := used & (SMOOTH | PIECEWISE_LINEAR - {"abs"}):
            raise ValueError(
                f"The scripted function {function.name} hides its {min(hidden)}, which so cannot "
                "be counted. Use the plain function, or start Python with PYTORCH_JIT=0."
            )
        return usual(function, *args, **kwargs)

    kind.__call__ = checked
    try:
        yield
    finally:
        kind.__call__ = usual


def pool_windows(pool: Nonlinearity) -> Tensor:
    """A max pool's input as (..., window): each output's candidates, valid ones as padding."""
    z, call = pool.input, pool.call
    n_axes = int(call.function[len("max_pool")])
    kernel = call.argument(1, "kernel_size")
    settings = [kernel, call.argument(2, "stride") or kernel]
    settings += [call.argument(3, "padding", 0), call.argument(4, "dilation", 1)]
    pooled = getattr(torch, f"max_pool{n_axes}d")(
        z[:1], *settings, call.argument(5, "ceil_mode", False)
    )
    for axis in range(n_axes):
        size, stride, padding, dilation = (
            setting if isinstance(setting, int) else setting[axis % len(setting)]
            for setting in settings
        )
        position = pooled.ndim - n_axes + axis
        starts = torch.arange(pooled.shape[position], device=z.device) * stride - padding
        index = starts[:, None] + dilation * torch.arange(size, device=z.device)
        inside = (index >= 0) & (index < z.shape[position])
        index = index.where(inside, (index * inside).amax(1, keepdim=True))
        z = z.index_select(position, index.flatten()).unflatten(position, index.shape)
        z = z.movedim(position + 1, -1)
    return z.flatten(-n_axes)


def _bends(call: FunctionCall) -> tuple[float, ...] | None:
    if call.function in PIECEWISE_LINEAR or call.function in SMOOTH:
        return (0.0,)
    if call.function in MAX_POOLS:
        return ()
    if call.function == "relu6":
        return (0.0, 6.0)
    if call.function == "hardtanh":
        return (call.argument(1, "min_val", -1.0), call.argument(2, "max_val", 1.0))
    if call.function in ("clamp", "clamp_min", "clip"):
        low, high = call.argument(1, "min"), call.argument(2, "max")
        if not isinstance(low, Tensor) and low == 0 and high is None:  # Others guard divisions.
            return (0.0,)
    if call.function in _SWITCHES and len(call.args) > 1:  # As in where(z > 0, z, 0).
        z, other = _input(call), call.args[call.args[0] is _input(call)]
        is_axis = call.function in ("max", "min") and not isinstance(other, Tensor)
        if not is_axis and _is_zero(other) and z.is_floating_point() and not _is_mask(z):
            return (0.0,)
    return None


def _input(call: FunctionCall) -> Tensor:
    """maximum(0, z) has it second."""
    first, second = call.argument(0, "input"), call.argument(1, "other")
    is_swapped = call.function in _SWITCHES and isinstance(second, Tensor) and _is_zero(first)
    return second if is_swapped else first


def _is_zero(value: object) -> bool:
    return not value.any() if isinstance(value, Tensor) else value == 0


def _is_mask(z: Tensor) -> bool:
    return bool(((z == 0) | (z == 1)).all())


def _is_plain_leaf(module: nn.Module) -> bool:
    return not [*module.children(), *module.parameters()]


def _hand_written(module: nn.Module) -> str | None:
    named = _HAND_WRITTEN.search(type(module).__name__)
    if type(module).__module__.startswith("torch.nn"):
        return None
    return named[0].lower().replace("swish", "silu") if named and _is_plain_leaf(module) else None


def _name(call: FunctionCall) -> str:
    """An activation module goes by its name, a functional call by `module.relu()`."""
    if call.module_name and (_is_plain_leaf(call.module) or isinstance(call.module, nn.PReLU)):
        return call.module_name
    return f"{call.module_name}.{call.function}()".lstrip(".")


_AFFINE = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
_AFFINE |= {nn.Flatten, nn.Unflatten, nn.Identity}
_ACTIVATIONS = {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU}

Stage = Callable[[Tensor], Tensor]


class Shortcut:
    """Runs a model on points + steps, passing the two through its affine start separately."""

    def __init__(self, model: nn.Module, sample: Tensor, steps: Tensor) -> None:
        self.start, self.rest = split_affine(model)
        # Scaled to 1 and back, so that a small step is not lost in the rounding of the bias.
        scale = steps.abs().max().clamp_min(torch.finfo(steps.dtype).tiny)
        moves, self.layout = scale * linear_part(self.start, steps / scale), torch.contiguous_format
        with suppress(RuntimeError):  # Only images have this layout, and `view` may not take it.
            faster = torch.channels_last  # For convolutions and pools.
            self.rest(self.start(sample[[0, -1]]).clone(memory_format=faster))
            self.layout = faster
        self.moves = moves.contiguous(memory_format=self.layout)
        self.reach = torch.stack([moves.amin(0), moves.amax(0)]).contiguous(
            memory_format=self.layout
        )
        children = torch_internals.children(model).items() if _is_plain_sequence(model) else []
        name, layer = next(
            ((n, m) for n, m in children if m is not None and not _is_affine(m)), ("", model)
        )
        # The activation, if there is one, that receives the start's output as it is.
        self.opening = name if type(layer) in _ACTIVATIONS and not _is_altered(layer) else None

    def run(self, points: Tensor) -> None:
        self.centres = self.start(points).contiguous(memory_format=self.layout)[:, None]
        self.rest((self.centres + self.moves).flatten(0, 1))

    def opening_range(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest input to `opening` around each point now running."""
        low, high = (self.centres + self.reach).flatten(2).unbind(1)
        return low, high


def split_affine(model: nn.Module) -> tuple[Stage, Stage]:
    """The model as (affine start, rest). Only a plain Sequential has a start that is not empty."""
    if not _is_plain_sequence(model):
        return lambda x: x, lambda x: probing.main_tensor(model(x))
    layers = list(model)
    stop = next((i for i, layer in enumerate(layers) if not _is_affine(layer)), len(layers))
    return partial(_through, layers[:stop]), partial(_through, layers[stop:])


def ends_affine(model: nn.Module, name: str) -> bool:
    """Whether the model is a plain Sequential with only affine layers after the named one."""
    names = list(torch_internals.children(model))
    if not (_is_plain_sequence(model) and name in names):
        return False
    return all(map(_is_affine, list(model)[names.index(name) + 1 :]))


def linear_part(start: Stage, vectors: Tensor) -> Tensor:
    """How far the output of an affine map moves when its input moves by each vector."""
    return start(vectors) - start(torch.zeros_like(vectors[:1]))


def _is_plain_sequence(model: nn.Module) -> TypeGuard[nn.Sequential]:
    return type(model).forward is nn.Sequential.forward and not _is_altered(model)


def _is_affine(layer: nn.Module) -> bool:
    return type(layer) in _AFFINE and not _is_altered(layer)


def _is_altered(module: nn.Module) -> bool:
    return torch_internals.has_hooks(module) or "forward" in vars(module)


def _through(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return probing.main_tensor(x)


def straddling(low: Tensor, high: Tensor, bends: tuple[float, ...]) -> Tensor:
    """Whether a unit whose input runs from `low` to `high` passes one of its bends."""
    return reduce(torch.logical_or, ((low <= bend) & (bend < high) for bend in bends))
