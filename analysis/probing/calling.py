"""Call a model on a batch, whatever the forms of its input and output."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from analysis.probing.nested import mapped, tensors_in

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
