"""Borrow a model, call it on a batch of any form, and give it back unchanged."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from analysis.probing import torch_internals
from analysis.probing.torch_internals import BatchNorm, tensor_tables
from analysis.runtime import deterministic, full_precision, random_state_kept

Entry = tuple[dict[str, Any], str, Any]  # One of a module's dicts, a key in it, and a value.

ARRAYS = (Tensor, np.ndarray, xr.DataArray)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
MOVED = "moved"  # The key of a layer's output, where a batch also keeps its original inputs.
UNSCORED = -100  # The label that torch's cross-entropy skips.
# The names under which models take a mask, by what its true entries mark.
REAL = ("attention_mask", "mask")
PADDED = ("src_key_padding_mask", "key_padding_mask", "padding_mask", "pad_mask")
LENGTHS = ("lengths", "length", "lens", "seq_lens")
MASKS = frozenset(REAL + PADDED + LENGTHS)
_OUTPUT_KEYS = ("logits", "out", "output", "last_hidden_state")
SEVERAL_LABELS = (
    "Several parts of a batch may be its labels. Pass (inputs, labels), with a dict of several "
    "inputs, or a loss of your own that takes all these parts."
)


class Batch(NamedTuple):
    """Each part is a tensor, or a mapping or tuple of tensors. Labels may be None."""

    inputs: Any
    labels: Any


def as_tensor(values: Any, name: str = "data") -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a tensor or an array of numbers, not of {array.dtype}.")
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the tensors of one nested structure, or of several alike."""
    if isinstance(first, ARRAYS):
        return function(as_tensor(first), *others)
    if isinstance(first, Mapping):
        return {key: mapped(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple | list) and tensors_in(first):
        return tuple(mapped(function, *parts) for parts in zip(first, *others, strict=True))
    return first


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, ARRAYS):
        return [as_tensor(nested)]
    if not isinstance(nested, Mapping | tuple | list):
        return []
    parts = nested.values() if isinstance(nested, Mapping) else nested
    return [tensor for part in parts for tensor in tensors_in(part)]


def count_examples(nested: Any) -> int:
    lengths = {len(tensor) for tensor in tensors_in(nested) if tensor.ndim}
    if len(lengths) != 1:
        raise ValueError(
            "Inputs and labels must be tensors with one row per example, but their lengths are "
            f"{sorted(lengths)}. Put the example axis first."
        )
    return lengths.pop()


def take(nested: Any, rows: Any) -> Any:
    """These rows of each tensor that has any."""
    return mapped(lambda tensor: tensor[rows] if tensor.ndim else tensor, nested)


def rows_of(batch: Batch, rows: Any) -> Batch:
    return Batch(*take(batch, rows))


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and the floating-point type in which the model computes."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.device, tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    return torch.device("cpu"), torch.get_default_dtype()


def placed(nested: Any, model: nn.Module) -> Any:
    """Copies of the tensors, fit for the model. In-place layers cannot reach the originals."""
    device, dtype = placement(model)
    return mapped(
        lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True), nested
    )


def arguments(model: nn.Module) -> dict[str, Any]:
    """Those that its `forward` takes by position, each with its default, or ... if it has none."""
    _, *declared = inspect.signature(type(model).forward).parameters.values()
    named = [p for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: ... if p.default is p.empty else p.default for p in named}


def call(model: nn.Module, inputs: Any) -> Any:
    """The model's output. A mapping or tuple is unpacked if `forward` takes its entries."""
    if not isinstance(inputs, Mapping | tuple):
        return model(inputs)
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    signature = inspect.signature(inner.forward)
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        # A mask tells the instruments what is padding, also where the model takes none.
        named, others = signature.parameters.keys(), kwargs.keys() - MASKS
        if others and others <= named and not named & MASKS:
            return model(**{name: kwargs[name] for name in others})
        lone = len(kwargs) == 1 and "batch" not in signature.parameters
        return model(*kwargs.values()) if lone else model(inputs)
    return model(*args, **kwargs)


def run(model: nn.Module, inputs: Any) -> Tensor:
    """The main output for inputs that may lie anywhere."""
    return main_tensor(call(model, placed(inputs, model)))


def main_tensor(output: Any) -> Tensor:
    """The logits of an output that may be a tuple, a mapping or an object with `.logits`."""
    if isinstance(output, Tensor):
        return output
    for key in _OUTPUT_KEYS:
        named = output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
        if isinstance(named, Tensor):
            return named
    tensors = tensors_in(output)
    if not tensors:
        raise TypeError(
            f"The model returned a {type(output).__name__} with no tensor in it. "
            "Wrap it in a module that returns its logits."
        )
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])  # Not a leading loss.


def run_on_two(model: nn.Module, inputs: Any) -> Tensor:
    """The main output for the first and the last example, as a trial that leaves no trace."""
    with borrowed(model, batch_statistics=True) as model:
        return run(model, take(inputs, [0, -1]))


def unwrap(model: nn.Module, *, keep_distributed: bool = False) -> nn.Module:
    """The model inside compiled, data-parallel and Lightning Fabric wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    parallel = nn.DataParallel if keep_distributed else (nn.DataParallel, DistributedDataParallel)
    inner = model.module if isinstance(model, parallel) else torch_internals.wrapped_module(model)
    return model if inner is None else unwrap(inner, keep_distributed=keep_distributed)


@contextmanager
def borrowed(
    model: nn.Module,
    *,
    grad: bool = False,
    precision: torch.dtype | None = torch.float32,
    device: torch.device | None = None,
    batch_statistics: bool = False,
    training: bool = False,
) -> Iterator[nn.Module]:
    """Yield the unwrapped model in evaluation mode, with gradients on or off as `grad` says.

    Tensors coarser than `precision`, or away from `device`, are stood in for by converted copies,
    and autocast and TF32 are off. With `precision=None` the arithmetic stays as the caller has it.
    With `batch_statistics`, batch norm alone runs in training mode, and with `training` all does.
    """
    model = unwrap(model)
    refuse_opaque(model)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        _refuse_if_unsteady(name, module, batch_statistics or training)
    with torch.inference_mode(False), torch.set_grad_enabled(grad), eager(), ExitStack() as stack:
        modes = _modes(modules.values(), training, batch_statistics, autocast=precision is None)
        for table, key, value in [*modes, *_stand_ins(modules.values(), precision, device)]:
            stack.callback(table.__setitem__, key, table[key])
            table[key] = value
        device = placement(model)[0]
        stack.enter_context(random_state_kept(device))
        if precision is not None:
            stack.enter_context(full_precision(device))
            stack.enter_context(deterministic())
        if grad:  # Checkpointing runs layers again when the hooks and stand-ins are gone.
            stack.enter_context(torch_internals.without_checkpointing())
        if grad and any(isinstance(module, nn.RNNBase) for module in modules.values()):
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False  # Its RNNs have no backward pass in eval mode.
        yield model


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled parts and fused attention step by step, so that hooks see them."""
    attention = torch.backends.mha
    with ExitStack() as stack:
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        if torch_internals.may_be_compiled():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _modes(
    modules: Collection[nn.Module], training: bool, batch_statistics: bool, autocast: bool
) -> Iterator[Entry]:
    """Set without `.eval()`, which some modules override to change their weights."""
    for module in modules:
        own, mode = vars(module), training or (batch_statistics and isinstance(module, BatchNorm))
        if own.get("training", mode) != mode:  # A compiled wrapper has no mode of its own.
            yield own, "training", mode
        # Hugging Face's Trainer wraps `forward` in autocast, and leaves it so after training.
        wrapper = getattr(own.get("forward"), "__module__", None)
        if wrapper == "accelerate.utils.operations" and not autocast:
            yield own, "forward", module._original_forward


def _stand_ins(
    modules: Collection[nn.Module], precision: torch.dtype | None, device: torch.device | None
) -> Iterator[Entry]:
    """Also for all that a forward pass may write to. Copying back would break a backward pass."""
    writable = {id(buffer) for module in modules for buffer in tensor_tables(module)[1].values()}
    writable |= {id(m.weight) for m in modules if isinstance(m, EMBEDDINGS) and m.max_norm}
    made: dict[int, Tensor | None] = {id(None): None}  # By identity, so tied tensors stay tied.
    for table in chain.from_iterable(map(tensor_tables, modules)):
        for name, tensor in table.items():
            if (key := id(tensor)) not in made:
                made[key] = _converted(tensor, precision, device, copy=key in writable)
            if made[key] is not tensor:
                yield table, name, made[key]


def _converted(
    tensor: Tensor, precision: torch.dtype | None, device: torch.device | None, copy: bool
) -> Tensor:
    dtype = tensor.dtype
    if precision is not None and (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.promote_types(dtype, precision)
    is_fit = device is None and dtype == tensor.dtype and not copy
    if is_fit or (converted := tensor.to(device, dtype, copy=copy)) is tensor:
        return tensor
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(converted.detach(), tensor.requires_grad)
    return converted.detach()


def refuse_opaque(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or torch_internals.is_exported(module):
            raise ValueError(
                f"{_subject(name)} is scripted, traced or exported, which hides its layers and "
                "fixes its mode. Pass the original Python module."
            )


def _refuse_if_unsteady(name: str, module: nn.Module, batch_statistics: bool) -> None:
    if any(is_lazy(tensor) for table in tensor_tables(module) for tensor in table.values()):
        raise ValueError(
            f"{_subject(name)} is lazy and has no weights yet. Run a batch through it first."
        )
    if isinstance(module, BatchNorm) and module.running_mean is None and not batch_statistics:
        raise ValueError(
            f"{_subject(name)} keeps no running statistics, so an example's output depends on "
            "its batch. Build it with track_running_stats=True."
        )


def _subject(name: str) -> str:
    return f"Layer {name!r}" if name else "The model"
