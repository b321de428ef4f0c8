"""The loss and the score of one model, which do not depend on how the data is batched."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analysis.probing.hooks import Intercepting
from analysis.probing.model import SEVERAL_LABELS, UNSCORED, main_tensor, take, tensors_in
from analysis.probing.padding import is_causal, real_positions
from analysis.probing.tasks import Task, UnclearTaskError, infer_task, is_squashed, kind_of_values
from analysis.runtime import to_float64

Loss = Callable[[Any, Any], Tensor]
Count = Callable[[slice], Tensor | None]  # The task's targets among some rows, if it is known.

_BY_CLASS = (F.cross_entropy, F.nll_loss)
_DISTANCES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_WIDENING = ["classes", "multilabel", "regression"]
_NO_LABELS = "The data has no labels. Pass (x, y), or batches that include labels."


class _OwnLoss:
    """A loss of the user's, and how much each batch weighs in it.

    torch's losses state what their mean is over, so we watch which it calls. Any other loss must
    prove to be a mean, on the two halves of each batch.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss, self.ignored, self.is_distance = loss, UNSCORED, False
        self._stated: tuple[Tensor, Tensor] | None = None  # The latest torch loss, and its count.
        self._unit: str | None = None  # What the earlier batches were a mean over.
        self._is_mean = True

    def __call__(self, output: Any, labels: Any) -> Tensor:
        """Of the whole output, or of its main tensor if the loss accepts only a tensor."""
        if labels is None:
            raise ValueError(_NO_LABELS)
        if self._loss is F.cross_entropy and main_tensor(output).shape[1:] == (1,):
            raise ValueError("The cross-entropy of one output is always 0. Give None as the loss.")
        try:
            value = self._loss(output, labels)
        except (TypeError, AttributeError) as error:
            if not isinstance(output, Tensor):
                return self(main_tensor(output), labels)
            if isinstance(labels, tuple):
                raise ValueError(SEVERAL_LABELS) from error
            raise
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ValueError("loss(output, y) must return one tensor: the mean over the examples.")
        return value.reshape(())

    @torch.no_grad()
    def weigh(self, output: Any, labels: Any, count: Count) -> tuple[Tensor, Tensor]:
        """The batch's loss, and how many targets that is a mean over."""
        value = self._watched(output, labels)
        if self._stated and self._stated[0].data_ptr() == value.data_ptr():
            return value, self._stated[1]
        whole = self._counts(output, count, slice(None))
        units = [unit for unit in whole if self._unit in (None, unit)]
        with suppress(TypeError, AttributeError, IndexError, RuntimeError):  # It takes no halves.
            middle = len(main_tensor(output)) // 2
            if middle and value.isfinite():
                a, m = self._of_rows(output, labels, count, slice(middle))
                b, n = self._of_rows(output, labels, count, slice(middle, None))
                means = {u: (a * m[u] + b * n[u]) / (m[u] + n[u]) for u in units}
                units = [u for u in units if abs(means[u] - value) <= 1e-4 * (abs(a) + abs(b))]
        self._is_mean &= bool(units)
        if self._unit and not self._is_mean:  # A single batch may have any loss.
            raise ValueError(
                "The loss is no mean over the examples or targets, so its value would depend on "
                "the batches. Make it a mean, or pass (x, y) and a batch_size that holds it all."
            )
        self._unit = units[0] if units else "examples"
        return value, whole[self._unit]

    def _of_rows(
        self, output: Any, labels: Any, count: Count, rows: slice
    ) -> tuple[Tensor, dict[str, Tensor]]:
        value = self._watched(take(output, rows), take(labels, rows))
        return value.nan_to_num(), self._counts(output, count, rows)

    def _counts(self, output: Any, count: Count, rows: slice) -> dict[str, Tensor]:
        """What the latest value may be a mean over."""
        main = torch.atleast_1d(main_tensor(output))
        counts = {
            "stated": self._stated[1] if self._stated else None,
            "targets": count(rows),
            "examples": main.new_full((), len(main[rows])),
        }
        return {unit: n for unit, n in counts.items() if n is not None}

    def _watched(self, output: Any, labels: Any) -> Tensor:
        self._stated = None
        with Intercepting(self._note):
            return self(output, labels)

    def _note(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        if function in _BY_CLASS + _DISTANCES + _BINARY:
            self.is_distance, y = function in _DISTANCES, args[1]
            count = result.new_full((), y.numel())
            if function in _BY_CLASS and not y.is_floating_point():
                self.ignored, weights = options["ignore_index"], options["weight"]
                scored = y != self.ignored
                if weights is not None:
                    scored = weights[y.long().where(scored, 0)].where(scored, 0)
                count = scored.sum()
            self._stated = (result, count) if options["reduction"] == "mean" else None
        return result


class Scoring:
    """Settles the task at the first batch. A `loss` of None is the task's own."""

    def __init__(self, model: nn.Module, loss: Loss | None, task: str | Task | None) -> None:
        self._model, self._given = model, task
        self._own = None if loss is None else _OwnLoss(loss)
        self.task: Task | None = None
        self._unclear: UnclearTaskError | None = None
        self._values_suited: str | None = None
        self._losses: list[Tensor] = []
        self._tasks_losses: list[Tensor] = []
        self.tallies: list[Tensor] = []  # The task's, of each batch.

    def loss(self, inputs: Any, output: Any, labels: Any) -> Tensor:
        """The mean over the batch."""
        if self._own is not None:
            return self._own(output, labels)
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
            raise ValueError(_NO_LABELS)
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
        if self._own is not None:
            own = self._own.weigh(output, labels, partial(self._count, inputs, output, labels))
            self._losses.append(_weighed(*own))
        y = self._targets_if_clear(inputs, output, labels)
        self.require_same_kind(labels)
        if y is not None and self.task is not None:
            if self._own is None or self.task.kind == "next_token":
                self._tasks_losses.append(_weighed(self.task.loss(main, y), self.task.count(y)))
            self.tallies.append(self.task.tally(main, y, top))

    def scores(self) -> dict[str, float]:
        """The mean `loss` and the task's scores, which are NaN if that is."""
        loss = _mean(self._losses or self._tasks_losses)
        if self.task is None:
            warnings.warn(f"There is only the loss, and no score. {self._unclear}", stacklevel=3)
            return {"loss": loss.item()}
        found = self.task.scores(torch.stack(self.tallies).sum(0))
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
            if self._own is None or self._given:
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
