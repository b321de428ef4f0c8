"""Read data in any usual form as a stream of (inputs, labels) batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from analysis import checks
from analysis.probing.nested import ARRAYS, Batch, as_tensor, count_examples, rows_of
from analysis.probing.nested import mapped as mapped
from analysis.probing.nested import tensors_in as tensors_in
from analysis.probing.padding import can_join, is_mask, joined
from analysis.probing.parts import Parts


def is_held(data: Any) -> bool:
    """Whether it is one batch of all the examples, such as (x, y), and no sequence of batches."""
    if not isinstance(data, tuple | list):
        return isinstance(data, (*ARRAYS, Mapping))
    if isinstance(data, Batch):
        return True
    arrays = [as_tensor(part) for part in data[:8] if isinstance(part, ARRAYS)]
    if len(data) == 2 and len(arrays) == 2:  # A DataLoader hands out its pairs as lists.
        return isinstance(data, tuple) or len({(a.shape[1:], a.dtype) for a in arrays}) > 1
    if len(arrays) < min(len(data), 8):
        return bool(arrays) and len(data) < 8
    unlike = len({(a.ndim, a.dtype) for a in arrays}) > 1 or len({*map(is_mask, arrays)}) > 1
    return len(data) < 8 and unlike and len({a.shape[:1] for a in arrays}) == 1


def indexed(data: Any) -> Any:
    """A dataset of single examples by number, torch's or Hugging Face's, or else None."""
    if isinstance(data, IterableDataset):
        return None
    if all(hasattr(data, name) for name in ("with_format", "column_names", "__len__")):
        return data.with_format("torch")
    return data if isinstance(data, Dataset) else None


def known_size(data: Any) -> int:
    """The number of examples, or 0 if that cannot be told without reading them."""
    if is_held(data):
        return len(tensors_in(data)[0])
    holder = data.dataset if isinstance(data, DataLoader) else data
    by_example = isinstance(holder, Dataset) or hasattr(holder, "batches")
    return len(holder) if by_example and isinstance(holder, Sized) else 0


def batches(data: Any, size: int, model: nn.Module | None = None) -> Iterator[Batch]:
    """Batches of at most `size` examples from a tensor, an (x, y) tuple or an iterable of these.

    Of three or more parts, those that the `model`'s forward takes become its inputs.
    """
    for batch in own_batches(data, checks.whole("batch_size", size), Parts(model)):
        for start in range(0, count_examples(batch), size):
            yield rows_of(batch, slice(start, start + size))


def own_batches(data: Any, size: int, parts: Parts) -> Iterator[Batch]:
    """Those of a loader or other iterable, as it makes them. `size` is for data that has none."""
    empty = True
    for batch in map(parts, _items(data, size)):
        if count_examples(batch):
            empty = False
            yield batch
    if empty:
        raise ValueError("The data holds no examples. If it is a generator, it may be used up.")


def rebatched(
    data: Any, size: int, smallest: int, model: nn.Module | None = None
) -> Iterator[Batch]:
    """Like `batches`, with short batches filled up and a tail below `smallest` joined on."""
    held: Batch | None = None
    for batch in batches(data, size, model):
        is_whole = held and count_examples(held) == size and count_examples(batch) >= smallest
        if held is not None and not is_whole and can_join(held, batch, model):
            batch = joined([held, batch], model)
        elif held is not None:
            yield held
        held = batch
        if count_examples(held) >= size + smallest:
            yield rows_of(held, slice(size))
            held = rows_of(held, slice(size, None))
    if held is not None:
        yield held


def _items(data: Any, size: int) -> Iterable[Any]:
    if hasattr(data, "batches"):
        return data.batches(size)
    if is_held(data):
        return [data]
    if (examples := indexed(data)) is not None:
        return DataLoader(examples, size)
    if isinstance(data, Iterable) and not isinstance(data, str):
        return data
    raise TypeError(
        "Data must be a tensor, an (x, y) tuple or an iterable of batches, "
        f"not a {type(data).__name__}."
    )
