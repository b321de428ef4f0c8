"""Which of a model's outputs stand for each class: by their names, or else by its predictions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import one_hot

from analysis.data.containers import listed
from analysis.inspection.subject import Examples, Subject
from analysis.probing import UNSCORED

Labels = Sequence[Sequence[str]]  # The names of each output, or nothing if they are unknown.
Outputs = tuple[int, ...]  # Those that stand for one class.

_CLEAR = 2.5  # Standard errors.
_MAJORITY = 0.6


class Pairing:
    """The `names` of the classes that are scored, and the `outputs` of each once they are known.

    Classes with the same outputs become one. It is also a forward hook, which gives their logits.
    """

    def __init__(
        self, classes: Sequence[str], labels: Labels, n_outputs: int, label_map: Mapping[str, str]
    ) -> None:
        if strangers := label_map.keys() - {*classes}:
            raise ValueError(
                f"label_map names {min(strangers)!r}, and the classes are {[*classes][:20]}."
            )
        kept = [name for name in classes if label_map.get(name, name)]
        stated = _stated(kept, labels, n_outputs, label_map)
        groups: dict[Outputs | str, list[str]] = {}
        for name in kept:
            groups.setdefault(stated.get(name, name), []).append(name)
        self.names = ["+".join(group) for group in groups.values()]
        self.outputs = [*dict.fromkeys(stated.values())]
        self._numbers = {name: i for i, group in enumerate(groups.values()) for name in group}
        self._labels = labels

    def __call__(self, model: nn.Module, args: object, output: Tensor) -> Tensor:
        return _logits(output, self.outputs)

    def logits(self, output: Tensor, y: Tensor) -> Tensor:
        """Until the outputs are known, each way of feeding gets those that suit it best."""
        return _logits(output, self.outputs or [(i,) for i in _implied(output, y, len(self.names))])

    def renumbered(self, split: Examples, classes: list[str]) -> Examples:
        """Without the examples of classes that are left out."""
        if not classes or (split.y == UNSCORED).all():
            return split
        y = split.y.new_tensor([self._numbers.get(name, -1) for name in classes])[split.y]
        split = replace(split, y=y)
        return split if (y >= 0).all() else split[(y >= 0).nonzero()[:, 0].tolist()]

    def kept(self, split: Examples, classes: list[str]) -> Tensor:
        """Whether each example stays when the split is `renumbered`."""
        if not classes:
            return split.y.new_ones(len(split), dtype=torch.bool)
        return split.y.new_tensor([name in self._numbers for name in classes]).bool()[split.y]

    def settle(self, subject: Subject, insist: bool) -> str:
        """Find the outputs from the model's predictions. Returns in which order they are."""
        order, how = _checked(subject, self._labels, insist)
        self.outputs = [(i,) for i in order]
        return how or f"in the order that its predictions imply (label_map '{self.pairs()}')"

    def pairs(self) -> str:
        """What the classes are to the model, where that is not plain from their names."""
        pairs = []
        for name, own in zip(self.names, self.outputs, strict=True):
            called = "|".join(self._labels[i][0] if self._labels else str(i) for i in own)
            if _plain(name) != _plain(called):
                pairs.append(f"{name}={called}")
        return listed(pairs, 12, str)


def _logits(output: Tensor, outputs: list[Outputs]) -> Tensor:
    """For each class, the highest among its outputs.

    Outputs that stand for no class share one more logit, since the model can still choose them.
    """
    rest = tuple({*range(output.shape[1])}.difference(*outputs))
    groups = [*outputs, rest] if rest else outputs
    if all(len(own) == 1 for own in groups):
        return output[:, [own[0] for own in groups]]
    return torch.stack([output[:, own].amax(1) for own in groups], dim=1)


def _stated(
    classes: Sequence[str], labels: Labels, n_outputs: int, label_map: Mapping[str, str]
) -> dict[str, Outputs]:
    """The outputs of each class, by `label_map` or by name. Empty if neither tells of any."""
    known = [{*map(_plain, names)} for names in labels]
    wanted = {name: label_map.get(name, name).split("|") for name in classes}
    found = {name: _by_name(words, labels, known) for name, words in wanted.items()}
    if not any(found.values()) and not label_map.keys() & classes and len(classes) <= n_outputs:
        return {}
    for name, words in wanted.items():
        is_numbered = all(word.isdecimal() and int(word) < n_outputs for word in words)
        if is_numbered and not found[name] and (name in label_map or (label_map and not labels)):
            found[name] = tuple(map(int, words))
        if not found[name]:
            raise ValueError(_unmatched(name, "|".join(words), len(classes), labels, n_outputs))
    if len({*found.values()}) < 2:
        raise ValueError("All classes stand for the same output. Change label_map.")
    return found


def _implied(logits: Tensor, y: Tensor, n_classes: int) -> list[int]:
    """The output of each class under which the labels are likeliest."""
    likelihoods = logits.detach().nan_to_num().log_softmax(1).clamp_min(-1e4)
    return linear_sum_assignment(_by_class(likelihoods, y, n_classes), True)[1].tolist()


def _checked(subject: Subject, labels: Labels, insist: bool) -> tuple[list[int], str]:
    """The output of each class, and the name of that order if it is a usual one.

    A usual order stands unless the predictions clearly contradict it. If they also imply no other,
    that is refused, or without `insist` the usual order stays.
    """
    classes, train = subject.data.classes, subject.data.train
    shuffled, present = train.sample(len(train), subject.seed), train.y.unique()
    rows = [(shuffled.y == c).nonzero()[: max(8, 400 // len(present)), 0] for c in present]
    examples = shuffled[torch.cat(rows).tolist()]
    logits, y = subject.predict(examples), examples.y
    n, n_outputs = len(classes), logits.shape[1]
    shares = _by_class(one_hot(logits.argmax(1), n_outputs), y, n)  # (class, predicted output)

    found = _implied(logits, y, n)
    halves = [_implied(logits[half::2], y[half::2], n) for half in (0, 1)]
    is_stable = halves == [found, found]
    hits = shares[range(n), found]
    if not (usual := _usual_orders(classes, n_outputs)):
        if is_stable and hits.min() >= _MAJORITY:
            return found, ""
        unclear = classes[int(hits.argmin())]
        raise ValueError(_unmatched(unclear, unclear, n, labels, n_outputs))

    how = max(usual, key=lambda how: shares[range(n), usual[how]].sum().item())
    if n < n_outputs:  # A class that is often taken for an absent one is no sign of another order.
        top, own = shares.amax(1), shares[range(n), usual[how]]
        is_contradicted = bool(((top >= _MAJORITY) & (own < top / 10)).any())
    else:
        is_contradicted = _is_beaten(usual[how], halves, logits.argmax(1), y)
    is_convincing = is_stable and hits.mean() >= max(0.5, 0.2 + 1 / n)
    if is_contradicted and is_convincing and not all(map(str.isdecimal, classes)):
        return found, ""
    if is_contradicted and insist:
        pairs = ", ".join(f"{name}={i}" for name, i in zip(classes, found, strict=True))
        raise ValueError(
            f"The model's predictions do not fit its outputs being the classes {how}. Check the "
            f"weights and input_scale, or say which is which. The best fit is label_map '{pairs}'."
        )
    return usual[how], how


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _by_name(words: list[str], labels: Labels, known: list[set[str]]) -> Outputs:
    """Empty unless all the words are found. The exact spelling goes first, as for C and C++."""
    found = [
        {i for i, names in enumerate(labels) if word in names}
        or {i for i, names in enumerate(known) if _plain(word) in names}
        for word in words
    ]
    return tuple(sorted(set.union(*found))) if all(found) else ()


def _unmatched(name: str, words: str, n: int, labels: Labels, n_outputs: int) -> str:
    if not labels:
        return (
            f"The model has {n_outputs} outputs, and the data {n} classes. Say which is which, as "
            f"in label_map '{name}=0'. If the labels are quantities, set task to regression."
        )
    every = [label for names in labels for label in names]
    close = get_close_matches(words, every, 3, 0.5) if len(labels) > 6 else [n[0] for n in labels]
    return (
        f"The class {name!r} is none of the model's {n_outputs:,} labels, such as "
        f"{', '.join(close or every[:3])}. Say which it is, as in label_map "
        f"'{name}={(close or every)[0]}', or leave it out by '{name}='."
    )


def _usual_orders(classes: Sequence[str], n_outputs: int) -> dict[str, list[int]]:
    found = {}
    numbers = [*map(int, classes)] if all(map(str.isdecimal, classes)) else []
    if numbers and max(numbers) < n_outputs and len({*numbers}) == len(numbers):
        found["by their numbers"] = numbers
    if len(classes) == n_outputs:
        found["in the data's order"] = [*range(n_outputs)]
        found["in alphabetical order"] = [*map(sorted(classes).index, classes)]
        if len({*numbers}) == n_outputs:
            found["in the order of their numbers"] = [*map(sorted(numbers).index, numbers)]
    return found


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
