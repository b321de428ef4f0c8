"""Images that stay on disk and are read as they are needed."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from analysis import checks
from analysis.data import images
from analysis.data.arrays import Range
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data, Split, sampled_rows
from analysis.runtime import CPU, derive_seed, generator, seeded

_FEWEST_FOR_WORKERS = 2000  # Images. For fewer, starting the processes takes longer than reading.
_CHECKED_AT_ONCE = 2000  # Images. A larger stream finds a broken one only when it gets there.
_BATCH = 32

Wanted = tuple[int, int | None]  # A row, and the seed of its random crop if it gets one.


@dataclass(frozen=True, eq=False, repr=False)
class ImageStream:
    """Like a Split, but `x` is read only on request. Images become RGB squares of `size`."""

    paths: np.ndarray
    y: Tensor
    size: int
    functions: tuple[Callable[[Tensor], Tensor], ...] = ()
    deep: Range | None = None  # The values that become 0 and 1, if there are images of over 8 bits.

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> "ImageStream":
        return replace(self, paths=self.paths[rows], y=self.y[rows])

    def __repr__(self) -> str:
        return f"ImageStream({len(self):,} examples of shape {self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.size, self.size)

    @cached_property
    def x(self) -> Tensor:
        n_bytes = images.bytes_for(len(self), (self.size, self.size))
        batch = images.bytes_for(min(len(self), _BATCH), (self.size, self.size))
        fix = "Lower image_size, or use batches()."
        reserve(n_bytes + 4 * batch, f"Holding {len(self):,} images", fix)
        x = torch.empty(len(self), *self.shape, dtype=torch.float32, device=CPU)
        for slots, (some, _) in zip(x.split(_BATCH), self.batches(_BATCH), strict=True):
            slots.copy_(some)
        return x

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Central crops, in order; the last batch may be short."""
        return self._read([(row, None) for row in range(len(self))], checks.whole("size", size))

    def training_batches(
        self, size: int, seed: int, start: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Full batches from number `start` on, reshuffled, cropped and mirrored at random."""
        size = min(size, len(self))

        def requests() -> Iterator[Wanted]:
            for epoch in count():
                rows = torch.randperm(len(self), generator=generator(seed, epoch), device=CPU)
                for row in rows[: len(self) - len(self) % size].tolist():
                    yield row, derive_seed(seed, "crop", epoch, row)

        return self._read(islice(requests(), start * size, None), size)

    def sample(self, n: int, seed: int) -> "ImageStream":
        return self[sampled_rows(len(self), n, seed).tolist()]

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "ImageStream":
        """The function is applied to each batch as it is read, and must keep its shape."""
        return replace(self, functions=(*self.functions, function))

    def in_memory(self) -> Split:
        return Split(self.x, self.y)

    def _read(self, requests: Iterable[Wanted], size: int) -> Iterator[tuple[Tensor, Tensor]]:
        # Only Linux forks safely, and a spawned worker would run the caller's script again.
        forks = sys.platform == "linux" and len(self) >= _FEWEST_FOR_WORKERS
        workers = torch.get_num_threads() - 1 if forks else 0
        loader = DataLoader(
            _Files(self.paths, self.size, self.deep),
            size,
            sampler=requests,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            generator=generator(0),  # Or it would draw from the global one.
        )
        for pixels, rows in loader:
            x = pixels / 255
            for function in self.functions:
                x = function(x)
            yield x, self.y[rows]


def streamed(request: Request, sources: Sequence[Any], found: Labels) -> Data:
    for source in sources if len(sources) <= _CHECKED_AT_ONCE else []:
        images.opened(source, draft=True)
    deep, _ = images.survey(request, sources[:: 1 + (len(sources) - 1) // _CHECKED_AT_ONCE])
    # A worker would copy Python objects as it reads them, but shares an array of text.
    are_paths = all(isinstance(source, Path) for source in sources)
    files = np.array([*map(str, sources)]) if are_paths else np.fromiter(sources, object)
    size = request.like.shape[-1] if request.like else request.image_size
    both = ImageStream(files[found.order], torch.from_numpy(found.y), size, deep=deep)
    train, test = both[: found.n_train], both[found.n_train :]
    fields: dict[str, Any] = {"targets": found.targets, "has_test_split": found.has_test_split}
    return Data(request.name, found.classes, train, test, **fields)


class _Files(Dataset[tuple[Tensor, int]]):
    def __init__(self, paths: np.ndarray, size: int, deep: Range | None) -> None:
        from torchvision import transforms as t  # Slow to import.

        self.paths, self.deep = paths, deep
        self.central = t.Compose([t.Resize(size * 8 // 7), t.CenterCrop(size), t.PILToTensor()])
        self.random = t.Compose(
            [t.RandomResizedCrop(size), t.RandomHorizontalFlip(), t.PILToTensor()]
        )

    def __getitem__(self, request: Wanted) -> tuple[Tensor, int]:
        row, seed = request
        image = images.opened(self.paths[row], self.deep or (0, 65535))
        if seed is None:
            pixels = self.central(image)
        else:
            with seeded(seed):  # Its own seed, so that the number of workers does not matter.
                pixels = self.random(image)
        return (pixels.float() if self.deep else pixels).expand(3, -1, -1), row
