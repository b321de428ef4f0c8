"""Images with two labels, of which only some combinations are seen in training."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis import checks
from analysis.data import Split
from analysis.runtime import CPU, gaussian, generator

COLOURS = {
    "red": (1.0, 0.0, 0.0),
    "green": (0.0, 1.0, 0.0),
    "blue": (0.0, 0.0, 1.0),
    "yellow": (1.0, 1.0, 0.0),
    "cyan": (0.0, 1.0, 1.0),
}


def diagonal_split(n_classes: int) -> tuple[list[int], list[int]]:
    """The offsets (j − i) mod n of the label pairs (i, j) for training, and for testing."""
    n_seen = min(checks.whole("n_classes", n_classes, least=2) // 2 + 1, n_classes - 1)
    return list(range(n_seen)), list(range(n_seen, n_classes))


class TwoFactorImages:
    """Pictures from 2 to 5 classes of `images`, each in a noisy one-pixel frame of some colour.

    An example's labels are (picture, colour), and its offset is (colour − picture) mod n_classes.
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

    def sample(self, offsets: Sequence[int], per_class: int, seed: int) -> Split:
        """Examples whose offsets cycle through `offsets`.

        One seed gives the same pictures and frames for any offsets, only combined differently.
        """
        source, n = generator(seed, "parts"), self.n_classes
        pictures = torch.cat(
            [
                pool[torch.randint(len(pool), (per_class,), generator=source, device=CPU)]
                for pool in self._pictures
            ]
        )
        colours = torch.tensor(list(COLOURS.values())[:n], device=CPU)[:, None, :, None, None]
        frames = colours + self.noise * gaussian(source, n, per_class, *self.shape)
        picture = torch.arange(n, device=CPU).repeat_interleave(per_class)
        index = torch.arange(per_class, device=CPU).repeat(n)
        colour = (picture + torch.tensor(offsets, device=CPU)[index % len(offsets)]) % n
        x = frames[colour, index]
        x[:, :, 1:-1, 1:-1] = pictures
        return Split(x - 0.5, torch.stack([picture, colour], dim=1))

    def stream(
        self, offsets: Sequence[int], size: int, seed: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches, each drawn afresh."""
        source = generator(seed, "stream")
        while True:
            draw = int(torch.randint(2**31, (), generator=source, device=CPU))
            pool = self.sample(offsets, 2 * len(offsets) * size, draw)
            yield from pool.sample(len(pool), draw).batches(size)

    def regions(self) -> Tensor:
        """(factor, H, W): 1 where each factor lies, and 0 elsewhere."""
        centre = pad(torch.ones(self.shape[1] - 2, self.shape[2] - 2, device=CPU), (1, 1, 1, 1))
        return torch.stack([centre, 1 - centre])


class Decomposed(nn.Module):
    """A tower for each factor, which sees that factor's region and `leak` times the rest."""

    masks: Tensor

    def __init__(self, towers: Sequence[nn.Module], regions: Tensor, leak: float = 0.0) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)
        self.register_buffer("masks", regions + leak * (1 - regions))

    def forward(self, x: Tensor) -> Tensor:
        """(example, class, factor), as cross_entropy takes it."""
        outputs = [tower(x * mask) for tower, mask in zip(self.towers, self.masks, strict=True)]
        return torch.stack(outputs, dim=2)
