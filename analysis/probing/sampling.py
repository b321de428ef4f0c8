"""A seeded sample of all of someone's data, which leaves the order of their batches as it is."""

import copy
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from analysis import checks
from analysis.probing.batches import batches, indexed, is_held, own_batches
from analysis.probing.nested import Batch, count_examples, mapped, rows_of, tensors_in
from analysis.probing.padding import can_join, joined
from analysis.probing.parts import Parts
from analysis.runtime import CPU, derive_seed, generator, seeded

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
