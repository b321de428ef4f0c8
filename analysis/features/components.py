"""A model's features: the leading principal components of what its last linear layer receives."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing
from analysis.probing import Rows, Task
from analysis.progress import progress
from analysis.runtime import CPU, full_precision, require_memory, row_products, to_float64, to_numpy


def principal_components(activations: Iterable[ArrayLike], *, k: int = 50) -> xr.Dataset:
    """The `score` of each example on each model's top `k` components, and their `correlation`.

    `activations` has one (example, unit) array per model. Scores are centred and of length 1 over
    the examples. This is the costly part of the interaction tensor, and has no threshold.
    """
    checks.whole("k", k)
    parts = [component_scores(h, k, i) for i, h in enumerate(progress(activations, "components"))]
    if len(parts) < 2 or len({len(z) for z in parts}) > 1:
        raise ValueError(
            "Give the activations of at least two models on the same examples, not of "
            f"{[len(z) for z in parts]} examples."
        )
    n_models, size = len(parts), len(parts) * k
    n_bytes = size * (4.5 * size + 3.5 * len(parts[0])) * parts[0].element_size()
    require_memory(int(n_bytes), CPU, "The interaction tensor", "Lower k.")
    scores = torch.cat([z.T.to(parts[0]) for z in parts])
    correlation = to_numpy(row_products(scores).clamp(-1, 1)).reshape(n_models, k, n_models, k)
    axes = {"model": range(n_models), "component": range(k)}
    axes |= {f"other_{name}": values for name, values in axes.items()}
    return xr.Dataset(
        {
            "score": (("model", "component", "example"), to_numpy(scores).reshape(n_models, k, -1)),
            "correlation": (tuple(axes), correlation),
        },
        axes,
    )


def soft_overlap(a: ArrayLike, b: ArrayLike, *, k: int = 10) -> float:
    """The share of their top `k` components that two models' activations have in common.

    It is the sum of the squared correlations over k: 1 for one subspace, k / examples by chance.
    """
    checks.whole("k", k)
    first, second = (component_scores(h, k, i, at_most=True) for i, h in enumerate([a, b]))
    if len(first) != len(second):
        raise ValueError(f"Give the same examples to both, not {len(first)} and {len(second)}.")
    correlations = to_float64(first).T @ to_float64(second.to(first))
    return float(correlations.square().sum()) / max(1, *correlations.shape)


def component_scores(activations: Any, k: int, index: int = 0, at_most: bool = False) -> Tensor:
    """(example, component) of the model numbered `index`. `at_most` gives fewer at a lower rank."""
    h = probing.as_tensor(activations, "activations").detach()
    if h.ndim < 2:
        raise ValueError("activations must be a list with one (example, unit) array per model.")
    h = h.flatten(1).to(torch.promote_types(h.dtype, torch.float32))
    h = h - h.mean(0)
    h -= h.mean(0)  # The rounding of a large mean would otherwise pass for a component.
    largest = torch.stack(h.aminmax()).abs().amax()
    if not largest.isfinite():
        raise ValueError(f"The activations of model {index} hold NaN or infinity. Did it diverge?")
    h /= largest.clamp(min=torch.finfo(h.dtype).tiny)
    # The smaller Gram matrix, formed in the data's precision and solved in float64.
    wide = h.shape[1] > len(h)
    gram = row_products(h if wide else h.T)
    axes = torch.linalg.eigh(to_float64(gram)).eigenvectors.flip(1)[:, :k].to(h.dtype).to(h.device)
    with full_precision(h.device):
        scores = axes if wide else h @ axes
        lengths = (h.T @ axes if wide else scores).norm(dim=0)
    rank = int((lengths > 100 * torch.finfo(torch.float32).eps * lengths[0]).sum())
    if rank < k and not at_most:
        raise ValueError(
            f"k={k} is above the rank of model {index}'s centred activations, which is {rank} "
            f"({len(h)} examples of {h.shape[1]} units, some perhaps dead). Lower k."
        )
    return scores[:, :rank] / scores[:, :rank].norm(dim=0)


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
    n_bytes += 3 * n * max((r.rows.joined[0].nbytes for r in readers if r.positions), default=0)
    require_memory(n_bytes, first[0].device, "Holding the activations", "Use fewer examples.")


class _Reader:
    """Collects one borrowed model's activations and predictions, batch by batch."""

    def __init__(self, model: nn.Module, task: str | Task | None, n: int) -> None:
        self.model, self._task = model, task
        self.rows, self.predictions, self.labels = Rows(n), Rows(n), Rows(n)
        self.positions: probing.Positions | None = None
        self._are_finite: Tensor | bool = True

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
            self.positions = self.positions or probing.Positions(
                lambda x: {"": self._traced(x)[1]}, self.model, inputs, real
            )
            self.rows.append(self.positions.blanked("", received, real))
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
        return probing.filled(rows[:, ~rows.isnan().all(0)]) if self.positions else rows

    def _traced(self, inputs: Any) -> tuple[Tensor, Tensor]:
        output, origin = probing.traced(self.model, inputs)
        if origin.received is None or len(origin.received) != len(output):
            raise ValueError(
                "read_out needs a model that ends in a linear layer, with a row for each example. "
                "Collect this model's activations yourself."
            )
        return output, origin.received
