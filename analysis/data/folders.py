"""Images that stay on disk and are read as they are needed, from a folder in ImageNet's layout."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from analysis import checks
from analysis.data import images
from analysis.data.splits import Data, Split, sampled_rows
from analysis.runtime import CPU, derive_seed, generator, seeded

_FEWEST_FOR_WORKERS = 2000  # Images. For fewer, starting the processes takes longer than reading.

Request = tuple[int, int | None]  # A row, and the seed of its random crop if it gets one.


@dataclass(frozen=True, eq=False, repr=False)
class ImageStream:
    """Like a Split, without `x`. Images are RGB, scaled and cropped to `size` × `size`."""

    paths: np.ndarray
    y: Tensor
    size: int
    functions: tuple[Callable[[Tensor], Tensor], ...] = ()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> "ImageStream":
        return replace(self, paths=self.paths[rows], y=self.y[rows])

    def __repr__(self) -> str:
        return f"ImageStream({len(self):,} examples of shape {self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.size, self.size)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Central crops, in order; the last batch may be short."""
        return self._read([(row, None) for row in range(len(self))], checks.whole("size", size))

    def training_batches(self, size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Full batches without end, reshuffled each epoch, cropped and mirrored at random."""
        size = min(size, len(self))

        def requests() -> Iterator[Request]:
            for epoch in count():
                rows = torch.randperm(len(self), generator=generator(seed, epoch), device=CPU)
                for row in rows[: len(self) - len(self) % size].tolist():
                    yield row, derive_seed(seed, "crop", epoch, row)

        return self._read(requests(), size)

    def sample(self, n: int, seed: int) -> "ImageStream":
        return self[sampled_rows(len(self), n, seed).tolist()]

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "ImageStream":
        """The function is applied to each batch as it is read, and must keep its shape."""
        return replace(self, functions=(*self.functions, function))

    def in_memory(self) -> Split:
        return Split(torch.cat([x for x, _ in self.batches(256)]), self.y)

    def _read(self, requests: Iterable[Request], size: int) -> Iterator[tuple[Tensor, Tensor]]:
        workers = torch.get_num_threads() - 1 if len(self) >= _FEWEST_FOR_WORKERS else 0
        loader = DataLoader(
            _Files(self.paths, self.size),
            size,
            sampler=requests,
            num_workers=workers,
            generator=generator(0),  # Or it would draw from the global one.
        )
        for pixels, rows in loader:
            x = pixels / 255
            for function in self.functions:
                x = function(x)
            yield x, self.y[rows]


class _Files(Dataset[tuple[Tensor, int]]):
    def __init__(self, paths: np.ndarray, size: int) -> None:
        from torchvision import transforms as t  # Slow to import.

        self.paths = paths
        self.central = t.Compose([t.Resize(size * 8 // 7), t.CenterCrop(size), t.PILToTensor()])
        self.random = t.Compose(
            [t.RandomResizedCrop(size), t.RandomHorizontalFlip(), t.PILToTensor()]
        )

    def __getitem__(self, request: Request) -> tuple[Tensor, int]:
        row, seed = request
        image = images.opened(self.paths[row])
        if seed is None:
            return self.central(image), row
        with seeded(seed):  # Its own seed, so that the number of workers does not matter.
            return self.random(image), row


def is_folder(path: Path) -> bool:
    return (path / "train").is_dir() and _held_out(path) is not None


def read(folder: Path, size: int) -> Data:
    splits = [_images(folder / "train"), _images(_held_out(folder) or folder)]
    classes = list(splits[0])
    if len(classes) < 2:
        raise ValueError(f"{folder / 'train'} has the one class {classes[0]!r}. Give at least two.")
    if strangers := [name for name in splits[1] if name not in classes]:
        raise ValueError(f"{folder}: class {strangers[0]!r} has no training images. Add them.")
    streams = []
    for split in splits:
        paths = np.array([path for found in split.values() for path in found])
        y = np.repeat([classes.index(name) for name in split], [*map(len, split.values())])
        streams.append(ImageStream(paths, torch.from_numpy(y), checks.whole("image_size", size)))
    return Data(str(folder), classes, streams[0], streams[1])


def _held_out(folder: Path) -> Path | None:
    """ImageNet's test images have no labels, so `val` comes first."""
    return next((folder / name for name in ("val", "test") if (folder / name).is_dir()), None)


def _images(split: Path) -> dict[str, list[str]]:
    classes = {f.name: [*map(str, images.files_in(f))] for f in images.folders_in(split)}
    if images.files_in(split) or not classes:
        raise ValueError(f"{split} must hold a folder of images for each class. Sort them so.")
    if empty := [name for name, found in classes.items() if not found]:
        raise ValueError(f"{split / empty[0]} holds no images. Fill or remove it.")
    return classes
