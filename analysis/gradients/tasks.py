"""Made-up examples with two labels, each shown by its own part of the input."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis import checks
from analysis.data import Split
from analysis.runtime import CPU, derive_seed, gaussian, generator

COLOURS = {
    "red": (1.0, 0.0, 0.0),
    "green": (0.0, 1.0, 0.0),
    "blue": (0.0, 0.0, 1.0),
    "yellow": (1.0, 1.0, 0.0),
    "cyan": (0.0, 1.0, 1.0),
}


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

    def stream(self, offsets: Any, size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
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
    def _parts(
        self, first: Tensor, second: Tensor, source: torch.Generator
    ) -> tuple[Tensor, Tensor]:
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

    def _parts(
        self, first: Tensor, second: Tensor, source: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        pictures = self._pictures[0].new_empty(len(first), *self._pictures[0].shape[1:])
        for label, pool in enumerate(self._pictures):
            size = (int((first == label).sum()),)
            pictures[first == label] = pool[
                torch.randint(len(pool), size, generator=source, device=CPU)
            ]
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

    def _parts(
        self, first: Tensor, second: Tensor, source: torch.Generator
    ) -> tuple[Tensor, Tensor]:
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
