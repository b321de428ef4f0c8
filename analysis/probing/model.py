"""Borrow a model, call it on a batch of any form, and give it back unchanged."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from analysis.products import full_precision
from analysis.runtime import random_state_kept

ARRAYS = (Tensor, np.ndarray, xr.DataArray)
MOVED = "moved"  # The key of a layer's output, where a batch also keeps its original inputs.
UNSCORED = -100  # The label that torch's cross-entropy skips.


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
    if isinstance(first, Tensor):
        return function(first, *others)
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
    parts = nested.values() if isinstance(nested, Mapping) else nested
    is_nested = isinstance(nested, Mapping | tuple | list)
    return [tensor for part in parts for tensor in tensors_in(part)] if is_nested else []


def count_examples(nested: Any) -> int:
    lengths = {len(tensor) for tensor in tensors_in(nested) if tensor.ndim}
    if len(lengths) != 1:
        raise ValueError(
            "Inputs and labels must be tensors with one row per example, but their lengths are "
            f"{sorted(lengths)}. Put the example axis first."
        )
    return lengths.pop()


def rows_of(batch: Batch, rows: Any) -> Batch:
    return Batch(*mapped(lambda tensor: tensor[rows] if tensor.ndim else tensor, batch))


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
    return _arguments(type(model).forward)


@lru_cache(maxsize=256)
def _arguments(forward: Callable[..., Any]) -> dict[str, Any]:
    _, *declared = inspect.signature(forward).parameters.values()
    named = [p for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {p.name: ... if p.default is p.empty else p.default for p in named}


def call(model: nn.Module, inputs: Any) -> Any:
    """The model's output. A mapping or tuple is unpacked if `forward` takes its entries."""
    if not isinstance(inputs, Mapping | tuple):
        return model(inputs)
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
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


def score(loss: Callable[[Any, Any], Tensor], output: Any, labels: Any) -> Tensor:
    """The loss of the whole output, or of its main tensor if the loss accepts only a tensor."""
    if labels is None:
        raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
    if loss is cross_entropy and main_tensor(output).shape[1:] == (1,):
        raise ValueError("The cross-entropy of one output is always 0. Give None as the loss.")
    try:
        value = loss(output, labels)
    except (TypeError, AttributeError) as error:
        if isinstance(output, Tensor) and isinstance(labels, tuple):
            raise ValueError(SEVERAL_LABELS) from error
        if isinstance(output, Tensor):
            raise
        value = loss(main_tensor(output), labels)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError("loss(output, y) must return one tensor: the mean over the examples.")
    return value.reshape(())


Swap = Callable[[dict[str, Any], str, Any], None]

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def unwrap(model: nn.Module, *, keep_distributed: bool = False) -> nn.Module:
    """The model inside compiled, data-parallel and Lightning Fabric wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    parallel = nn.DataParallel if keep_distributed else (nn.DataParallel, DistributedDataParallel)
    inner = model._modules.get("_orig_mod", model._modules.get("_original_module"))
    inner = model.module if isinstance(model, parallel) else inner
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
    modules = dict(model.named_modules())  # Walked once, since a guide is borrowed at every step.
    for name, module in modules.items():
        _refuse_if_opaque(name, module)
        _refuse_if_unsteady(name, module, batch_statistics or training)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(eager())
        swap = stack.enter_context(_swapping())
        for module in modules.values():
            mode = training or (batch_statistics and isinstance(module, _BatchNorm))
            # Not .eval(): some modules override it to change their weights.
            if "training" in vars(module):  # A compiled wrapper reads its inner module's.
                swap(vars(module), "training", mode)
            if precision is not None and _is_autocast_by_accelerate(module):
                swap(vars(module), "forward", module._original_forward)
        _swap_in_stand_ins(swap, modules.values(), precision, device)
        device = placement(model)[0]
        stack.enter_context(random_state_kept(device))
        if precision is not None:
            stack.enter_context(full_precision(device))
        if grad:
            _without_checkpointing(stack)
        if grad and any(isinstance(module, nn.RNNBase) for module in modules.values()):
            _set(stack, torch.backends.cudnn, "enabled", False)  # It has no backward in eval mode.
        yield model


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled parts and fused attention step by step, so that hooks see them."""
    compiling = "torch._dynamo" in sys.modules  # Importing it takes seconds.
    stance: AbstractContextManager[Any] = (
        torch.compiler.set_stance("force_eager") if compiling else nullcontext()
    )
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with stance:
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _is_autocast_by_accelerate(module: nn.Module) -> bool:
    """Hugging Face's Trainer leaves a model so, also after training."""
    maker = getattr(vars(module).get("forward"), "__module__", None)
    return maker == "accelerate.utils.operations"


def _without_checkpointing(stack: ExitStack) -> None:
    """It runs layers again in the backward pass, when hooks and stand-ins are gone, and its
    reentrant kind cannot give gradients to `autograd.grad`. torch has no switch for it."""
    if "apply" not in vars(function := checkpoint.CheckpointFunction):
        _set(stack, checkpoint, "_checkpoint_hook", lambda *_, **__: nullcontext())
        function.apply = lambda run, _, *args: run(*args)
        stack.callback(delattr, function, "apply")


def _set(stack: ExitStack, holder: object, name: str, value: object) -> None:
    if (before := getattr(holder, name)) != value:
        stack.callback(setattr, holder, name, before)
        setattr(holder, name, value)


@contextmanager
def _swapping() -> Iterator[Swap]:
    """Yield swap(table, key, value), which holds until the block ends."""
    originals = []

    def swap(table: dict[str, Any], key: str, value: Any) -> None:
        if table[key] is not value:
            originals.append((table, key, table[key]))
            table[key] = value

    try:
        yield swap
    finally:
        for table, key, original in reversed(originals):
            table[key] = original


def _swap_in_stand_ins(
    swap: Swap,
    modules: Collection[nn.Module],
    precision: torch.dtype | None,
    device: torch.device | None,
) -> None:
    """Replace what a forward pass may write to. Copying back would break a pending backward."""
    writable = {id(buffer) for module in modules for buffer in module._buffers.values()}
    writable |= {id(m.weight) for m in modules if isinstance(m, EMBEDDINGS) and m.max_norm}
    stand_ins: dict[int, Tensor] = {}  # By identity, so that tied tensors stay tied.
    for module in modules:
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if (key := id(tensor)) not in stand_ins:
                    stand_ins[key] = _converted(tensor, precision, device, key in writable)
                swap(table, name, stand_ins[key])


def _converted(
    tensor: Tensor, precision: torch.dtype | None, device: torch.device | None, copy: bool
) -> Tensor:
    converted = tensor if device is None else tensor.to(device)
    if precision is not None and (tensor.is_floating_point() or tensor.is_complex()):
        converted = converted.to(torch.promote_types(tensor.dtype, precision))
    if converted is tensor and not copy:
        return tensor
    converted = tensor.detach().clone() if converted is tensor else converted.detach()
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(converted, tensor.requires_grad) if is_parameter else converted


def refuse_opaque(model: nn.Module) -> None:
    for name, module in model.named_modules():
        _refuse_if_opaque(name, module)


def _refuse_if_opaque(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule) or _is_exported(module):
        raise ValueError(
            f"{_subject(name)} is scripted, traced or exported, which hides its layers and "
            "fixes its mode. Pass the original Python module."
        )


def _refuse_if_unsteady(name: str, module: nn.Module, batch_statistics: bool) -> None:
    tensors = [*module._parameters.values(), *module._buffers.values()]
    if any(isinstance(tensor, _LAZY) for tensor in tensors):
        raise ValueError(
            f"{_subject(name)} is lazy and has no weights yet. Run a batch through it first."
        )
    if isinstance(module, _BatchNorm) and module.running_mean is None and not batch_statistics:
        raise ValueError(
            f"{_subject(name)} keeps no running statistics, so an example's output depends on "
            "its batch. Build it with track_running_stats=True."
        )


def _subject(name: str) -> str:
    return f"Layer {name!r}" if name else "The model"


def _is_exported(module: nn.Module) -> bool:
    return isinstance(module, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes
    )
