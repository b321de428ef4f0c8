"""The loss and the score of one model, which do not depend on how the data is batched."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from analysis.probing.model import UNSCORED, main_tensor, mapped, score, tensors_in
from analysis.probing.padding import is_causal, real_positions
from analysis.probing.tasks import Task, UnclearTaskError, infer_task, is_squashed, kind_of_values
from analysis.runtime import to_float64

Loss = Callable[[Any, Any], Tensor]
Count = Callable[[slice], Tensor | None]  # The task's targets among some rows, if it is known.

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_DISTANCES = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_BINARY = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)


class OwnLoss(TorchFunctionMode):
    """Watches which of torch's losses it calls, since those state what their mean is over.

    Any other loss must prove to be a mean, on the two halves of each batch.
    """

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self._loss, self.ignored, self.is_distance = loss, UNSCORED, False
        self._called: tuple[Tensor, Tensor] | None = None  # The last one's result and count.
        self._way: str | None = None
        self._n_batches, self._is_mean = 0, True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(options := kwargs or {}))
        if func in _BY_CLASS + _DISTANCES + _BINARY:
            self.is_distance, y = func in _DISTANCES, args[1]
            count = result.new_full((), y.numel())
            if func in _BY_CLASS and not y.is_floating_point():
                self.ignored, weights = options["ignore_index"], options["weight"]
                scored = y != self.ignored
                count = (scored if weights is None else scored * weights[y.long() * scored]).sum()
            self._called = (result, count) if options["reduction"] == "mean" else None
        return result

    @torch.no_grad()
    def weigh(self, output: Any, labels: Any, count: Count) -> tuple[Tensor, Tensor]:
        """The batch's loss, and how many targets that is a mean over."""
        value = self._watched(output, labels)
        if self._called and self._called[0].data_ptr() == value.data_ptr():
            return value, self._called[1]
        whole = self._counts(output, count, slice(None))
        fitting = [way for way in whole if way == (self._way or way)]
        with suppress(TypeError, AttributeError, IndexError, RuntimeError):  # It takes no halves.
            fitting = self._ways_that_add_up(fitting, value, output, labels, count)
        self._n_batches, self._is_mean = self._n_batches + 1, self._is_mean and bool(fitting)
        if not self._is_mean and self._n_batches > 1:
            raise ValueError(
                "The loss is no mean over the examples or targets, so its value would depend on "
                "the batches. Make it a mean, or pass (x, y) and a batch_size that holds it all."
            )
        self._way = next(iter(fitting), "examples")
        return value, whole[self._way]

    def _watched(self, output: Any, labels: Any) -> Tensor:
        self._called = None
        with self:
            return score(self._loss, output, labels)

    def _counts(self, output: Any, count: Count, rows: slice) -> dict[str, Tensor]:
        """What the latest value may be a mean over."""
        main = torch.atleast_1d(main_tensor(output))
        counts = {
            "stated": self._called and self._called[1],
            "targets": count(rows),
            "examples": main.new_full((), len(main[rows])),
        }
        return {way: n for way, n in counts.items() if n is not None}

    def _ways_that_add_up(
        self, ways: list[str], value: Tensor, output: Any, labels: Any, count: Count
    ) -> list[str]:
        main = torch.atleast_1d(main_tensor(output))
        if len(main) < 2 or not value.isfinite():
            return ways
        halves = []
        for rows in (slice(len(main) // 2), slice(len(main) // 2, None)):
            part = mapped(lambda x, rows=rows: x[rows] if x.ndim else x, (output, labels))
            halves.append((self._watched(*part).nan_to_num(), self._counts(output, count, rows)))
        (a, first), (b, second) = halves
        means = {w: (a * first[w] + b * second[w]) / (first[w] + second[w]) for w in ways}
        return [way for way in ways if (means[way] - value).abs() <= 1e-4 * (a.abs() + b.abs())]


_WIDENING = ["classes", "multilabel", "regression"]


class Scoring:
    """Settles the task at the first batch. A `loss` of None is the task's own."""

    def __init__(self, model: nn.Module, loss: Loss | None, task: str | Task | None) -> None:
        self._model, self._loss, self._given = model, loss, task
        self._own = None if loss is None else OwnLoss(loss)
        self.task: Task | None = None
        self._unclear: UnclearTaskError | None = None
        self._values_suited: str | None = None
        self._losses: list[Tensor] = []
        self._tasks_losses: list[Tensor] = []
        self._tallies: list[Tensor] = []

    def loss(self, inputs: Any, output: Any, labels: Any) -> Tensor:
        """The mean over the batch."""
        if self._loss is not None:
            return score(self._loss, output, labels)
        y = self.targets(inputs, output := main_tensor(output), labels)
        assert self.task is not None
        return self.task.loss(output, y)

    def weight(self, inputs: Any, output: Any, labels: Any) -> Tensor:
        """How many targets that mean is over, up to a factor that all batches share."""
        if self._own is not None:
            return self._own.weigh(output, labels, partial(self._count, inputs, output, labels))[1]
        y = self.targets(inputs, main_tensor(output), labels)
        assert self.task is not None
        return self.task.count(y)

    def targets(self, inputs: Any, output: Tensor, labels: Any) -> Tensor:
        if labels is None and self._predicts_its_inputs():
            labels = tensors_in(inputs)[0]
        if labels is None:
            raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
        if self._own and self._own.ignored != UNSCORED and isinstance(labels, Tensor):
            labels = labels.long().where(labels != self._own.ignored, UNSCORED)
        if self.task is None:
            self.task = self._inferred(inputs, output, labels)
            is_by_values = not self._given and self.task.kind != "regression"
            if is_by_values and labels.numel() == output.numel():
                self._values_suited = kind_of_values(labels)
        is_decoded = isinstance(inputs, dict) and "decoder_input_ids" in inputs  # Not the mask's.
        is_masked = (self.task.positions or self.task.is_by_token) and not is_decoded
        real = real_positions(self._model, inputs) if is_masked else None
        return self.task.targets(output, labels, real)

    def require_same_kind(self, labels: Any) -> None:
        """A first batch of zeros and ones can hide that later labels are more than that."""
        if self._values_suited and isinstance(labels, Tensor):
            first, found = self._values_suited, kind_of_values(labels)
            if _WIDENING.index(found) > _WIDENING.index(first):
                raise UnclearTaskError(f"The first labels suit {first}, and others {found}.")

    def add(self, inputs: Any, output: Any, labels: Any, top: int = 1) -> None:
        """Count a batch towards the `scores`."""
        main = main_tensor(output)
        if self._own is None:
            y: Tensor | None = self.targets(inputs, main, labels)
        else:
            own = self._own.weigh(output, labels, partial(self._count, inputs, output, labels))
            self._losses.append(_weighed(*own))
            y = self._targets_if_clear(inputs, output, labels)
        self.require_same_kind(labels)
        if y is not None and self.task is not None:
            if self._own is None or self.task.kind == "next_token":
                self._tasks_losses.append(_weighed(self.task.loss(main, y), self.task.count(y)))
            self._tallies.append(self.task.tally(main, y, top))

    def scores(self) -> dict[str, float]:
        """The mean `loss` and the task's scores, which are NaN if that is."""
        loss = _mean(self._losses or self._tasks_losses)
        if self.task is None:
            warnings.warn(f"There is only the loss, and no score. {self._unclear}", stacklevel=3)
            return {"loss": loss.item()}
        found = self.task.scores(torch.stack(self._tallies).sum(0))
        if self.task.kind == "next_token":
            found["perplexity"] = _mean(self._tasks_losses).exp().item()
        return {"loss": loss.item()} | (dict.fromkeys(found, math.nan) if loss.isnan() else found)

    def _inferred(self, inputs: Any, output: Tensor, labels: Any) -> Task:
        """A loss such as the squared error states that zeros and ones are values, not classes."""
        if self._own and self._own.is_distance and not self._given and isinstance(labels, Tensor):
            is_by_value = labels.numel() == output.numel() and kind_of_values(labels) != "classes"
            if is_by_value and not is_squashed(self._model, inputs, output.detach()):
                return infer_task(self._model, inputs, output, labels, "regression")
        return infer_task(self._model, inputs, output, labels, self._given)

    def _count(self, inputs: Any, output: Any, labels: Any, rows: slice) -> Tensor | None:
        y = self._targets_if_clear(inputs, output, labels)
        return None if y is None or self.task is None else self.task.count(y[rows])

    def _targets_if_clear(self, inputs: Any, output: Any, labels: Any) -> Tensor | None:
        """A loss of your own can do without the task."""
        try:
            return None if self._unclear else self.targets(inputs, main_tensor(output), labels)
        except UnclearTaskError as error:
            if self._loss is None or self._given:
                raise
            self._unclear = error
            return None

    def _predicts_its_inputs(self) -> bool:
        kind = getattr(self.task or self._given, "kind", self._given)
        return kind == "next_token" if kind else is_causal(self._model)


def _weighed(loss: Tensor, weight: Tensor) -> Tensor:
    return torch.stack([(loss * weight).where(weight > 0, 0), weight])


def _mean(weighed: list[Tensor]) -> Tensor:
    total, weight = to_float64(torch.stack(weighed)).sum(0)
    return total / weight
