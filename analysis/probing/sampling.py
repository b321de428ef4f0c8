"""A seeded sample of all of someone's data, which leaves the order of their batches as it is."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from analysis import checks
from analysis.probing.batches import batches, indexed, is_held, own_batches
from analysis.probing.borrowing import borrowed
from analysis.probing.calling import run
from analysis.probing.nested import Batch, count_examples, mapped, rows_of
from analysis.probing.padding import can_join, joined
from analysis.probing.parts import Parts
from analysis.runtime import CPU, derive_seed, generator, seeded


def sample(data: Any, n_examples: int, seed: int = 0, model: nn.Module | None = None) -> Batch:
    """Copies of `n_examples` drawn from all of the data, in a random order. Only they are read.

    A stream can only give its first examples, and a warning says if those lack most classes.
    Where the examples differ in shape, the sample has those of the first one's.
    """
    n = checks.whole("n_examples", n_examples)
    with seeded(derive_seed(seed, "sampling")), ExitStack() as stack:
        if isinstance(data, DataLoader):
            _keep_order(data, stack)
        drawn, kept = _drawn(data, n, seed, model), list[Batch]()
        for batch in batches(data if drawn is None else drawn, n, model):
            if kept and not can_join(kept[0], batch, model):
                break
            kept.append(batch)
            if sum(map(count_examples, kept)) >= n:
                break
    whole = Batch(*mapped(Tensor.detach, joined(kept, model)))
    total = count_examples(whole)
    if drawn is None and model is not None and total >= n:
        _warn_if_classes_lack(rows_of(whole, slice(n)), model)
    return rows_of(whole, _rows(min(n, total), n, seed))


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


def _warn_if_classes_lack(first: Batch, model: nn.Module) -> None:
    y = first.labels
    if not isinstance(y, Tensor) or y.is_floating_point() or y.numel() != len(y):
        return
    with borrowed(model) as model:
        n_classes = max(2, run(model, rows_of(first, [0, -1]).inputs)[0].numel())
    if (found := len(y.unique())) <= min(n_classes, len(y) / 2) / 2:
        warnings.warn(
            f"The first {len(y):,} examples of this stream have {found} of {n_classes} classes, "
            "and a stream gives no others. Shuffle it, or give a Dataset.",
            stacklevel=4,
        )
