"""The loss and the score of one model, batch after batch."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analysis.probing.calling import main_tensor, score
from analysis.probing.inferring import UnclearTaskError, infer_task, is_squashed, kind_of_values
from analysis.probing.losses import Loss, OwnLoss
from analysis.probing.nested import UNSCORED, tensors_in
from analysis.probing.padding import is_causal, real_positions
from analysis.probing.tasks import Task
from analysis.runtime import to_float64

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
