"""What a classifier's last linear layer receives, and what it predicts."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.probing import Rows, Task
from analysis.progress import progress
from analysis.runtime import require_memory


def read_out(
    model: nn.Module, data: Any, *, batch_size: int = 1024, task: str | Task | None = None
) -> tuple[Tensor, Tensor]:
    """The penultimate activations (example, unit), and each example's prediction.

    That is a class, a row of them for several labels, or a regression's output. Without labels or
    a `task`, the model is taken for a classifier.
    """
    activations, predictions, _ = read_out_all([model], data, batch_size, task)
    return activations[0], predictions[0]


def read_out_all(
    models: Sequence[nn.Module], data: Any, batch_size: int, task: str | Task | None = None
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Each model's activations, predictions(model, example) and the labels, if there are any.

    The data is read once, so a shuffling loader still shows every model the same examples.
    """
    if not models:
        raise ValueError("The list of models is empty. Give at least two.")
    with ExitStack() as stack:
        n = probing.known_size(data)
        readers = [_Reader(stack.enter_context(probing.borrowed(m)), task, n) for m in models]
        stream = probing.at_layer(readers[0].model, data, None, batch_size)[1]
        for i, batch in enumerate(progress(stream, "activations")):
            for reader in readers:
                reader.read(batch)
            if not i:
                _require_room(readers, n)
    device = readers[0].rows.joined.device
    predictions = torch.stack([reader.predictions.joined.to(device) for reader in readers])
    truth = readers[0].labels.joined if readers[0].labels else None
    return [reader.activations() for reader in readers], predictions, truth


def _require_room(readers: list["_Reader"], n: int) -> None:
    """For the rest of the rows and predictions, a batch's copies, and those that fill padding."""
    first = [reader.rows.joined for reader in readers]
    n_bytes = sum((n - len(x)) * (x[0].nbytes + 32) for x in first)
    n_bytes += 4 * max(x.nbytes for x in first) + 2**24
    n_bytes += 3 * n * max(r.rows.joined[0].nbytes * bool(r._positions) for r in readers)
    require_memory(n_bytes, first[0].device, "Holding the activations", "Use fewer examples.")


class _Reader:
    def __init__(self, model: nn.Module, task: str | Task | None, n: int) -> None:
        self.model, self._task = model, task
        self.rows, self.predictions, self.labels = Rows(n), Rows(n), Rows(n)
        self._positions: probing.Positions | None = None
        self._are_finite: Any = True

    def read(self, batch: probing.Batch) -> None:
        inputs, labels = batch
        output, received = self._traced(inputs)
        y = probing.placed(labels, self.model) if probing.tensors_in(labels) else None
        y = y if isinstance(y, Tensor) else None
        try:
            task = self._task = probing.infer_task(self.model, inputs, output, y, self._task)
        except probing.UnclearTaskError:
            if self._task:
                raise
            task, y = probing.infer_task(self.model, inputs, output, None), None  # Another task's.
        if task.is_by_token or task.positions:
            raise ValueError(
                "read_out needs one answer for each example, and this model gives one at each "
                "position. Collect its activations yourself."
            )
        real = probing.real_positions(self.model, inputs) if received.ndim > 2 else None
        if real is None:
            self.rows.append(received.flatten(1))
        else:
            self._positions = self._positions or probing.Positions(
                lambda x: {"": self._traced(x)[1]}, self.model, inputs, real
            )
            self.rows.append(self._positions.blanked("", received, real))
        self._are_finite &= ~output.isnan().any()
        self.predictions.append(task.predictions(output))
        if y is not None:
            y = task.targets(output, y, None)
            is_soft = y.is_floating_point() and task.kind != "regression"
            self.labels.append(y.argmax(1) if is_soft else y)

    def activations(self) -> Tensor:
        if not self._are_finite:
            raise ValueError("A model's output is NaN, so it predicts nothing. Did it diverge?")
        rows, self.rows = self.rows.joined, Rows(0)
        return probing.filled(rows[:, ~rows.isnan().all(0)]) if self._positions else rows

    def _traced(self, inputs: Any) -> tuple[Tensor, Tensor]:
        output, origin = probing.traced(self.model, inputs)
        if origin.received is None or len(origin.received) != len(output):
            raise ValueError(
                "read_out needs a model that ends in a linear layer, with a row for each example. "
                "Collect this model's activations yourself."
            )
        return output, origin.received
