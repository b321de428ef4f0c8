"""Tensors inside tuples and mappings, as the inputs and labels of a batch are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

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
