"""Training and test distributions, most of them split by the combination of two labels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis import checks, training
from analysis.data import Data, Split, labels
from analysis.probing import UNSCORED
from analysis.runtime import CPU, derive_seed, gaussian, generator

Pair = tuple[Tensor, Tensor]

SPLITS = ["diagonal", "tile"]
COLOURS = {
    "red": (1.0, 0.0, 0.0),
    "green": (0.0, 1.0, 0.0),
    "blue": (0.0, 0.0, 1.0),
    "yellow": (1.0, 1.0, 0.0),
    "cyan": (0.0, 1.0, 1.0),
}


def seen_pairs(split: str, n_first: int, n_second: int | None = None) -> np.ndarray:
    """seen[i, j]: a band along the diagonal, or all but a corner. At 5 × 5, 15 or 21 pairs."""
    checks.one_of("split", split, SPLITS)
    n_second = n_first if n_second is None else n_second
    k_first, k_second = _most(n_first), _most(n_second)
    if n_first > n_second:
        return seen_pairs(split, n_second, n_first).T.copy()
    i, j = np.indices((n_first, n_second))
    if split == "tile":
        return (i < k_first) | (j < k_second)
    return (j - i * n_second // n_first) % n_second < k_second


def diagonal_split(n_classes: int) -> tuple[list[int], list[int]]:
    """The offsets (j − i) mod n of the label pairs (i, j) for training, and for testing."""
    return list(range(_most(n_classes))), list(range(_most(n_classes), n_classes))


def _most(n_classes: int) -> int:
    return min(checks.whole("n_classes", n_classes, least=2) // 2 + 1, n_classes - 1)


class TwoFactors(ABC):
    """Combinations are given as a matrix of flags, or as the offsets (second − first) mod n."""

    n_classes: int
    shape: tuple[int, ...]

    def sample(self, offsets: Any, per_class: int, seed: int) -> Split:
        """n_classes × per_class examples that cycle through the combinations.

        For offsets, and for a matrix that is constant along its diagonals, one seed always gives
        the same parts, only combined differently.
        """
        source, n = generator(seed, "parts"), self.n_classes
        first = torch.arange(n, device=CPU).repeat_interleave(checks.whole("per_class", per_class))
        index = torch.arange(per_class, device=CPU).repeat(n)
        if np.ndim(offsets) == 2:
            flags = np.asarray(offsets, bool)
            if flags.shape != (n, n) or not flags.any():
                raise ValueError(f"Give {n} × {n} flags, at least one of them true.")
            if not np.array_equal(flags, np.roll(flags, 1, (0, 1))):
                pairs = torch.from_numpy(np.argwhere(flags))
                y = pairs[torch.arange(len(first), device=CPU) % len(pairs)]
                return Split(self._joined(*self._parts(y[:, 0], y[:, 1], source)), y)
            offsets = np.flatnonzero(flags[0]).tolist()
        second = (first + torch.tensor(offsets, device=CPU)[index % len(offsets)]) % n
        ones, others = self._parts(first, first, source)
        x = self._joined(ones, others[second * per_class + index])
        return Split(x, torch.stack([first, second], dim=1))

    def stream(self, offsets: Any, size: int, seed: int) -> Iterator[Pair]:
        """Endless batches, each drawn afresh."""
        source = generator(seed, "stream")
        cycle = len(offsets) if np.ndim(offsets) == 1 else int(np.sum(offsets, axis=1).max())
        while True:
            draw = int(torch.randint(2**31, (), generator=source, device=CPU))
            pool = self.sample(offsets, 2 * cycle * size, draw)
            yield from pool.sample(len(pool), draw).batches(size)

    def probes(self, seen: np.ndarray, per_class: int, seed: int) -> tuple[Split, Split, Split]:
        """Seen combinations, unseen ones made of the same parts if they can be, and a control."""
        train, test = (self.sample(flags, per_class, seed) for flags in (seen, ~seen))
        return train, test, self.sample(seen, per_class, derive_seed(seed, "floor"))

    def test_share(self, seen: np.ndarray) -> float:
        return float(1 - seen.mean())

    @abstractmethod
    def regions(self) -> Tensor:
        """(factor, ...): 1 where each factor lies, and 0 elsewhere."""

    @abstractmethod
    def _parts(self, first: Tensor, second: Tensor, source: torch.Generator) -> Pair:
        """A part for each label of each factor."""

    @abstractmethod
    def _joined(self, first: Tensor, second: Tensor) -> Tensor: ...


class TwoFactorImages(TwoFactors):
    """Pictures from 2 to 5 classes of `images`, each in a noisy one-pixel frame of some colour.

    An example's labels are (picture, colour).
    """

    def __init__(self, images: Split, classes: Sequence[int], *, noise: float = 0.2) -> None:
        if images.x.ndim != 4 or images.x.shape[1] not in (1, 3):
            raise ValueError(
                "Two-factor images are made from grey or RGB images (N, C, H, W), not from inputs "
                f"of shape {tuple(images.x.shape)}. Choose a dataset of images."
            )
        self._pictures = [images.x[images.y == label].to(CPU) for label in classes]
        usable = len(set(classes)) == len(classes) and all(map(len, self._pictures))
        if not (usable and 2 <= len(classes) <= len(COLOURS)):
            raise ValueError(
                f"Choose 2 to {len(COLOURS)} different classes among the data's "
                f"{images.y.unique().tolist()}, not {list(classes)}."
            )
        self.n_classes, self.noise = len(classes), noise
        self.shape = (3, images.x.shape[2] + 2, images.x.shape[3] + 2)

    def regions(self) -> Tensor:
        centre = pad(torch.ones(self.shape[1] - 2, self.shape[2] - 2, device=CPU), (1, 1, 1, 1))
        return torch.stack([centre, 1 - centre])

    def _parts(self, first: Tensor, second: Tensor, source: torch.Generator) -> Pair:
        pictures = self._pictures[0].new_empty(len(first), *self._pictures[0].shape[1:])
        for label, pool in enumerate(self._pictures):
            size = (int((first == label).sum()),)
            rows = torch.randint(len(pool), size, generator=source, device=CPU)
            pictures[first == label] = pool[rows]
        colours = torch.tensor(list(COLOURS.values()), device=CPU)[second, :, None, None]
        return pictures, colours + self.noise * gaussian(source, len(second), *self.shape)

    def _joined(self, first: Tensor, second: Tensor) -> Tensor:
        second[:, :, 1:-1, 1:-1] = first
        return second - 0.5


class TwoFactorText(TwoFactors):
    """`length` topic words, then as many rating words. Token 0 pads and is never drawn.

    Each class has ten words. A word is of its example's class with probability `purity`, and
    otherwise any of that factor's.
    """

    _WORDS = 10

    def __init__(self, n_classes: int = 5, *, length: int = 6, purity: float = 0.8) -> None:
        self.n_classes = checks.whole("n_classes", n_classes, least=2)
        self.purity = checks.real("purity", purity, 0, 1, closed=True)
        self.shape = (2 * checks.whole("length", length),)
        self.n_tokens = 1 + 2 * self._WORDS * n_classes

    def regions(self) -> Tensor:
        return torch.eye(2, device=CPU).repeat_interleave(self.shape[0] // 2, dim=1)

    def _parts(self, first: Tensor, second: Tensor, source: torch.Generator) -> Pair:
        labels, per_factor = torch.stack([first, second])[..., None], self._WORDS * self.n_classes
        size = (2, len(first), self.shape[0] // 2)
        any_word = torch.randint(per_factor, size, generator=source, device=CPU)
        pure = torch.rand(size, generator=source, device=CPU) < self.purity
        topic, rating = 1 + (labels * self._WORDS + any_word % self._WORDS).where(pure, any_word)
        return topic, rating + per_factor

    def _joined(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], dim=1)


class Decomposed(nn.Module):
    """A tower for each factor, which sees that factor's region and `leak` times the rest."""

    masks: Tensor
    has_factors = True  # Tells `probing` that the classes are on the second axis.

    def __init__(self, towers: Sequence[nn.Module], regions: Tensor, leak: float = 0.0) -> None:
        super().__init__()
        self.towers, self.leak = nn.ModuleList(towers), leak
        self.register_buffer("masks", regions + leak * (1 - regions))

    def forward(self, x: Tensor) -> Tensor:
        """(example, class, factor), as cross_entropy takes it."""
        if not x.is_floating_point() and self.leak not in (0, 1):
            raise ValueError("A token is shown or hidden, never faint. Set leak to 0 or 1.")
        masks = self.masks if x.is_floating_point() else self.masks.to(x.dtype)
        outputs = [tower(x * mask) for tower, mask in zip(self.towers, masks, strict=True)]
        return torch.stack(outputs, dim=2)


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

    def stream(self, seen: np.ndarray, size: int, seed: int) -> Iterator[Pair]:
        """Endless batches of the seen combinations, reshuffled each epoch."""
        return _endless(_among(self.train, seen, "seen combinations to train on"), size, seed)

    def probes(self, seen: np.ndarray, per_class: int, seed: int) -> tuple[Split, Split, Split]:
        """Seen combinations, unseen ones, and other examples of the seen ones as a control."""
        known, new = (_among(self.test, f, "held-out seen and unseen ones") for f in (seen, ~seen))
        return _probes(known, new, per_class * self.n_classes, seed)

    def test_share(self, seen: np.ndarray) -> float:
        return float(1 - seen[*self.train.y.T.numpy()].mean())


def _among(split: Split, flags: np.ndarray, need: str) -> Split:
    examples = split[torch.from_numpy(flags[*split.y.T.numpy()])]
    if len(examples) < 2:
        raise ValueError(f"This split leaves too few {need}. Choose another, or add examples.")
    return examples


def _endless(examples: Split, size: int, seed: int) -> Iterator[Pair]:
    for epoch in training.epochs(len(examples), size, seed):
        yield from ((examples.x[rows], examples.y[rows]) for rows in epoch)


def _probes(known: Split, new: Split, most: int, seed: int) -> tuple[Split, Split, Split]:
    """All have one size, so that the floor is as noisy as the gap."""
    size = min(most, len(known) // 2, len(new))
    both = known.sample(2 * size, seed)
    return both[:size], new.sample(size, seed), both[size:]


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
        self._shares = len(data.classes) or 5  # A regression is probed like five classes.

    def stream(self, seen: np.ndarray, size: int, seed: int) -> Iterator[Pair]:
        """Endless batches, reshuffled each epoch."""
        parts = [pair[0] for pair, flag in zip([self.known, self.new], seen, strict=True) if flag]
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        return _endless(Split(x, y), size, seed)

    def probes(self, seen: np.ndarray, per_class: int, seed: int) -> tuple[Split, Split, Split]:
        """Held-out examples, shifted ones, and more held-out ones as a control, of one size."""
        return _probes(self.known[1], self.new[1], per_class * self._shares, seed)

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
    is_alike = (shifted.columns, shifted.vocabulary) == (data.columns, data.vocabulary)
    if not is_alike or x.shape[1:] != data.shape:
        raise ValueError(
            f"The examples of {shifted.name}, {shifted.shape}, must have the shape, columns and "
            f"vocabulary of those of {data.name}, {data.shape}. Save both alike."
        )
    if (data.targets or []) != (shifted.targets or []):
        raise ValueError(f"{shifted.name} must have the targets of {data.name}. Save both alike.")
    if data.targets:
        return Split(x, split.y)
    return Split(x, torch.tensor([numbers[name] for name in shifted.classes], device=CPU)[split.y])
