"""What a model's outputs mean, and how to tell that from one batch."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss, pad

from analysis import checks
from analysis.probing.hooks import traced
from analysis.probing.model import (
    SEVERAL_LABELS,
    UNSCORED,
    borrowed,
    mapped,
    run_on_two,
    take,
    tensors_in,
)
from analysis.probing.padding import Positions, cut, is_causal, is_sequence, real_positions
from analysis.runtime import to_float64

TASKS = ("classes", "multilabel", "regression", "tokens", "next_token")
# With fewer examples, or a smaller share of the variance, untrained logits could fit by chance.
_ENOUGH, _EXPLAINED, _SLACK = 16, 0.4, 0.1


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
            return _masked(labels.reshape(output.shape).to(output.dtype), real, torch.nan)
        logits = self.logits(output)
        if labels.shape == logits.shape:  # One-hot or soft.
            return labels.to(logits.dtype)
        y = _masked(labels.reshape(len(logits), *logits.shape[2:]).long(), real, UNSCORED)
        if self.kind == "next_token" and not self.shifted:
            return _masked(pad(y[:, 1:], (0, 1), value=UNSCORED), real, UNSCORED)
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
            return torch.stack([*each, *each])
        right, scored = (x.reshape(len(y), -1) for x in (right | ~scored, scored))
        return torch.stack([(right.all(1) & scored.any(1)).sum(), scored.any(1).sum(), *each])

    def scores(self, tally: Tensor) -> dict[str, float]:
        if self.kind == "regression":
            n, total, squares, errors = tally
            spread = squares - total.square() / n
            return {"r2": (1 - errors / spread)[spread > 1e-12 * squares].mean().item()}
        whole, each = (right / n if n else math.nan for right, n in tally.reshape(2, 2).tolist())
        return {"accuracy": whole} | ({"label_accuracy": each} if self.kind == "multilabel" else {})


def _masked(y: Tensor, real: Tensor | None, filler: float) -> Tensor:
    if real is None:
        return y
    return y.where(real.to(y.device).reshape(*real.shape, *[1] * (y.ndim - 2)), filler)


class UnclearTaskError(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Give `task`, one of {', '.join(TASKS)}.")


def infer_task(
    model: nn.Module, inputs: Any, output: Tensor, labels: Any, given: str | Task | None = None
) -> Task:
    """The task of a model that gave this main output. Without labels, it is a classifier."""
    if isinstance(given, Task):
        return given
    kind = given and checks.one_of("task", given, TASKS)
    if labels is not None and not isinstance(labels, Tensor):
        raise UnclearTaskError(SEVERAL_LABELS)
    output = output.detach()
    of_labels = "" if labels is None else f" and the labels {tuple(labels.shape)}"
    shapes = f"The output has shape {tuple(output.shape)}{of_labels}."
    if labels is not None and labels.squeeze().shape == output.squeeze().shape:
        return _of_each_output(model, inputs, output, labels, kind)
    if kind == "regression" and labels is not None:
        raise UnclearTaskError(f"{shapes} A regression needs one output for each target.")
    if kind == "regression":
        return Task(kind)
    if kind == "multilabel" or output.ndim == 1:
        return Task(kind or "classes", None, is_squashed(model, inputs, output))
    if labels is not None and labels.is_floating_point() and (labels != labels.round()).any():
        raise UnclearTaskError(f"{shapes} The labels are no class numbers.")
    axis = _class_axis(model, inputs, output, labels, kind)
    if axis is None:
        raise UnclearTaskError(f"{shapes} No axis of the output holds the classes.")
    is_probable = _sums_to_one(output, axis)
    if output.shape[axis] == 1:
        is_probable = is_squashed(model, inputs, output)
    if output.ndim == 2:
        return Task("classes", 1, is_probable)
    if labels is None:
        return Task(kind or ("tokens" if axis == -1 else "classes"), axis, is_probable)
    kind, shifted = _of_sequences(model, inputs, output, labels, axis, kind)
    return Task(kind, axis, is_probable, shifted)


def kind_of_values(labels: Tensor) -> str:
    """Of labels with an entry for each output: the narrowest kind that can have these values."""
    if labels.ndim > 1 and labels.shape[1] > 1 and _sums_to_one(labels.float(), 1):
        return "classes"
    is_binary = ((labels == 0) | (labels == 1) | (labels == UNSCORED)).all()
    return "multilabel" if is_binary else "regression"


def _of_each_output(
    model: nn.Module, inputs: Any, output: Tensor, labels: Tensor, kind: str | None
) -> Task:
    """The labels have the output's shape."""
    found, is_single = kind_of_values(labels), output.numel() == len(output)
    if not kind and found == "regression" and not labels.is_floating_point():
        raise UnclearTaskError(
            f"There is one output for each label, and the labels are whole numbers from "
            f"{labels.min().item()} to {labels.max().item()}. One logit takes only 0 and 1."
        )
    if not kind and found != "regression" and _is_fitted_by_value(model, inputs, output, labels):
        raise UnclearTaskError(
            "The labels look like classes, but the outputs follow their values as a regression's "
            "would, and are no logits."
        )
    if not kind and labels.ndim > 2 and found != "classes" and _is_one_hot(labels, -1):
        raise UnclearTaskError("The labels are one-hot along their last axis. Use class numbers.")
    real = real_positions(model, inputs)
    is_along = False
    if real is not None and real.shape == output.shape[:2]:
        positions = Positions(lambda x: {"": run_on_two(model, x)}, model, inputs, real)
        is_along = 1 - output.ndim in positions.axes.get("", ())
    if (kind or found) == "regression":
        return Task("regression", positions=is_along)
    if not is_single and kind in (None, "classes") and found == "classes" and not is_along:
        is_map = not kind and output.ndim > 2 and _is_a_map(model, inputs, output)
        return Task("tokens" if is_map else "classes", 1, _sums_to_one(output, 1))
    if found == "regression":
        raise UnclearTaskError(f"The labels are not all 0 or 1, as those of {kind} would be.")
    if output.shape[1:2] == (1,) and output.ndim > 2 and _is_a_map(model, inputs, output):
        return Task(kind or "tokens", 1, is_squashed(model, inputs, output))
    is_tagging = is_along and output.shape[2:].numel() == 1
    kind = "classes" if is_single else kind or ("tokens" if is_tagging else "multilabel")
    axis = 1 if is_single and output.ndim == 2 else None
    return Task(kind, axis, is_squashed(model, inputs, output), positions=is_along)


def _is_fitted_by_value(model: nn.Module, inputs: Any, output: Tensor, labels: Tensor) -> bool:
    """Whether the raw outputs explain the labels' variance, as no logits of them would."""
    y, guess = (x.reshape(len(labels), -1).float() for x in (labels.to(output.device), output))
    # Training makes logits of them. Of one-hot labels, the largest output is the class either way.
    if model.training or len(y) < _ENOUGH or _is_one_hot(y, 1):
        return False
    centred, spread = y - y.mean(0), guess - guess.mean(0)
    explained = 1 - (guess - y).square().sum() / centred.square().sum()
    # Untrained logits may correlate with the labels, but seldom have their mean and scale too.
    if_rescaled = cosine_similarity(centred.flatten(), spread.flatten(), 0).square()
    is_fitted = explained > _EXPLAINED and explained > if_rescaled - _SLACK
    return bool(is_fitted) and not is_squashed(model, inputs, output)


def _class_axis(
    model: nn.Module, inputs: Any, output: Tensor, labels: Tensor | None, kind: str | None
) -> int | None:
    if output.ndim == 2:
        return 1 if labels is None or labels.numel() == len(output) else None
    if labels is not None:
        places = {1: output.shape[2:], -1: output.shape[1:-1]}
        axes = [a for a, shape in places.items() if labels.shape[1:] in (shape, (1, *shape))]
        if len(axes) < 2:
            return axes[0] if axes else None
    if output.ndim != 3 or _has_factors(model):
        return 1
    if output.shape[1] != output.shape[2]:
        sequence = next(filter(is_sequence, tensors_in(inputs)), None)
        return -1 if sequence is not None and sequence.shape[1] == output.shape[1] else 1
    if moving := _moving_axis(model, inputs, output):
        return -1 if moving == 1 else 1
    if kind != "classes":
        raise UnclearTaskError(
            f"The output has shape {tuple(output.shape)}, so either axis may hold the classes. "
            "State it as in task=probing.Task('tokens', class_axis=-1)."
        )
    return 1


def _of_sequences(
    model: nn.Module, inputs: Any, output: Tensor, labels: Tensor, axis: int, kind: str | None
) -> tuple[str, bool]:
    """The kind, and whether the labels are shifted already."""
    tokens, real = tensors_in(inputs)[0].to(labels.device), real_positions(model, inputs)
    are_same = are_next = False
    if tokens.shape == labels.shape and not tokens.is_floating_point():
        has_mask = real is not None and real.shape == labels.shape
        tokens = _masked(tokens.long(), real if has_mask else None, UNSCORED)
        known = labels.long().where(tokens != UNSCORED, UNSCORED)
        are_same = _agree(known, tokens)
        are_next = not are_same and _agree(known[:, :-1], tokens[:, 1:])
        if kind == "next_token" and (labels != UNSCORED).any() and not is_causal(model):
            are_next = not are_same  # Only labels that repeat the inputs are still to be shifted.
    if kind:
        return kind, are_next
    if is_causal(model) or (are_next and axis == -1):
        return "next_token", are_next
    if are_same and axis == -1 and not hasattr(model, "config"):
        raise UnclearTaskError(
            "The labels equal the inputs, so the model may repeat each token or predict the next."
        )
    return "tokens" if axis == -1 or _is_a_map(model, inputs, output) else "classes", False


def _is_a_map(model: nn.Module, inputs: Any, output: Tensor) -> bool:
    """Whether (example, class, ...) is an answer at each pixel or moment, and not each factor."""
    if output.ndim > 3 or _has_factors(model):
        return output.ndim > 3
    moving = _moving_axis(model, inputs, output)
    if moving is None and output.shape[2] in tensors_in(inputs)[0].shape[1:3]:
        raise UnclearTaskError(
            f"The output has shape {tuple(output.shape)}, and its last axis may hold the input's "
            "positions (tokens), or factors that must all be right (classes)."
        )
    return bool(moving)


def _has_factors(model: nn.Module) -> bool:
    """Whether it was built here to give (example, class, factor)."""
    return any(getattr(module, "has_factors", False) for module in model.modules())


def _moving_axis(model: nn.Module, inputs: Any, output: Tensor) -> int | None:
    """The axis of the output that shrinks with a sequence, or 0. None if its length is fixed."""
    if (sequence := next(filter(is_sequence, tensors_in(inputs)), None)) is None:
        return 0
    two, found = take(inputs, [0, -1]), None

    def shortened(axis: int, n: int) -> Any:
        if axis == 1:
            return cut(model, two, sequence.shape[1], [*range(n)])
        return mapped(lambda x: x[..., :n] if x.shape[1:] == sequence.shape[1:] else x, two)

    for axis, size in enumerate(sequence.shape[1:], 1):
        for n in {size // 2, size - 1} - {0}:
            with suppress(Exception):  # Models refuse a length in many ways.
                shape = run_on_two(model, shortened(axis, n)).shape
                found = found or next((a for a in (1, 2) if shape[a] != output.shape[a]), 0)
    return found


def _agree(a: Tensor, b: Tensor) -> bool:
    scored = (a != UNSCORED) & (b != UNSCORED)
    return bool(scored.any() and (a == b)[scored].all())


def _is_one_hot(labels: Tensor, axis: int) -> bool:
    is_binary = ((labels == 0) | (labels == 1)).all()
    return labels.shape[axis] > 1 and bool(is_binary and (labels.sum(axis) == 1).all())


def _sums_to_one(values: Tensor, axis: int) -> bool:
    slack = max(1e-4, 4 * torch.finfo(values.dtype).eps)
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < slack).all())


def is_squashed(model: nn.Module, inputs: Any, output: Tensor) -> bool:
    """Logits may lie between 0 and 1 too, so the values alone do not tell."""
    if not ((output >= 0) & (output <= 1)).all():
        return False
    with borrowed(model, batch_statistics=True) as model:
        return traced(model, take(inputs, [0, -1]))[1].is_squashed
