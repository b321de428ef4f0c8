"""Your own examples with two labels, split by their combination."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from analysis import checks, training
from analysis.data import Data, Split
from analysis.runtime import CPU


class TwoLabelData:
    """Like the made-up tasks, for data loaded with two labels. Combinations keep their frequencies.

    `first` and `second` name the values to keep of each label, in the order that the split uses.
    Training draws on the data's training split, and the probes on its test split.
    """

    def __init__(
        self, data: Data, first: Sequence[str] | None = None, second: Sequence[str] | None = None
    ) -> None:
        if data.train.y.shape[1:] != (2,):
            raise ValueError(f"{data.name} needs two labels. Name both columns.")
        self.classes = [
            [checks.one_of("label value", str(value), known) for value in chosen or known]
            for chosen, known in zip([first, second], data.classes, strict=True)
        ]
        numbers = [
            torch.tensor([kept.index(name) if name in kept else -1 for name in known], device=CPU)
            for kept, known in zip(self.classes, data.classes, strict=True)
        ]

        def renumbered(split: Split) -> Split:
            y = torch.stack([numbers[i][split.y[:, i]] for i in (0, 1)], dim=1)
            return Split(split.x, y)[(y >= 0).all(1)]

        self.train, self.test = renumbered(data.train), renumbered(data.test)
        self.n_classes, self.shape = max(map(len, self.classes)), data.shape
        self.n_tokens = len(data.vocabulary or [])

    def stream(self, seen: np.ndarray, size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches of the seen combinations, reshuffled each epoch."""
        examples = _among(self.train, seen, "seen combinations to train on")
        for epoch in training.epochs(len(examples), size, seed):
            yield from ((examples.x[rows], examples.y[rows]) for rows in epoch)

    def probes(self, seen: np.ndarray, per_class: int, seed: int) -> tuple[Split, Split, Split]:
        """Seen combinations, unseen ones, and other examples of the seen ones as a control.

        All have one size, so that the floor is as noisy as the gap.
        """
        known, new = (_among(self.test, f, "held-out seen and unseen ones") for f in (seen, ~seen))
        size = min(per_class * self.n_classes, len(known) // 2, len(new))
        both = known.sample(2 * size, seed)
        return both[:size], new.sample(size, seed), both[size:]

    def test_share(self, seen: np.ndarray) -> float:
        return float(1 - seen[*self.train.y.T.numpy()].mean())


def _among(split: Split, flags: np.ndarray, need: str) -> Split:
    examples = split[torch.from_numpy(flags[*split.y.T.numpy()])]
    if len(examples) < 2:
        raise ValueError(f"This split leaves too few {need}. Choose another, or add examples.")
    return examples
