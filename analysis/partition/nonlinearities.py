"""Recognise a model's nonlinearities, however they are called, and say where each bends."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple
from unittest.mock import patch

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

_AFFINE = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
_AFFINE |= {nn.Flatten, nn.Unflatten, nn.Identity}


class Nonlinearity(NamedTuple):
    """One call. A max pool has no bends: it switches where its inputs overtake each other."""

    label: str
    call: FunctionCall
    input: Tensor
    bends: tuple[float, ...]


@contextmanager
def watching(model: nn.Module, see: Callable[[Nonlinearity], None]) -> Iterator[set[str]]:
    """Call `see` before each nonlinearity of one forward pass. Yields the other functions seen."""
    labels, others = probing.Labels(), set()

    def recognise(call: FunctionCall) -> None:
        if isinstance(model, probing.FromLayer) and not model.reached:
            return  # Nothing moves before that layer.
        if call.function == "rnn_relu":
            raise ValueError(
                f"Layer {call.module_name!r} is a fused ReLU RNN, whose pre-activations cannot be "
                "read. Write its loop with nn.Linear and relu."
            )
        z = _input(call)
        is_float = isinstance(z, Tensor) and z.is_floating_point()
        if is_float and (bends := _bends(call, z)) is not None:
            see(Nonlinearity(labels.next(_name(call)), call, z, bends))
        elif is_float or call.function not in _ELSEWHERE:
            others.add(call.function)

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


def straddling(low: Tensor, high: Tensor, bends: tuple[float, ...]) -> Tensor:
    """Whether a unit whose input runs from `low` to `high` passes one of its bends."""
    return reduce(torch.logical_or, ((low <= bend) & (bend < high) for bend in bends))


def split_affine(model: nn.Module, *, keep_end: bool = True) -> tuple[nn.Module, nn.Module]:
    """The model as (affine start, rest). Only a plain Sequential has a start that is not empty.

    Without `keep_end`, the rest leaves out the affine layers at the end.
    """

    def is_plain(module: nn.Module) -> bool:
        return not torch_internals.has_hooks(module) and "forward" not in vars(module)

    def is_affine(layer: nn.Module) -> bool:
        return type(layer) in _AFFINE and is_plain(layer)

    if type(model).forward is not nn.Sequential.forward or not is_plain(model):
        return nn.Identity(), model
    layers = [layer for layer in torch_internals.children(model).values() if layer is not None]
    while not keep_end and layers and is_affine(layers[-1]):
        layers.pop()
    start = list(takewhile(is_affine, layers))
    return nn.Sequential(*start), nn.Sequential(*layers[len(start) :])


def linear_part(start: nn.Module, vectors: Tensor) -> Tensor:
    """How far the output of an affine map moves when its input moves by each vector."""
    return start(vectors) - start(torch.zeros_like(vectors[:1]))


def _refusing_scripts() -> AbstractContextManager[object]:
    """A scripted function hides its nonlinearities from `watching`."""
    usual = torch.jit.ScriptFunction.__call__

    def checked(function: Any, *args: object, **kwargs: object) -> object:
        used = {*re.findall(r"aten::(\w+?)_?\(", str(function.inlined_graph))}
        if hidden := used & (SMOOTH | PIECEWISE_LINEAR - {"abs"}):
            raise ValueError(
                f"The scripted function {function.name} hides its {min(hidden)}, which so cannot "
                "be counted. Use the plain function, or start Python with PYTORCH_JIT=0."
            )
        return usual(function, *args, **kwargs)

    return patch.object(torch.jit.ScriptFunction, "__call__", checked)


def pool_windows(pool: Nonlinearity) -> Tensor:
    """A max pool's input as (..., window): each output's candidates, valid ones as padding."""
    z, call = pool.input, pool.call
    n_axes = int(call.function[len("max_pool")])
    kernel = call.argument(1, "kernel_size")
    settings = [kernel, call.argument(2, "stride") or kernel]
    settings += [call.argument(3, "padding", 0), call.argument(4, "dilation", 1)]
    ceil_mode = call.argument(5, "ceil_mode", False)
    pooled = getattr(torch, f"max_pool{n_axes}d")(z[:1], *settings, ceil_mode)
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


def _bends(call: FunctionCall, z: Tensor) -> tuple[float, ...] | None:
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
        other = call.args[1] if call.args[0] is z else call.args[0]
        is_axis = call.function in ("max", "min") and not isinstance(other, Tensor)
        if not is_axis and _is_zero(other) and ((z != 0) & (z != 1)).any():  # Not of a mask.
            return (0.0,)
    return None


def _input(call: FunctionCall) -> Tensor:
    """maximum(0, z) has it second."""
    first, second = call.argument(0, "input"), call.argument(1, "other")
    # Positions are compared under vmap, as for an attention mask, and there no value can be read.
    is_float = isinstance(second, Tensor) and second.is_floating_point()
    return second if call.function in _SWITCHES and is_float and _is_zero(first) else first


def _is_zero(value: object) -> bool:
    return not value.any() if isinstance(value, Tensor) else value == 0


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
