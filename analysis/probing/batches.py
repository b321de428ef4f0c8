"""Read data in any usual form as a stream of (inputs, labels) batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from analysis import checks

_ARRAYS = (Tensor, np.ndarray, xr.DataArray)
_LABEL_KEYS = ("labels", "label", "target", "targets", "y")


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
    if isinstance(first, _ARRAYS):
        return function(as_tensor(first), *others)
    if isinstance(first, Mapping):
        return {key: mapped(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple | list) and tensors_in(first):
        return tuple(mapped(function, *parts) for parts in zip(first, *others, strict=True))
    return first


def tensors_in(nested: Any) -> list[Tensor]:
    if isinstance(nested, _ARRAYS):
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


def known_size(data: Any) -> int:
    """The number of examples, or 0 if that cannot be told without reading them."""
    if isinstance(data, (*_ARRAYS, Mapping)) or _is_pair(data):
        return count_examples(_as_batch(data))
    holder = data.dataset if isinstance(data, DataLoader) else data
    by_example = isinstance(holder, Dataset) or hasattr(holder, "batches")
    return len(holder) if by_example and isinstance(holder, Sized) else 0


def batches(data: Any, size: int) -> Iterator[Batch]:
    """Batches of at most `size` examples from a tensor, an (x, y) tuple or an iterable of these."""
    checks.whole("batch_size", size)
    empty = True
    for item in _items(data, size):
        batch = _as_batch(item)
        for start in range(0, count_examples(batch), size):
            empty = False
            yield _rows(batch, slice(start, start + size))
    if empty:
        raise ValueError("The data holds no examples. If it is a generator, it may be used up.")


def rebatched(data: Any, size: int, smallest: int) -> Iterator[Batch]:
    """Like `batches`, with short batches filled up and a tail below `smallest` joined on."""
    held: Batch | None = None
    for batch in batches(data, size):
        if held is not None and _row_shapes(held) == _row_shapes(batch):
            batch = Batch(*mapped(lambda a, b: torch.cat([a, b]), held, batch))
        elif held is not None:  # Padded to another length, say.
            yield held
        held = batch
        if count_examples(held) >= size + smallest:
            yield _rows(held, slice(size))
            held = _rows(held, slice(size, None))
    if held is not None:
        yield held


def _rows(batch: Batch, rows: slice) -> Batch:
    return Batch(*mapped(lambda tensor: tensor[rows] if tensor.ndim else tensor, batch))


def _row_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors_in(batch)]


def _items(data: Any, size: int) -> Iterable[Any]:
    if hasattr(data, "batches"):
        return data.batches(size)
    if isinstance(data, (*_ARRAYS, Mapping)) or _is_pair(data):
        return [data]
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return DataLoader(data, size)
    if isinstance(data, Iterable) and not isinstance(data, str):
        return data
    raise TypeError(
        "Data must be a tensor, an (x, y) tuple or an iterable of batches, "
        f"not a {type(data).__name__}."
    )


def _is_pair(data: Any) -> bool:
    """Tell (x, y) from a sequence of two batches. A DataLoader hands out its pairs as lists."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    x, y = data
    if isinstance(x, _ARRAYS) and isinstance(y, _ARRAYS):
        return isinstance(data, tuple) or (x.shape[1:], x.dtype) != (y.shape[1:], y.dtype)
    return isinstance(x, _ARRAYS) or isinstance(y, _ARRAYS)


def _as_batch(item: Any) -> Batch:
    if isinstance(item, Mapping):
        label_key = next((key for key in _LABEL_KEYS if key in item), None)
        inputs = {key: item[key] for key in item if key != label_key and tensors_in(item[key])}
        return Batch(inputs, item[label_key] if label_key else None)
    if not isinstance(item, tuple | list):
        return Batch(item, None)
    x, labels = [*item, None][:2]
    if isinstance(labels, list | tuple) and not tensors_in(labels):
        labels = as_tensor(labels, "Labels")
    return Batch(x, labels)
