"""What a model's outputs mean: its predictions, its loss and its score."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, pad

from analysis import checks
from analysis.probing.nested import UNSCORED
from analysis.runtime import to_float64

TASKS = ("classes", "multilabel", "regression", "tokens", "next_token")


@dataclass(frozen=True)
class Task:
    """Usually inferred. Wherever there is a `task`, give its `kind`, or one of these.

    kind           "classes": one for each example, or one for each of several factors;
                   "multilabel": a yes or no for each output; "regression";
                   "tokens": a class at each position; "next_token": the token that follows it.
    class_axis     1, or -1 for (example, position, class). None where each output is one logit.
    probabilities  whether the outputs have been through a softmax or sigmoid.
    shifted        for "next_token", whether the labels are already the tokens that follow.
    positions      whether the labels' second axis is that of the inputs' padding.
    """

    kind: str
    class_axis: int | None = 1
    probabilities: bool = False
    shifted: bool = False
    positions: bool = False

    def __post_init__(self) -> None:
        checks.one_of("task", self.kind, TASKS)

    @property
    def is_by_token(self) -> bool:
        return self.kind in ("tokens", "next_token")

    def logits(self, output: Tensor) -> Tensor:
        """As (example, class, ...), whatever the model gives. One logit becomes two."""
        axis = self.class_axis
        scores = torch.atleast_1d(output).unsqueeze(1) if axis is None else output.movedim(axis, 1)
        if self.probabilities:
            scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores

    def predictions(self, output: Tensor) -> Tensor:
        """Class numbers, or for a regression the output itself."""
        return output if self.kind == "regression" else self.logits(output).argmax(1)

    def targets(self, output: Tensor, labels: Tensor, real: Tensor | None) -> Tensor:
        """The labels shaped like the predictions, and UNSCORED or NaN where they do not count."""
        is_along = real is not None and real.shape == labels.shape[:2]
        real = real if is_along and (self.positions or self.is_by_token) else None
        if self.kind == "regression":
            y = labels.reshape(output.shape).to(output.dtype)
            return y if real is None else y.where(_leading(real, y), torch.nan)
        logits = self.logits(output)
        if labels.shape == logits.shape:  # One-hot or soft.
            return labels.to(logits.dtype)
        y = labels.reshape(len(logits), *logits.shape[2:]).long()
        y = y if real is None else y.where(_leading(real, y), UNSCORED)
        if self.kind == "next_token" and not self.shifted:
            y = pad(y[:, 1:], (0, 1), value=UNSCORED)
            return y if real is None else y.where(real, UNSCORED)
        return y

    def loss(self, output: Tensor, y: Tensor) -> Tensor:
        """The mean squared error or cross-entropy, against `targets`."""
        if self.kind == "regression":
            if not self.positions:
                return mse_loss(output, y)
            known = ~y.isnan()
            return (output.where(known, 0) - y.where(known, 0)).square().sum() / known.sum()
        logits = self.logits(output)
        if self.class_axis == -1 and not y.is_floating_point():  # Spares a copy of the logits.
            return cross_entropy(logits.movedim(1, -1).flatten(0, -2), y.flatten())
        return cross_entropy(logits, y)

    def count(self, y: Tensor) -> Tensor:
        """Of the targets that count, by which a batch's mean loss is weighed."""
        return (~y.isnan() if y.is_floating_point() else y != UNSCORED).sum()

    def tally(self, output: Tensor, y: Tensor, top: int) -> Tensor:
        """Sums over a batch. Added up over all batches, they give the `scores`."""
        if self.kind == "regression":
            rows = y.shape[: 1 + self.positions].numel()
            y, errors = (to_float64(x).reshape(rows, -1) for x in (y, output - y))
            known = ~y.isnan()
            terms = torch.stack([known, y, y.square(), errors.square()])
            return terms.where(known, 0).sum(1)
        logits, y = self.logits(output), y.argmax(1) if y.is_floating_point() else y
        if top == 1:
            right = logits.argmax(1) == y
        else:
            right = (logits.topk(min(top, logits.shape[1]), dim=1).indices == y[:, None]).any(1)
        scored = y != UNSCORED
        each = [right.sum(), scored.sum()]
        if self.is_by_token:
            return torch.stack(each * 2)
        right, scored = (x.reshape(len(y), -1) for x in (right | ~scored, scored))
        return torch.stack([(right.all(1) & scored.any(1)).sum(), scored.any(1).sum(), *each])

    def scores(self, tally: Tensor) -> dict[str, float]:
        if self.kind == "regression":
            n, total, squares, errors = tally
            spread = squares - total.square() / n
            return {"r2": (1 - errors / spread)[spread > 1e-12 * squares].mean().item()}
        whole, each = (right / n if n else math.nan for right, n in tally.reshape(2, 2).tolist())
        return {"accuracy": whole} | ({"label_accuracy": each} if self.kind == "multilabel" else {})


def _leading(real: Tensor, y: Tensor) -> Tensor:
    return real.to(y.device).reshape(*real.shape, *[1] * (y.ndim - 2))
