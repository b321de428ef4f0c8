"""Pair classes with outputs that have no names, from what the model says on labelled examples."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import one_hot

from analysis.inspection import labels
from analysis.inspection.subject import Subject

IMPLIED = "in the order that its predictions imply"

_CLEAR = 2.5  # Standard errors.
_MAJORITY = 0.6


def implied(logits: Tensor, y: Tensor, n_classes: int) -> list[int]:
    """The output of each class under which the labels are likeliest."""
    likelihoods = logits.detach().nan_to_num().log_softmax(1).clamp_min(-1e4)
    return linear_sum_assignment(_by_class(likelihoods, y, n_classes), True)[1].tolist()


def checked(subject: Subject, names: labels.Labels, insist: bool) -> tuple[list[int], str]:
    """The output of each class, and how that was settled.

    A usual order stands unless the predictions clearly contradict it. If they also imply no other,
    that is refused, or without `insist` the usual order stays.
    """
    classes, examples = subject.data.classes, _of_each_class(subject.data.train, subject.seed)
    logits, y = subject.predict(subject.model, examples), examples.y
    n, n_outputs = len(classes), logits.shape[1]
    shares = _by_class(one_hot(logits.argmax(1), n_outputs), y, n)
    found = implied(logits, y, n)
    halves = [implied(logits[half::2], y[half::2], n) for half in (0, 1)]
    is_stable = halves == [found, found]
    if not (usual := _usual_orders(classes, n_outputs)):
        if is_stable and shares[range(n), found].min() >= _MAJORITY:
            return found, IMPLIED
        unclear = classes[int(shares[range(n), found].argmin())]
        raise ValueError(labels.unmatched(unclear, unclear, n, names, n_outputs))
    how = max(usual, key=lambda how: shares[range(n), usual[how]].sum().item())
    if n < n_outputs:  # A class that is often taken for an absent one is no sign of another order.
        top, own = shares.amax(1), shares[range(n), usual[how]]
        is_contradicted = bool(((top >= _MAJORITY) & (own < top / 10)).any())
    else:
        is_contradicted = _is_beaten(usual[how], halves, logits.argmax(1), y)
    is_convincing = is_stable and shares[range(n), found].mean() >= max(0.5, 0.2 + 1 / n)
    if is_contradicted and is_convincing and not _are_numbers(classes):
        return found, IMPLIED
    if is_contradicted and insist:
        pairs = ", ".join(f"{name}={i}" for name, i in zip(classes, found, strict=True))
        raise ValueError(
            f"The model's predictions do not fit its outputs being the classes {how}. Check the "
            f"weights and input_scale, or say which is which. The best fit is label_map '{pairs}'."
        )
    return usual[how], how


def _of_each_class(split: Any, seed: int) -> Any:
    """A few hundred examples in all, sorted by class."""
    split = split.sample(len(split), seed)
    classes = split.y.unique()
    each = max(8, 400 // len(classes))
    return split[torch.cat([(split.y == c).nonzero()[:each, 0] for c in classes]).tolist()]


def _usual_orders(classes: Sequence[str], n_outputs: int) -> dict[str, list[int]]:
    def ranks(keys: Sequence[str] | Sequence[int]) -> list[int]:
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return sorted(range(len(keys)), key=order.__getitem__)

    found = {}
    numbers = [*map(int, classes)] if _are_numbers(classes) else []
    if numbers and max(numbers) < n_outputs and len({*numbers}) == len(numbers):
        found["by their numbers"] = numbers
    if len(classes) == n_outputs:
        found["in the data's order"] = [*range(n_outputs)]
        found["in alphabetical order"] = ranks(classes)
        if numbers:
            found["in the order of their numbers"] = ranks(numbers)
    return found


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in classes)


def _is_beaten(order: list[int], halves: list[list[int]], predicted: Tensor, y: Tensor) -> bool:
    """By the order that each half implies, on the other half. All classes weigh the same."""
    from_other_half = y.new_tensor(halves)[1 - torch.arange(len(y), device=y.device) % 2, y]
    gains = (from_other_half == predicted).float() - (y.new_tensor(order)[y] == predicted).float()
    gains /= y.bincount()[y]
    return bool(gains.sum() > _CLEAR * gains.norm())


def _by_class(values: Tensor, y: Tensor, n_classes: int) -> Tensor:
    sums = values.new_zeros(n_classes, values.shape[1], dtype=torch.float32)
    sums.index_add_(0, y, values.float())
    return sums / y.bincount(minlength=n_classes).clamp_min(1)[:, None]
