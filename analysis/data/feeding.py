"""The endless batches of a training run, from which a resumed run can skip those it has had."""

from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from analysis import probing
from analysis.cache import keys
from analysis.data.images import ImageStream
from analysis.data.splits import Split
from analysis.runtime import CPU, generator


def epochs(n: int, size: int, seed: int) -> Iterator[Tensor]:
    """The rows (batch, example) that `train` visits in each epoch over n examples."""
    shuffler, size = generator(seed, "order"), min(size, n)
    while True:
        # Full batches only, as batch norm needs. Each epoch leaves out other examples.
        yield torch.randperm(n, generator=shuffler, device=CPU)[: n - n % size].reshape(-1, size)


class Batches:
    """Examples are reshuffled each epoch. An iterable of batches starts again when it ends."""

    def __init__(self, data: Any, model: nn.Module, size: int, seed: int) -> None:
        self._parts = probing.Parts(model)
        self._data = probing.Batch(data.x, data.y) if isinstance(data, Split) else data
        if probing.is_held(self._data):
            self._data = self._parts(self._data)
        self._model, self._size, self._seed = model, size, seed
        self._stream = self._from(0)
        self._first: Any = None
        self._is_repeatable = True

    def __next__(self) -> Any:
        if self._first is not None:
            return next(self._stream)
        state, self._first = torch.get_rng_state(), next(self._stream)
        self._is_repeatable = torch.equal(state, torch.get_rng_state())
        return self._first

    @property
    def labels(self) -> Any:
        """All of them, if they are in memory."""
        return getattr(self._data, "labels" if isinstance(self._data, probing.Batch) else "y", None)

    @property
    def fingerprint(self) -> str | None:
        """After the first batch. None if the order comes from torch's global generator."""
        if not self._is_repeatable:
            return None
        whole = self._data if isinstance(self._data, probing.Batch) else self.labels
        return keys.of_tensors(probing.tensors_in([self._first, whole]))

    def go_to(self, taken: int) -> None:
        """After the first batch, go on as if this many had been taken."""
        if isinstance(self._data, probing.Batch | ImageStream):
            self._stream = self._from(taken)
        else:
            next(islice(self._stream, taken - 1, taken - 1), None)

    def _from(self, start: int) -> Iterator[Any]:
        data: Any = self._data
        size = self._size
        if isinstance(data, ImageStream):
            data = data.training_batches(size, self._seed, start)
        elif (dataset := probing.indexed(data)) is not None:
            shuffled = (
                rows for epoch in epochs(len(data), size, self._seed) for rows in epoch.tolist()
            )
            data = DataLoader(dataset, batch_sampler=shuffled, generator=generator(0))
        if not isinstance(data, probing.Batch):
            while True:
                own = probing.own_batches(data, size, self._parts)
                yield from (probing.placed(batch, self._model) for batch in own)
        if not (n := probing.count_examples(data)):
            raise ValueError("The training data holds no examples.")
        device, dtype = probing.placement(self._model)
        examples = probing.mapped(
            lambda t: t.to(device, dtype if t.is_floating_point() else None), data
        )
        order = (rows for epoch in epochs(n, size, self._seed) for rows in epoch.to(device))
        x, y = examples
        are_plain = isinstance(x, Tensor) and isinstance(y, Tensor)
        for rows in islice(order, start, None):
            if are_plain:  # Several times as fast, which a small network notices.
                yield x.index_select(0, rows), y.index_select(0, rows)
            else:
                yield probing.mapped(itemgetter(rows), examples)
