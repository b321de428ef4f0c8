"""Your own examples with one label, and a test set from another distribution."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from analysis import training
from analysis.data import Data, Split, labels
from analysis.probing import UNSCORED
from analysis.runtime import CPU


class ShiftedData:
    """Like TwoLabelData, where `seen` has two flags: for `data`, and for the shifted examples.

    `shifted` is another dataset with the same classes; its test split is probed, and its training
    split serves a control that has seen the shift. Without it, the test split of `data` counts as
    shifted, and a fifth of the training split is held out to stand for the training distribution.
    With `standardise`, all examples are scaled as the training examples are.
    """

    def __init__(
        self, data: Data, shifted: Data | None = None, *, standardise: bool = False
    ) -> None:
        if data.train.y.ndim != 1 and not data.targets:
            raise ValueError("A shifted test set goes with one label. Name a single column.")
        if shifted is None:
            train, test = (split.sample(len(split), 0) for split in (data.train, data.test))
            fifth, half = len(train) // 5, len(test) // 2
            self.known, self.new = [train[fifth:], train[:fifth]], [test[half:], test[:half]]
        else:
            self.known = [data.train, data.test]
            self.new = [_like(data, shifted, split) for split in _two_splits(shifted)]
        if min(map(len, (*self.known, *self.new))) < 2:
            raise ValueError("There are too few examples to hold some out. Add more.")
        if standardise:
            self.new, self.known = (
                [replace(data, test=split).standardised().test for split in pair]
                for pair in (self.new, self.known)
            )
        self.n_classes, self.shape = data.outputs, data.shape
        self.n_tokens = len(data.vocabulary or [])
        self._shares = (
            len(data.classes) or 5
        )  # A regression's probes are as large as five classes'.

    def stream(self, seen: np.ndarray, size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches, reshuffled each epoch."""
        parts = [pair[0] for pair, flag in zip([self.known, self.new], seen, strict=True) if flag]
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        for epoch in training.epochs(len(x), size, seed):
            yield from ((x[rows], y[rows]) for rows in epoch)

    def probes(self, seen: np.ndarray, per_class: int, seed: int) -> tuple[Split, Split, Split]:
        """Held-out examples, shifted ones, and more held-out ones as a control, of one size."""
        size = min(per_class * self._shares, len(self.known[1]) // 2, len(self.new[1]))
        both = self.known[1].sample(2 * size, seed)
        return both[:size], self.new[1].sample(size, seed), both[size:]

    def test_share(self, seen: np.ndarray) -> float:
        return 0.5


def _two_splits(shifted: Data) -> list[Split]:
    if (shifted.test.y == UNSCORED).all():
        raise ValueError(f"{shifted.name} has no labels, and a gradient needs them. Add them.")
    if shifted.train is not shifted.test:
        return [shifted.train, shifted.test]
    # The control must not train on the examples that are probed.
    y = shifted.test.y.numpy(force=True)
    is_test = labels.held_out(np.zeros(len(y), int) if shifted.targets else y)
    return [shifted.test[~is_test], shifted.test[is_test]]


def _like(data: Data, shifted: Data, split: Split) -> Split:
    """The split with the class numbers of `data`, and for texts its length."""
    numbers = {name: i for i, name in enumerate(data.classes)}
    if strangers := [name for name in shifted.classes if name not in numbers]:
        raise ValueError(f"{shifted.name} has the class {strangers[0]!r}, and {data.name} has not.")
    x = split.x
    if data.vocabulary and data.vocabulary == shifted.vocabulary:
        x = torch.nn.functional.pad(x, (0, data.shape[0] - x.shape[1]), value=data.padding)
    if (x.shape[1:], shifted.columns, shifted.vocabulary) != (
        data.shape,
        data.columns,
        data.vocabulary,
    ):
        raise ValueError(
            f"The examples of {shifted.name}, {shifted.shape}, must have the shape, columns and "
            f"vocabulary of those of {data.name}, {data.shape}. Save both alike."
        )
    if data.targets or shifted.targets:
        if data.targets != shifted.targets:
            raise ValueError(
                f"{shifted.name} must have the targets of {data.name}. Save both alike."
            )
        return Split(x, split.y)
    y = torch.tensor([numbers[name] for name in shifted.classes], device=CPU)[split.y]
    return Split(x, y)
