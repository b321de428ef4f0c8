"""Read image files into one array."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from analysis import checks
from analysis.data.arrays import Range, white_of
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data
from analysis.progress import progress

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
