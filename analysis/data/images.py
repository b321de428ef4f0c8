"""Image files, read into one array or left on disk as a stream."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median_low
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from analysis import checks
from analysis.data.arrays import white_of
from analysis.data.containers import Data, Request, Split, reserve
from analysis.data.labels import Labels
from analysis.probing.batches import sampled_rows
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, free_memory, generator, seeded

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}

_LARGEST_KEPT, _USUAL_SIDE = 64, 32  # Pixels. A dense G grows with the fourth power of the side.
_BACKGROUND = "grey"  # So that neither black nor white strokes vanish.
_CHECKED_AT_ONCE = 2000  # Images. A larger stream finds a broken one only when it gets there.
_BATCH = 32
_DRAWING = threading.Lock()  # torchvision draws its crops from the global generator.

Source = str | Path | IO[bytes] | Image.Image
Range = tuple[float, float]  # The values that become 0 and 1 in images of over 8 bits.


def is_image(path: Path | str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def opened(source: Source, deep: Range = (0, 65535), *, draft: bool = False) -> Image.Image:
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


def as_saved(source: Source, deep: Range | None = None) -> Image.Image:
    """As another library would open it, unless it needs a `deep` range."""
    with _opening(source) as file:
        return opened(file, deep).convert("RGB") if deep else file.copy()


def sizes(sources: Sequence[Source] | np.ndarray) -> Iterator[tuple[int, int]]:
    """The width and height of up to 500 of them."""
    for source in sources[:: 1 + len(sources) // 500]:
        with _opening(source) as file:
            yield file.size


def auto_size(sources: Sequence[Source] | np.ndarray) -> tuple[int, int]:
    found = [*sizes(sources)]
    if len({*found}) == 1 and max(found[0]) <= _LARGEST_KEPT:
        return opened(sources[0]).size
    side = min(median_low(map(min, found)), _USUAL_SIDE)
    return side, side


@contextmanager
def _opening(source: Source) -> Iterator[Image.Image]:
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as file:
            yield file
    except Image.DecompressionBombError:
        raise ValueError(f"{source} has over 178 million pixels. Scale it down.") from None
    except (OSError, SyntaxError):
        raise ValueError(f"{source} is missing or is not a whole image. Replace it.") from None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _survey(request: Request, sources: Sequence[Source]) -> tuple[Range | None, bool]:
    """One range for any images of over 8 bits, and whether some image may have colour."""
    spans, are_floats, has_colour, terms = [], False, False, request.terms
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
    if not spans:
        if not terms.white:
            raise ValueError("the known data has no pixels in a usual range. Save both alike.")
        return None, has_colour
    if not terms.deep:
        are_16_bits = not are_floats and min(spans) >= 0 and max(spans) <= 65535
        terms.white = white_of(np.array(spans, "u2" if are_16_bits else "f8"))
        terms.deep = (0, terms.white or 1)
    request.note(f"All images of over 8 bits are divided by {terms.deep[1]}.")
    return terms.deep, has_colour


def held_or_streamed(request: Request, paths: list[Path], found: Labels) -> Data:
    if request.like:  # A stream crops otherwise.
        streams = isinstance(request.like.test, ImageStream)
    elif not request.stream or request.image_size == "auto" or found.y.ndim > 1:
        streams = False
    else:
        n_bytes = 12 * len(paths) * checks.whole("image_size", request.image_size) ** 2
        is_large = 2.5 * n_bytes > free_memory(CPU)
        streams = request.stream == "always" or found.has_test_split or is_large
    return streamed(request, paths, found) if streams else labelled(request, paths, found)


def labelled(request: Request, sources: Sequence[Source], found: Labels) -> Data:
    """Each is scaled to cover the size and cropped to it.

    With "auto", small images of one size stay as they are, and grey ones get one channel.
    """
    is_auto = request.image_size == "auto" and not request.like
    deep, has_colour = _survey(request, sources)
    if is_auto:
        channels, (width, height) = 3 if has_colour else 1, auto_size(sources)
    elif not request.like:
        channels, width = 3, checks.whole("image_size", request.image_size)
        height = width
    elif len(shape := request.like.shape) == 3 and shape[0] in (1, 3):
        channels, height, width = shape
    else:
        raise ValueError(f"it holds images, and the known data examples of shape {shape}.")
    n_bytes = 4 * len(sources) * channels * height * width + 12 * math.prod(next(sizes(sources)))
    reserve(n_bytes, f"Loading {len(sources):,} images", "Lower image_size.")
    x = np.empty((len(sources), channels, height, width), np.float32)
    is_grey, n_blank = is_auto, 0
    for slot, row in zip(x, progress(found.order, "images"), strict=True):
        image = opened(sources[row], deep or (0, 255))
        if image.size != (width, height):
            request.note(f"Images are scaled and cropped to {width} × {height} pixels.")
        if channels == 1 and image.mode == "RGB":
            image = image.convert("L")
        pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, (width, height)))).transpose(2, 0, 1)
        slot[:] = pixels.clip(*image.getextrema()) if _is_deep(image) else pixels  # It overshoots.
        is_grey = is_grey and bool((pixels == pixels[:1]).all())
        n_blank += bool(slot.min() == slot.max())
    if n_blank:
        request.warn(f"{n_blank:,} of the {len(x):,} images are blank.")
    x /= 255
    return _named(found, sources).with_inputs(np.ascontiguousarray(x[:, :1]) if is_grey else x)


def streamed(request: Request, sources: Sequence[Source], found: Labels) -> Data:
    if len(sources) <= _CHECKED_AT_ONCE:
        for source in sources:
            opened(source, draft=True)
    deep, _ = _survey(request, sources[:: 1 + (len(sources) - 1) // _CHECKED_AT_ONCE])
    paths = np.fromiter((str(s) if isinstance(s, Path) else s for s in sources), object)
    size: Any = request.like.shape[-1] if request.like else request.image_size
    y = torch.from_numpy(found.y)
    return _named(found, sources).divided(ImageStream(paths[found.order], y, size, deep=deep))


def _named(found: Labels, sources: Sequence[Source]) -> Labels:
    are_files = isinstance(sources[0], str | Path)
    return replace(found, sources=np.array([*map(str, sources)], object)) if are_files else found


@dataclass(frozen=True, eq=False, repr=False)
class ImageStream:
    """Like a Split, but `x` is read only on request. Images become RGB squares of `size`."""

    paths: np.ndarray
    y: Tensor
    size: int
    functions: tuple[Callable[[Tensor], Tensor], ...] = ()
    deep: Range | None = None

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
        n_bytes = 12 * self.size**2 * (len(self) + 4 * min(len(self), _BATCH))
        reserve(n_bytes, f"Holding {len(self):,} images", "Lower image_size, or use batches().")
        x = torch.empty(len(self), *self.shape, dtype=torch.float32, device=CPU)
        for slots, (some, _) in zip(x.split(_BATCH), self.batches(_BATCH), strict=True):
            slots.copy_(some)
        return x

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Central crops, in order; the last batch may be short."""
        starts = range(0, len(self), checks.whole("size", size))
        rows = [*range(len(self))]
        return (self._read(rows[start : start + size], self._central) for start in starts)

    def training_batches(
        self, size: int, seed: int, start: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Full batches from number `start` on, reshuffled, cropped and mirrored at random."""
        size = min(size, len(self))
        first_epoch, skipped = divmod(start, len(self) // size)
        for epoch in count(first_epoch):
            order = torch.randperm(len(self), generator=generator(seed, epoch), device=CPU)
            for rows in order[skipped * size : len(self) - len(self) % size].split(size):
                yield self._read(rows.tolist(), partial(self._random, seed, epoch))
            skipped = 0

    def sample(self, n: int, seed: int) -> "ImageStream":
        return self[sampled_rows(len(self), n, seed).tolist()]

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "ImageStream":
        """The function is applied to each batch as it is read, and must keep its shape."""
        return replace(self, functions=(*self.functions, function))

    def in_memory(self) -> Split:
        return Split(self.x, self.y)

    def _read(self, rows: list[int], crop: Callable[[int], Image.Image]) -> tuple[Tensor, Tensor]:
        """PIL releases the GIL. No thread reads ahead, or it would draw while the caller does."""
        from torchvision.transforms.functional import pil_to_tensor  # Slow to import.

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            crops = [*pool.map(crop, rows)]
        x = torch.stack([pil_to_tensor(image).expand(3, -1, -1) for image in crops]) / 255
        for function in self.functions:
            x = function(x)
        return x, self.y[rows]

    def _central(self, row: int) -> Image.Image:
        from torchvision.transforms.functional import center_crop, resize

        image = opened(self.paths[row], self.deep or (0, 65535))
        return center_crop(resize(image, self.size * 8 // 7), self.size)

    def _random(self, seed: int, epoch: int, row: int) -> Image.Image:
        from torchvision.transforms import RandomResizedCrop, functional

        image = opened(self.paths[row], self.deep or (0, 65535))
        # Each image has its own seed, so that the number of threads does not matter.
        with _DRAWING, seeded(derive_seed(seed, "crop", epoch, row)):
            box = RandomResizedCrop.get_params(image, (0.08, 1.0), (3 / 4, 4 / 3))
            is_mirrored = torch.rand(1, device=CPU) < 0.5
        image = functional.resized_crop(image, *box, [self.size, self.size])
        return ImageOps.mirror(image) if is_mirrored else image
