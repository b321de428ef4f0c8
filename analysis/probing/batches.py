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
    borrowed,
    count_examples,
    mapped,
    rows_of,
    run,
    tensors_in,
    unwrap,
)
from analysis.probing.padding import can_join, is_mask, joined, real_positions
from analysis.runtime import CPU, derive_seed, generator, seeded

_LABEL_NAMES = ("labels", "label", "target", "targets", "y")


class Parts:
    """Turns each item of one stream into a Batch, as its first item and `forward` suggest.

    After the inputs comes the label. A mask goes to the argument that is named like one. A second
    view or an index is left out, and named in a warning. If several parts may be the label, the
    labels are all of those, which only a loss of your own can take.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else unwrap(model)
        self._plan: tuple[dict[str, int], list[int]] | None = None
        self._takes_first_view: bool | None = None
        self._keys: Any = None  # Those of a mapping that the model takes, or ... for all.
        # Hugging Face's encoder-decoder models make these from the labels, which they do not get.
        self._decoder_inputs = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        self._wanted: list[str] | None = None  # The arguments for the tokens and their targets.

    def __call__(self, item: Any) -> Batch:
        x, y = batch = self._split(item)
        if self._decoder_inputs and isinstance(y, ARRAYS) and y.ndim == 2:
            return Batch(self._with_decoder_inputs(x, as_tensor(y)), y)
        if self._wanted is None:
            self._wanted = _wanting_targets(self._model, x, y) if self._model is not None else []
        return Batch(_with_targets(self._wanted, x, y), y) if self._wanted else batch

    def _split(self, item: Any) -> Batch:
        if isinstance(item, Mapping):
            key = next((key for key in _LABEL_NAMES if key in item), None)
            inputs = {name: item[name] for name in item if name != key and tensors_in(item[name])}
            labels = _as_labels(item[key]) if key else None
            self._keys = self._keys or self._taken_keys(inputs)
            return Batch(
                inputs if self._keys is ... else {k: inputs[k] for k in self._keys}, labels
            )
        if isinstance(item, Batch):
            return item
        if not isinstance(item, tuple | list):
            return Batch(item, None)
        places, labels = self._plan = self._plan or self._planned(item)
        x = {name: item[i] for name, i in places.items()} if len(places) > 1 else item[0]
        if isinstance(x, tuple | list) and self._has_spare_views(x):
            x = x[0]
        y = tuple(_as_labels(item[i]) for i in labels)
        return Batch(x, y[0] if len(y) == 1 else y or None)

    def _with_decoder_inputs(self, x: Any, y: Tensor) -> dict[str, Any]:
        assert self._decoder_inputs is not None
        # A decoder looks only backwards, so masking what follows the last label changes no score.
        real = (y != UNSCORED).flip(1).cumsum(1).flip(1) > 0
        real[:, 0] = True
        made = {"decoder_input_ids": self._decoder_inputs(y), "decoder_attention_mask": real.long()}
        return made | (dict(x) if isinstance(x, Mapping) else {"input_ids": x})

    def _planned(self, item: Sequence[Any]) -> tuple[dict[str, int], list[int]]:
        places, left = {"": 0}, list(range(1, len(item)))
        if self._model is not None and isinstance(item[0], ARRAYS):
            taken = arguments(self._model)
            if len(taken) > 1:
                places = _fed(taken, [as_tensor(p) if isinstance(p, ARRAYS) else p for p in item])
                left = [i for i in left if i not in places.values()]
        labels = left
        x = {name: item[i] for name, i in places.items()} if len(places) > 1 else item[0]
        if len(left) > 1:  # In (x, y) a y that is shaped like x is a target, as of an autoencoder.
            labels = [i for i in left if _is_data(item[i]) and not self._is_view(item, i, x)]
        if len(labels) > 1 and self._model is not None:
            labels = [i for i in labels if not _is_index(item[i], self._model, x)] or labels
        if spare := [i + 1 for i in left if i not in labels]:
            labelled = f", part {labels[0] + 1} is the label," if len(labels) == 1 else ""
            _warn(
                f"A batch has {len(item)} parts. The model's forward takes {len(places)}{labelled} "
                f"and part {' and '.join(map(str, spare))} is left out."
            )
        return places, labels

    def _is_view(self, item: Sequence[Any], i: int, x: Any) -> bool:
        """Shaped like the input, and not like the output, as a denoiser's target would be."""
        if not _are_views([item[0], item[i]]):
            return False
        return self._model is None or _on_two(self._model, x).shape[1:] != item[i].shape[1:]

    def _taken_keys(self, inputs: dict[str, Any]) -> Any:
        model = self._model
        if model is None or len(inputs) < 2 or inputs.keys() <= (named := arguments(model)).keys():
            return ...
        if not _fails(model, inputs):
            return ...
        taken = [key for key in inputs if key in named]
        if next(iter(named), None) not in taken:
            fitting = [key for key in inputs if not _fails(model, inputs[key], Exception)]
            taken = fitting if len(fitting) == 1 and not taken else []
        elif not MASKS & named.keys():
            taken += [key for key in inputs if key in MASKS]
        spare, unfilled = inputs.keys() - taken, named.keys() - {*taken, *_LABEL_NAMES}
        if spare & {*_LABEL_NAMES}:
            raise ValueError(SEVERAL_LABELS)
        # A spare entry may be an optional input under another name. Hugging Face's are fixed.
        is_open = not hasattr(model, "config") and any(named[name] is None for name in unfilled)
        loses_mask = real_positions(None, inputs) is not None and not MASKS & {*taken}
        if not taken or is_open or loses_mask:
            raise ValueError(
                f"A batch has {[*inputs]}, and the model's forward takes {[*named]}. Give the "
                "batch's entries the names of those arguments, and leave out the others."
            )
        _warn(f"The model cannot take all of a batch, so {sorted(spare)} is left out.")
        return taken

    def _has_spare_views(self, x: Sequence[Any]) -> bool:
        if self._takes_first_view is None:
            model = self._model
            self._takes_first_view = bool(model is not None and _are_views(x) and _fails(model, x))
            if self._takes_first_view:
                _warn(f"Each example has {len(x)} views, and the model takes one: the first.")
        return self._takes_first_view


def _fed(taken: Mapping[str, Any], item: Sequence[Any]) -> dict[str, int]:
    """Which part each argument gets. `taken` has their defaults, and ... where there is none."""
    names = [name for name in taken if name not in _LABEL_NAMES] or [*taken]
    places = {names[0]: 0}
    rest = [i for i, part in enumerate(item) if i and isinstance(part, Tensor)]
    masks = [i for i in rest if item[i].shape == item[0].shape[:2] and is_mask(item[i])]
    if masks and (name := next((n for n in names if n in REAL + PADDED), None)):
        # Token types look like a mask too, but mark fewer positions.
        place = (min if name in PADDED else max)(masks, key=lambda i: int(item[i].sum()))
        places[name] = rest.pop(rest.index(place))
    for name in [name for name in names if name not in places]:
        is_before_label = len(rest) > 1 and (item[rest[0]].ndim > 1 or name in LENGTHS)
        if not (rest and (taken[name] is ... or (taken[name] is None and is_before_label))):
            break
        places[name] = rest.pop(0)
    return places


def _wanting_targets(model: nn.Module, x: Any, y: Any) -> list[str]:
    """The tokens' and the targets' argument, if only with both is there an answer at each position.

    nanoGPT's forward(idx, targets=None) otherwise answers only at the last.
    """
    taken, given = arguments(model), tensors_in(x)
    name = next((name for name in taken if name in _LABEL_NAMES and taken[name] is None), None)
    if not (name and given and isinstance(y, Tensor) and y.ndim == 2 and len(y)):
        return []
    if given[0].shape != y.shape or given[0].is_floating_point() or isinstance(x, tuple | list):
        return []
    names, (x, y) = [next(iter(taken)), name], rows_of(Batch(x, y), [0, -1])
    # A model that fails here is called as usual, and then says what is wrong.
    with suppress(Exception), borrowed(model, batch_statistics=True):
        if (alone := run(model, x)).shape[1:-1].numel() == 1:
            both = run(model, _with_targets(names, x, y))
            return names if both.shape == (*y.shape, alone.shape[-1]) != alone.shape else []
    return []


def _with_targets(names: list[str], x: Any, y: Tensor) -> dict[str, Any]:
    return {**(x if isinstance(x, Mapping) else {names[0]: x}), names[1]: y}


def _are_views(parts: Sequence[Any]) -> bool:
    tensors = [as_tensor(part) for part in parts if isinstance(part, ARRAYS)]
    alike = len({(t.shape, t.dtype) for t in tensors}) == 1
    return len(tensors) == len(parts) > 1 and alike and tensors[0].is_floating_point()


def _is_data(part: Any) -> bool:
    """Not names, such as those of the examples' files."""
    return not (isinstance(part, list | tuple) and all(isinstance(x, str) for x in part))


def _is_index(part: Any, model: nn.Module, inputs: Any) -> bool:
    """Whole numbers that all differ, and that a classifier has too few outputs for."""
    if not isinstance(part, ARRAYS) or (numbers := as_tensor(part)).is_floating_point():
        return False
    if numbers.ndim != 1 or len(numbers.unique()) < len(numbers):
        return False
    return 1 < _on_two(model, inputs)[0].numel() <= int(numbers.max())


def _on_two(model: nn.Module, inputs: Any) -> Tensor:
    with borrowed(model, batch_statistics=True):
        return run(model, mapped(lambda x: x[[0, -1]] if x.ndim else x, inputs))


def _fails(model: nn.Module, inputs: Any, errors: Any = (TypeError, AttributeError)) -> bool:
    try:
        _on_two(model, inputs)
    except errors:
        return True
    return False


def _as_labels(labels: Any) -> Any:
    is_plain_list = isinstance(labels, list | tuple) and not tensors_in(labels)
    return as_tensor(labels, "Labels") if is_plain_list else labels


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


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


_MOST_EXAMPLES, _MOST_BYTES = 100_000, 2**30  # Read from a stream, which may never end.


def sample(data: Any, n_examples: int, seed: int = 0, model: nn.Module | None = None) -> Batch:
    """Copies of `n_examples` drawn from all of the data, in a random order.

    Only they are read, except from a stream. That is read to its end, which uses up a generator.
    If it goes on beyond 100,000 examples or 1 GB, the sample is of those, and they must be mixed.
    """
    n = checks.whole("n_examples", n_examples)
    with seeded(derive_seed(seed, "sampling")), ExitStack() as stack:
        if isinstance(data, DataLoader):
            _keep_order(data, stack)
        drawn = _drawn(data, n, seed, model)
        if drawn is None:
            kept = _from_stream(batches(data, max(n, 256), model), n, seed)
        else:
            kept = [*batches(drawn, n, model)]
        is_ragged = not all(can_join(kept[0], batch, model) for batch in kept)
        if is_ragged and isinstance(drawn, DataLoader) and drawn.batch_size != 1:
            # Only its collate function knows how these examples are padded.
            together = DataLoader(
                drawn.dataset, n, sampler=drawn.sampler, collate_fn=drawn.collate_fn
            )
            kept = [*batches(together, n, model)]
    whole = Batch(*mapped(Tensor.detach, joined(kept, model)))
    return rows_of(whole, _rows(count_examples(whole), n, seed))


def _from_stream(stream: Iterator[Batch], n: int, seed: int) -> list[Batch]:
    """Each example draws a lot, and those with the n lowest are kept."""
    source, limit = generator(seed, "lots"), 1.0
    held: list[tuple[Batch, Tensor]] = []
    marks: list[Tensor] = []
    n_read = n_bytes = n_held = 0
    for batch in stream:
        lots = torch.rand(count_examples(batch), generator=source, device=CPU, dtype=torch.float64)
        n_held += int((lots <= limit).sum())
        held += _below(limit, [(batch, lots)])
        if n_held > 2 * n:
            limit, n_held = _nth_lot(held, n), n
            held = _below(limit, held)
        marks.append(_marks(batch))
        n_read, n_bytes = n_read + len(lots), n_bytes + sum(x.nbytes for x in tensors_in(batch))
        if n_read >= n and (n_read > _MOST_EXAMPLES or n_bytes > _MOST_BYTES):
            _require_mixed(torch.cat(marks))
            break
    return [batch for batch, _ in _below(_nth_lot(held, n), held)]


def _below(limit: float, held: list[tuple[Batch, Tensor]]) -> list[tuple[Batch, Tensor]]:
    chosen = ((batch, lots, lots <= limit) for batch, lots in held)
    return [(rows_of(batch, rows), lots[rows]) for batch, lots, rows in chosen if rows.any()]


def _nth_lot(held: list[tuple[Batch, Tensor]], n: int) -> float:
    return torch.cat([lots for _, lots in held]).sort().values[:n][-1].item()


def _marks(batch: Batch) -> Tensor:
    """One number for each example's labels, or for its inputs if it has none."""
    values = (tensors_in(batch.labels) or tensors_in(batch.inputs))[0].detach()
    values = values.reshape(len(values), -1)[:, :1024].to(CPU).double().nan_to_num()
    return values @ torch.arange(1, values.shape[1] + 1, device=CPU).double()


def _require_mixed(marks: Tensor) -> None:
    """In a random order, neighbours differ by twice the variance (von Neumann 1941)."""
    if marks.diff().square().mean() <= marks.var():
        raise ValueError(
            f"This stream goes on beyond {len(marks):,} examples, and those come sorted, so they "
            "do not stand for the rest. Shuffle it, or give a Dataset or a list of its batches."
        )


def _drawn(data: Any, n: int, seed: int, model: nn.Module | None) -> Any:
    """The chosen examples as data, or None for a stream."""
    if hasattr(data, "batches") and hasattr(data, "sample"):
        return data.sample(n, seed)
    if is_held(data) or (isinstance(data, Sequence) and not isinstance(data, str)):
        parts = [*own_batches(data, n, Parts(model))]
        sizes = [*map(count_examples, parts)]
        is_chosen = torch.zeros(sum(sizes), dtype=torch.bool, device=CPU)
        is_chosen[_rows(sum(sizes), n, seed)] = True
        return map(rows_of, parts, is_chosen.split(sizes))
    loader = data if (examples := indexed(data)) is None else DataLoader(examples, n)
    if not isinstance(loader, DataLoader) or (pool := _indices(loader)) is None:
        return None
    chosen = [pool[row] for row in _rows(len(pool), n, seed).tolist()]
    size = loader.batch_size or n
    return DataLoader(loader.dataset, size, sampler=chosen, collate_fn=loader.collate_fn)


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


def _rows(total: int, n: int, seed: int) -> Tensor:
    return torch.randperm(total, generator=generator(seed, "sample"), device=CPU)[:n]


def _keep_order(loader: DataLoader[Any], stack: ExitStack) -> None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    sources: Iterable[Any] = [loader.generator, getattr(sampler, "generator", None)]
    for source in (s for s in sources if isinstance(s, torch.Generator)):
        stack.callback(source.set_state, source.get_state())
    # Workers that persist would keep the seeds of this pass.
    stack.callback(setattr, loader, "_iterator", loader._iterator)
    loader._iterator = None


class Rows:
    """One block for the `expected` rows. A list and `torch.cat` would hold everything twice."""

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
