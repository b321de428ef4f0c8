"""Which of a model's outputs stand for each of the data's classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

OTHER = "another label"

Labels = Sequence[Sequence[str]]  # The names of each output, or nothing if they are unknown.


@dataclass(frozen=True)
class Matching:
    """Also a forward hook, which gives a logit for each class: the highest among its outputs.

    Outputs that stand for no class share one more logit, since the model can still choose them.
    """

    outputs: Sequence[tuple[int, ...]]

    def __call__(self, model: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.logits(output)

    def logits(self, output: Tensor) -> Tensor:
        rest = tuple({*range(output.shape[1])}.difference(*self.outputs))
        groups = [*self.outputs, rest] if rest else self.outputs
        if all(len(own) == 1 for own in groups):
            return output[:, [own[0] for own in groups]]
        return torch.stack([output[:, own].amax(1) for own in groups], dim=1)


def kept(classes: Sequence[str], label_map: Mapping[str, str]) -> list[str]:
    if strangers := label_map.keys() - {*classes}:
        raise ValueError(
            f"label_map names {min(strangers)!r}, and the classes are {[*classes][:20]}."
        )
    return [name for name in classes if label_map.get(name, name)]


def stated(
    classes: Sequence[str], labels: Labels, n_outputs: int, label_map: Mapping[str, str]
) -> dict[str, tuple[int, ...]] | None:
    """The outputs of each class, by `label_map` or by name. None if neither tells of any."""
    known, found = [{*map(_plain, names)} for names in labels], {}
    for name in classes:
        words = label_map.get(name, name).split("|")
        found[name] = _by_name(words, known, may_be_short=name in label_map)
    if not any(found.values()) and not label_map.keys() & classes and len(classes) <= n_outputs:
        return None
    for name in classes:
        words = label_map.get(name, name).split("|")
        is_numbered = all(word.isdecimal() and int(word) < n_outputs for word in words)
        if is_numbered and not found[name] and (name in label_map or (label_map and not labels)):
            found[name] = tuple(map(int, words))
        if not found[name]:
            raise ValueError(unmatched(name, "|".join(words), len(classes), labels, n_outputs))
    if len({*found.values()}) < 2:
        raise ValueError("All classes stand for the same output. Change label_map.")
    return found


def merged(
    classes: Sequence[str], outputs: Mapping[str, tuple[int, ...]] | None
) -> tuple[list[str], dict[str, int]]:
    """Classes with the same outputs become one. Their names, and each old class's new number."""
    groups: dict[Any, list[str]] = {}
    for name in classes:
        groups.setdefault(outputs[name] if outputs else name, []).append(name)
    numbers = {name: i for i, group in enumerate(groups.values()) for name in group}
    return ["+".join(group) for group in groups.values()], numbers


def described(names: Sequence[str], outputs: Sequence[tuple[int, ...]], labels: Labels) -> str:
    """What the classes are to the model, where that is not plain from their names."""
    called = ["|".join(labels[i][0] if labels else str(i) for i in own) for own in outputs]
    pairs = [f"{n}={c}" for n, c in zip(names, called, strict=True) if _plain(n) != _plain(c)]
    return ", ".join(pairs if len(pairs) <= 12 else [*pairs[:12], "…"])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _by_name(words: list[str], known: list[set[str]], may_be_short: bool) -> tuple[int, ...]:
    """Empty unless all are found. A word that may be short begins only one: `pos` is `POSITIVE`."""
    found = []
    for word in map(_plain, words):
        same = [i for i, names in enumerate(known) if word in names]
        begun = [i for i, names in enumerate(known) if any(n.startswith(word) for n in names)]
        is_short_for = may_be_short and len(begun) == 1 and not word.isdecimal()
        if not (same or is_short_for):
            return ()
        found += same or begun
    return tuple(sorted({*found}))


def unmatched(name: str, words: str, n: int, labels: Labels, n_outputs: int) -> str:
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
