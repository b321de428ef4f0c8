"""Read image files into one array."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from analysis import checks
from analysis.data.arrays import Range, white_of
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data, Split, sampled_rows
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, generator, seeded

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
AUTO = "auto"

_LARGEST_KEPT, _USUAL_SIDE = 64, 32  # Pixels. A dense G grows with the fourth power of the side.
_BACKGROUND = "grey"  # So that neither black nor white strokes vanish.


def is_image(path: Path | str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def files_in(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.glob("[!.]*")))


def folders_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.glob("[!.]*") if p.is_dir() and p.name != "__MACOSX")


def opened(source: Any, deep: Range = (0, 65535), *, draft: bool = False) -> Image.Image:
    """Upright and from 0 to 255: as RGB, or beyond 8 bits as floats, which span the `deep` range.

    A `draft` may be smaller, and is quicker to decode.
    """
    with _opening(source) as file:
        if draft:
            file.draft(None, (1, 1))
        image = ImageOps.exif_transpose(file)
        if _is_deep(image):
            values = (np.asarray(image, float) - deep[0]) * 255 / ((deep[1] - deep[0]) or 1)
            return Image.fromarray(values.astype(np.float32))
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, _BACKGROUND)
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        return image.convert("RGB")


def as_saved(source: Any, deep: Range | None = None) -> Image.Image:
    """As another library would open it, unless it needs a `deep` range."""
    with _opening(source) as file:
        return opened(file, deep).convert("RGB") if deep else file.copy()


def sizes(sources: Sequence[Any] | np.ndarray) -> Iterator[tuple[int, int]]:
    """The width and height of up to 500 of them."""
    for source in sources[:: 1 + len(sources) // 500]:
        with _opening(source) as file:
            yield file.size


def survey(request: Request, sources: Sequence[Any]) -> tuple[Range | None, bool]:
    """One range for any images of over 8 bits, and whether some image may have colour."""
    spans, are_floats, has_colour = [], False, False
    for source in sources:
        with _opening(source) as file:
            has_colour |= Image.getmodebase(file.mode) != "L"
            if _is_deep(file):
                if not np.isfinite(values := np.asarray(file)).all():
                    raise ValueError(f"{source} has pixels that are NaN or infinite. Fill them.")
                spans += [float(values.min()), float(values.max())]
                are_floats |= file.mode == "F"
            if file.has_transparency_data:
                request.note(f"Whatever is transparent in an image is {_BACKGROUND}.")
            if getattr(file, "is_animated", False):
                request.note("Of an image with several frames, only the first is read.")
    if not spans and not request.terms.white:
        raise ValueError("the known data has no pixels in a usual range. Save both alike.")
    if not spans:
        return None, has_colour
    if not (request.like and request.terms.deep):
        are_16_bits = not are_floats and min(spans) >= 0 and max(spans) <= 65535
        white = white_of(np.array(spans, "u2" if are_16_bits else "f8"))
        request.terms.deep = (0, white or 1)
        request.terms.white = request.terms.white if request.like else white
    request.note(f"All images of over 8 bits are divided by {request.terms.deep[1]}.")
    return request.terms.deep, has_colour


def bytes_for(count: int, size: tuple[int, int], channels: int = 3) -> int:
    return 4 * channels * size[0] * size[1] * count


def labelled(request: Request, sources: Sequence[Any], found: Labels) -> Data:
    """Each is scaled to cover the size and cropped to it.

    With "auto", small images of one size stay as they are, and grey ones get one channel.
    """
    is_auto = request.image_size == AUTO and not request.like
    deep, has_colour = survey(request, sources)
    if not request.like:
        size = (
            auto_size(sources) if is_auto else (checks.whole("image_size", request.image_size),) * 2
        )
        channels = 3 if has_colour or not is_auto else 1
    elif len(shape := request.like.shape) == 3 and shape[0] in (1, 3):
        channels, size = shape[0], (shape[2], shape[1])
    else:
        raise ValueError(f"it holds images, and the known data examples of shape {shape}.")
    what = f"Loading {len(sources):,} images"
    with _opening(sources[0]) as file:
        decoding = 12 * file.width * file.height
    reserve(bytes_for(len(sources), size, channels) + decoding, what, "Lower image_size.")
    x, is_grey, blank = np.empty((len(sources), channels, *size[::-1]), np.float32), is_auto, 0
    for slot, row in zip(x, progress(found.order, "images"), strict=True):
        image = opened(sources[row], deep or (0, 255))
        if image.size != size:
            request.note("Images are scaled and cropped to {} × {} pixels.".format(*size))
        if channels == 1 and image.mode == "RGB":
            image = image.convert("L")
        pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, size))).transpose(2, 0, 1)
        slot[:] = pixels.clip(*image.getextrema()) if _is_deep(image) else pixels  # It overshoots.
        is_grey = is_grey and bool((pixels == pixels[:1]).all())
        blank += bool(slot.min() == slot.max())
    if blank:
        request.warn(f"{blank:,} of the {len(x):,} images are blank.")
    x /= 255
    return found.with_inputs(request.name, np.ascontiguousarray(x[:, :1]) if is_grey else x)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def auto_size(sources: Sequence[Any] | np.ndarray) -> tuple[int, int]:
    sizes = []
    for source in sources[:: 1 + len(sources) // 500]:
        with _opening(source) as file:
            is_small = max(file.size) <= _LARGEST_KEPT
            sizes.append(ImageOps.exif_transpose(file).size if is_small else file.size)
    if len({*sizes}) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
        return sizes[0]
    return (min(median_low(map(min, sizes)), _USUAL_SIDE),) * 2


@contextmanager
def _opening(source: Any) -> Iterator[Image.Image]:
    """Of a path, the bytes of a file, or an image."""
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as file:
            yield file
    except Image.DecompressionBombError:
        raise ValueError(f"{source} has over 178 million pixels. Scale it down.") from None
    except (OSError, SyntaxError):
        raise ValueError(f"{source} is missing or is not a whole image. Replace it.") from None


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
        n_bytes = bytes_for(len(self), (self.size, self.size))
        batch = bytes_for(min(len(self), _BATCH), (self.size, self.size))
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
        opened(source, draft=True)
    deep, _ = survey(request, sources[:: 1 + (len(sources) - 1) // _CHECKED_AT_ONCE])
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
        image = opened(self.paths[row], self.deep or (0, 65535))
        if seed is None:
            pixels = self.central(image)
        else:
            with seeded(seed):  # Its own seed, so that the number of workers does not matter.
                pixels = self.random(image)
        return (pixels.float() if self.deep else pixels).expand(3, -1, -1), row
