"""Which of a model's outputs stand for each of the data's classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing


@dataclass(frozen=True)
class Matching:
    """Also a forward hook, which gives a logit for each class: the highest among its outputs."""

    names: list[str]  # Classes with the same outputs have become one.
    outputs: list[tuple[int, ...]]
    numbers: dict[str, int]  # For each of the data's classes that is kept.
    task: probing.Task
    note: str = ""

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Tensor:
        logits = self.task.logits(probing.main_tensor(output))
        if all(len(own) == 1 for own in self.outputs):
            return logits[:, [own[0] for own in self.outputs]]
        return torch.stack([logits[:, own].amax(1) for own in self.outputs], dim=1)


def match(
    classes: Sequence[str],
    labels: Sequence[Sequence[str]],
    n_outputs: int,
    given: Mapping[str, str],
    task: probing.Task,
) -> Matching:
    """By `given`, by name, or by number. `labels` has the names of each output, if known."""
    if strangers := given.keys() - {*classes}:
        raise ValueError(
            f"label_map names {min(strangers)!r}, and the classes are {[*classes][:20]}."
        )
    known = [{*map(_plain, names)} for names in labels]
    wanted = {name: given.get(name, name) for name in classes if given.get(name, name)}
    found = {name: _by_name(words.split("|"), known) for name, words in wanted.items()}
    note = ""
    if not any(found.values()):
        numbers = [w.split("|") for w in wanted.values()]
        if all(n.isdecimal() and int(n) < n_outputs for own in numbers for n in own):
            found = {name: tuple(map(int, own)) for name, own in zip(wanted, numbers, strict=True)}
        elif len(classes) == n_outputs and not given:
            found = {name: (i,) for i, name in enumerate(classes)}
        if labels and all(found.values()) and not given:
            note = "No class is named like a label, so they are paired by number. "
    if missing := [name for name, own in found.items() if not own]:
        raise ValueError(
            _unmatched(missing[0], wanted[missing[0]], len(classes), labels, n_outputs)
        )
    outputs = [*dict.fromkeys(found.values())]
    if len(outputs) < 2:
        raise ValueError("All classes stand for the same output. Change label_map.")
    names = ["+".join(name for name in found if found[name] == own) for own in outputs]
    if labels:
        called = ["|".join(labels[i][0] for i in own) for own in outputs]
        pairs = [
            f"{n} is {c}" for n, c in zip(names, called, strict=True) if _plain(n) != _plain(c)
        ]
        listed = f"To the model, {', '.join(pairs[:8])}{', and so on' * (len(pairs) > 8)}. "
        note += listed if pairs else "Each class is matched with the label of its name. "
    if (used := len({i for own in outputs for i in own})) < n_outputs:
        note += f"It chooses among these {used} of its {n_outputs:,} outputs."
    numbered = {name: outputs.index(own) for name, own in found.items()}
    return Matching(names, outputs, numbered, task, note.strip())


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _by_name(words: list[str], known: list[set[str]]) -> tuple[int, ...]:
    """A word is a label, or begins only one: `pos` is `POSITIVE`. Empty unless all are found."""
    found = []
    for word in map(_plain, words):
        same = [i for i, names in enumerate(known) if word in names]
        begun = [i for i, names in enumerate(known) if any(n.startswith(word) for n in names)]
        is_short_for = len(begun) == 1 and len(known) <= 10 and not word.isdecimal()
        if not (same or is_short_for):
            return ()
        found += same or begun
    return tuple(sorted({*found}))


def _unmatched(
    name: str, words: str, n: int, labels: Sequence[Sequence[str]], n_outputs: int
) -> str:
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
