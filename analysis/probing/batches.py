"""Read data in any usual form as (inputs, labels) batches, or draw a sample from it."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from analysis import checks
from analysis.probing import torch_internals
from analysis.probing.model import (
    ARRAYS,
    LENGTHS,
    MASKS,
    PADDED,
    REAL,
    SEVERAL_LABELS,
    UNSCORED,
    Batch,
    arguments,
    as_tensor,
    count_examples,
    mapped,
    rows_of,
    run_on_two,
    tensors_in,
    unwrap,
)
from analysis.probing.padding import can_join, is_mask, joined, real_positions
from analysis.runtime import CPU, derive_seed, generator, seeded

_LABEL_NAMES = ("labels", "label", "target", "targets", "y")
_MOST_PARTS = 7  # Of one batch.
_MOST_EXAMPLES, _MOST_BYTES = 100_000, 2**30  # Read from a stream, which may never end.


def batches(data: Any, size: int, model: nn.Module | None = None) -> Iterator[Batch]:
    """Batches of at most `size` examples from a tensor, an (x, y) tuple or an iterable of these.

    Of three or more parts, those that the `model`'s forward takes become its inputs.
    """
    for batch in own_batches(data, checks.whole("batch_size", size), Parts(model)):
        for start in range(0, count_examples(batch), size):
            yield rows_of(batch, slice(start, start + size))


def own_batches(data: Any, size: int, parts: "Parts") -> Iterator[Batch]:
    """Those of a loader or other iterable, as it makes them. `size` is for data that has none."""
    if hasattr(data, "batches"):
        data = data.batches(size)
    elif is_held(data):
        data = [data]
    elif (examples := indexed(data)) is not None:
        data = DataLoader(examples, size)
    elif isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(
            "Data must be a tensor, an (x, y) tuple or an iterable of batches, "
            f"not a {type(data).__name__}."
        )
    empty = True
    for batch in filter(count_examples, map(parts, data)):
        empty = False
        yield batch
    if empty:
        raise ValueError("The data holds no examples. If it is a generator, it may be used up.")


def rebatched(
    data: Any, size: int, smallest: int, model: nn.Module | None = None
) -> Iterator[Batch]:
    """Like `batches`, with short batches filled up and a tail below `smallest` joined on."""
    held = next(stream := batches(data, size, model))
    for batch in stream:
        is_whole = count_examples(held) == size and count_examples(batch) >= smallest
        if not is_whole and can_join(held, batch, model):
            held = joined([held, batch], model)
        else:
            yield held
            held = batch
        if count_examples(held) >= size + smallest:
            yield rows_of(held, slice(size))
            held = rows_of(held, slice(size, None))
    yield held


def is_held(data: Any) -> bool:
    """Whether it is one batch of all the examples, such as (x, y), and no sequence of batches."""
    if not isinstance(data, tuple | list):
        return isinstance(data, (*ARRAYS, Mapping))
    if isinstance(data, Batch) or len(data) > _MOST_PARTS:
        return isinstance(data, Batch)
    arrays = [as_tensor(part) for part in data if isinstance(part, ARRAYS)]
    if len(data) == 2 and len(arrays) == 2:  # A DataLoader hands out its pairs as lists.
        return isinstance(data, tuple) or len({(a.shape[1:], a.dtype) for a in arrays}) > 1
    if len(arrays) < len(data):  # An array beside, say, a list of labels.
        return bool(arrays)
    # Batches are all of one kind. The parts of one batch are not, but are equally long.
    are_unlike = len({(a.ndim, a.dtype, is_mask(a)) for a in arrays}) > 1
    return are_unlike and len({a.shape[:1] for a in arrays}) == 1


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


class Parts:
    """Turns each item of one stream into a Batch, as its first item and `forward` suggest.

    After the inputs comes the label. A mask goes to the argument that is named like one. A second
    view or an index is left out, and named in a warning. If several parts may be the label, the
    labels are all of those, which only a loss of your own can take.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else unwrap(model)
        self._spare_keys: set[str] | None = None
        self._places: tuple[dict[str, int], list[int]] | None = None
        self._has_spare_views = False
        self._wants_targets: bool | None = None

    def __call__(self, item: Any) -> Batch:
        if isinstance(item, Mapping):
            x, y = self._of_mapping(item)
        elif isinstance(item, Batch):
            x, y = item
        else:
            x, y = self._of_sequence(item) if isinstance(item, tuple | list) else (item, None)
        if self._model is None or not (isinstance(y, ARRAYS) and y.ndim == 2):
            return Batch(x, y)
        if hasattr(self._model, "prepare_decoder_input_ids_from_labels"):
            return Batch(_with_decoder_inputs(self._model, x, as_tensor(y)), y)
        if self._wants_targets is None:
            self._wants_targets = _wants_targets(self._model, x, as_tensor(y))
        return Batch(_with_targets(self._model, x, y) if self._wants_targets else x, y)

    def _of_mapping(self, item: Mapping[str, Any]) -> tuple[Any, Any]:
        label = next((key for key in _LABEL_NAMES if key in item), None)
        inputs = {key: item[key] for key in item if key != label and tensors_in(item[key])}
        if self._spare_keys is None:
            self._spare_keys = _spare_keys(self._model, inputs)
        taken = {key: inputs[key] for key in inputs if key not in self._spare_keys}
        return taken, _as_labels(item[label]) if label else None

    def _of_sequence(self, item: Sequence[Any]) -> tuple[Any, Any]:
        if self._places is None:
            places = _input_places(self._model, item)
            self._places = places, _label_places(self._model, item, places)
            if self._model is not None and _are_views(item[0]) and _fails(self._model, item[0]):
                self._has_spare_views = True
                _warn(f"Each example has {len(item[0])} views, and the model takes one: the first.")
        x = item[0][0] if self._has_spare_views else _inputs_at(item, self._places[0])
        labels = tuple(_as_labels(item[i]) for i in self._places[1])
        return x, labels[0] if len(labels) == 1 else labels or None


def _spare_keys(model: nn.Module | None, inputs: dict[str, Any]) -> set[str]:
    """Those that the model cannot take. Any that may be a label or an input are refused."""
    if model is None or len(inputs) < 2:
        return set()
    named = arguments(model)
    if inputs.keys() <= named.keys() or not _fails(model, inputs):
        return set()
    taken = inputs.keys() & named.keys()
    if next(iter(named), None) not in taken:
        fitting = {key for key in inputs if not _fails(model, inputs[key], Exception)}
        taken = fitting if len(fitting) == 1 and not taken else set()
    elif MASKS.isdisjoint(named):
        taken |= inputs.keys() & MASKS
    spare, unfilled = inputs.keys() - taken, named.keys() - {*taken, *_LABEL_NAMES}
    if spare & {*_LABEL_NAMES}:
        raise ValueError(SEVERAL_LABELS)
    # A spare entry may be an optional input under another name. Hugging Face's are fixed.
    is_open = not hasattr(model, "config") and any(named[name] is None for name in unfilled)
    loses_mask = real_positions(None, inputs) is not None and MASKS.isdisjoint(taken)
    if not taken or is_open or loses_mask:
        raise ValueError(
            f"A batch has {[*inputs]}, and the model's forward takes {[*named]}. Give the "
            "batch's entries the names of those arguments, and leave out the others."
        )
    _warn(f"The model cannot take all of a batch, so {sorted(spare)} is left out.")
    return spare


def _input_places(model: nn.Module | None, item: Sequence[Any]) -> dict[str, int]:
    """The part of the item that each argument of `forward` gets."""
    defaults = {} if model is None or not isinstance(item[0], ARRAYS) else arguments(model)
    first, *names = [name for name in defaults if name not in _LABEL_NAMES] or [""]
    rest = {i: as_tensor(x) for i, x in enumerate(item) if names and i and isinstance(x, ARRAYS)}
    places = {first: 0}
    masks = [i for i, x in rest.items() if x.shape == item[0].shape[:2] and is_mask(x)]
    if masks and (name := next((n for n in names if n in REAL + PADDED), None)):
        # Token types look like a mask too, but mark fewer positions.
        places[name] = (min if name in PADDED else max)(masks, key=lambda i: int(rest[i].sum()))
        del rest[places[name]]
    for name, i in zip([name for name in names if name not in places], rest, strict=False):
        is_before_label = i < max(rest) and (rest[i].ndim > 1 or name in LENGTHS)
        if not (defaults[name] is ... or (defaults[name] is None and is_before_label)):
            break
        places[name] = i
    return places


def _inputs_at(item: Sequence[Any], places: dict[str, int]) -> Any:
    return {name: item[i] for name, i in places.items()} if len(places) > 1 else item[0]


def _label_places(
    model: nn.Module | None, item: Sequence[Any], places: dict[str, int]
) -> list[int]:
    """Of the parts that are no inputs, those that may be labels."""
    left = [i for i in range(len(item)) if i not in places.values()]
    if len(left) < 2:  # In (x, y) a y that is shaped like x is a target, as of an autoencoder.
        return left

    def is_spare(part: Any) -> bool:
        """Names, as of files, or a second view. One like the output may be a denoiser's target."""
        if not _are_views([item[0], part]):
            return isinstance(part, list | tuple) and all(isinstance(x, str) for x in part)
        return model is None or run_on_two(model, inputs).shape[1:] != part.shape[1:]

    inputs = _inputs_at(item, places)
    labels = [i for i in left if not is_spare(item[i])]
    if len(labels) > 1 and model is not None:
        labels = [i for i in labels if not _is_index(item[i], model, inputs)] or labels
    if spare := [str(i + 1) for i in left if i not in labels]:
        labelled = f", part {labels[0] + 1} is the label," if len(labels) == 1 else ""
        _warn(
            f"A batch has {len(item)} parts. The model's forward takes {len(places)}{labelled} "
            f"and part {' and '.join(spare)} is left out."
        )
    return labels


def _with_decoder_inputs(model: Any, x: Any, y: Tensor) -> dict[str, Any]:
    """Hugging Face's encoder-decoder models make these from the labels, which they do not get."""
    # A decoder looks only backwards, so masking what follows the last label changes no score.
    real = (y != UNSCORED).flip(1).cumsum(1).flip(1) > 0
    real[:, 0] = True
    tokens = model.prepare_decoder_input_ids_from_labels(y)
    made = {"decoder_input_ids": tokens, "decoder_attention_mask": real.long()}
    return made | (dict(x) if isinstance(x, Mapping) else {"input_ids": x})


def _wants_targets(model: nn.Module, x: Any, y: Tensor) -> bool:
    """Whether it answers only at the last position, as nanoGPT's forward(idx, targets=None)."""
    takes_targets = any(name in _LABEL_NAMES for name in [*arguments(model)][1:])
    if not takes_targets or isinstance(x, tuple | list) or y.shape[1] == 1:
        return False
    with suppress(Exception):  # A model that fails is called as usual, and then says what is wrong.
        tokens = tensors_in(x)[0]
        if tokens.shape == y.shape and not tokens.is_floating_point():
            alone = run_on_two(model, x).shape
            return alone[1:-1].numel() == 1 and alone[1:] != y.shape[1:]  # Not a multilabel one.
    return False


def _with_targets(model: nn.Module, x: Any, y: Any) -> dict[str, Any]:
    first, *others = arguments(model)
    name = next(name for name in others if name in _LABEL_NAMES)
    return {**(x if isinstance(x, Mapping) else {first: x}), name: y}


def _are_views(parts: Any) -> bool:
    """Whether it is a list of several arrays of floats that are shaped alike."""
    if not (isinstance(parts, tuple | list) and all(isinstance(x, ARRAYS) for x in parts)):
        return False
    kinds = {(x.shape, x.dtype) for x in tensors_in(parts)}
    return len(parts) > 1 and len(kinds) == 1 and as_tensor(parts[0]).is_floating_point()


def _is_index(part: Any, model: nn.Module, inputs: Any) -> bool:
    """Whole numbers that all differ, and that a classifier has too few outputs for."""
    if not isinstance(part, ARRAYS) or (numbers := as_tensor(part)).is_floating_point():
        return False
    are_distinct = numbers.shape == numbers.unique().shape
    return are_distinct and 1 < run_on_two(model, inputs)[0].numel() <= int(numbers.max())


def _fails(model: nn.Module, inputs: Any, error: type[Exception] = TypeError) -> bool:
    with suppress(error, AttributeError):
        run_on_two(model, inputs)
        return False
    return True


def _as_labels(labels: Any) -> Any:
    is_plain_list = isinstance(labels, list | tuple) and not tensors_in(labels)
    return as_tensor(labels, "Labels") if is_plain_list else labels


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def sample(data: Any, n_examples: int, seed: int = 0, model: nn.Module | None = None) -> Batch:
    """Copies of `n_examples` drawn from all of the data, in a random order.

    Only they are read, except from a stream. That is read to its end, which uses up a generator.
    If it goes on beyond 100,000 examples or 1 GB, the sample is of those, and they must be mixed.
    """
    return numbered_sample(data, n_examples, seed, model)[0]


def numbered_sample(
    data: Any, n_examples: int, seed: int = 0, model: nn.Module | None = None
) -> tuple[Batch, Tensor]:
    """A `sample`, and the row of each example in the data, or in a loader's dataset."""
    n = checks.whole("n_examples", n_examples)
    with seeded(derive_seed(seed, "sampling")), ExitStack() as stack:
        if isinstance(data, DataLoader):  # Its later epochs must stay as they would be.
            stack.enter_context(torch_internals.with_new_workers(data))
            sampler = getattr(data.batch_sampler, "sampler", data.sampler)
            for source in (data.generator, getattr(sampler, "generator", None)):
                if isinstance(source, torch.Generator):
                    stack.callback(source.set_state, source.get_state())
        drawn, rows = _drawn(data, n, seed, model)
        kept = [*batches(drawn, n, model)]
    whole = Batch(*mapped(Tensor.detach, joined(kept, model)))
    count = count_examples(whole)
    if len(rows) != count:  # An item of the dataset was not one example.
        rows = torch.arange(count, device=CPU)
    order = sampled_rows(count, n, seed)
    return rows_of(whole, order), rows[order]


def _drawn(data: Any, n: int, seed: int, model: nn.Module | None) -> tuple[Any, Tensor]:
    """The chosen examples, as data, and their rows."""
    if hasattr(data, "batches") and hasattr(data, "sample"):
        return data.sample(n, seed), sampled_rows(len(data), n, seed)
    loader = data if (examples := indexed(data)) is None else DataLoader(examples, n)
    if isinstance(loader, DataLoader) and (pool := _indices(loader)) is not None:
        rows = sampled_rows(len(pool), n, seed)
        chosen = [pool[row] for row in rows.tolist()]
        if all(isinstance(index, int) for index in chosen):
            rows = rows.new_tensor(chosen)
        # In one batch if its collate function takes several, as only that knows how to pad them.
        size = 1 if loader.batch_size == 1 else n
        return DataLoader(loader.dataset, size, sampler=chosen, collate_fn=loader.collate_fn), rows
    stream = own_batches(data, max(n, 256), Parts(model))
    parts = [*stream] if is_held(data) or isinstance(data, Sequence) else _start_of(stream, n)
    sizes = [*map(count_examples, parts)]
    is_chosen = torch.zeros(sum(sizes), dtype=torch.bool, device=CPU)
    is_chosen[sampled_rows(sum(sizes), n, seed)] = True
    return map(rows_of, parts, is_chosen.split(sizes)), is_chosen.nonzero()[:, 0]


def _indices(loader: DataLoader[Any]) -> Sequence[Any] | None:
    """Those that the loader visits, which may be only a part of its dataset."""
    source: Any = loader.batch_sampler
    sampler = getattr(source, "sampler", source)
    if isinstance(loader.dataset, IterableDataset) or not isinstance(sampler, Sized):
        return None
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))  # type: ignore[attr-defined]
    twin: Any = copy.copy(sampler)  # It may count its epochs.
    visited: Iterator[Any] = chain.from_iterable(twin) if sampler is source else iter(twin)
    return sorted(visited)


def sampled_rows(total: int, n: int, seed: int) -> Tensor:
    order = torch.randperm(total, generator=generator(seed, "sample"), device=CPU)
    return order[: checks.whole("n", n)]


def _start_of(stream: Iterator[Batch], n: int) -> list[Batch]:
    """Copies of its batches, to its end or until there are too many to hold."""
    parts, n_read, n_bytes = [], 0, 0
    for batch in stream:
        parts.append(Batch(*mapped(lambda x: x.detach().clone(), batch)))
        n_read += count_examples(batch)
        n_bytes += sum(x.nbytes for x in tensors_in(batch))
        if n_read >= n and (n_read > _MOST_EXAMPLES or n_bytes > _MOST_BYTES):
            _require_mixed(torch.cat([_marks(part) for part in parts]))
            break
    return parts


def _marks(batch: Batch) -> Tensor:
    """One number for each example's labels, or for its inputs if it has none."""
    values = (tensors_in(batch.labels) or tensors_in(batch.inputs))[0]
    values = values.reshape(len(values), -1)[:, :1024].to(CPU).double().nan_to_num()
    return values @ torch.arange(1, values.shape[1] + 1, device=CPU).double()


def _require_mixed(marks: Tensor) -> None:
    """In a random order, neighbours differ by twice the variance (von Neumann 1941)."""
    if marks.diff().square().mean() <= marks.var():
        raise ValueError(
            f"This stream goes on beyond {len(marks):,} examples, and those come sorted, so they "
            "do not stand for the rest. Shuffle it, or give a Dataset or a list of its batches."
        )


class Rows:
    """Joins batches in one block of the `expected` rows. `torch.cat` would hold all twice."""

    def __init__(self, expected: int) -> None:
        self._expected, self._count = expected, 0

    def __len__(self) -> int:
        return self._count

    def append(self, part: Tensor) -> None:
        if not self._count:  # The block waits for the second, so that its size can be refused.
            self._block, self._count = part.clone(), len(part)
            return
        if part.shape[1:] != self._block.shape[1:]:
            raise ValueError("The layers' sizes differ between batches. Pad all to one length.")
        if (end := self._count + len(part)) > len(self._block):
            size = self._expected if self._expected >= end else 2 * end
            held, self._block = self.joined, part.new_empty(size, *part.shape[1:])
            self._block[: self._count] = held
        self._block[self._count : end], self._count = part, end

    @property
    def joined(self) -> Tensor:
        return self._block[: self._count]
