"""Read image files into one array."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from analysis import checks
from analysis.progress import progress
from analysis.runtime import CPU, require_memory

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
AUTO = "auto"

_LARGEST_KEPT, _USUAL_SIDE = 64, 32  # Pixels. A dense G grows with the fourth power of the side.


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_in(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.glob("[!.]*")))


def folders_in(folder: Path) -> list[Path]:
    return sorted(p for p in folder.glob("[!.]*") if p.is_dir() and p.name != "__MACOSX")


def opened(path: str | Path, *, draft: bool = False) -> Image.Image:
    """As RGB, and upright. A `draft` may be smaller, and is quicker to decode."""
    with _opening(path) as file:
        if draft:
            file.draft(None, (1, 1))
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Sixteen bits, which convert would clip.
            image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
        return image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")


def bytes_for(count: int, size: tuple[int, int]) -> int:
    return 30 * size[0] * size[1] * count


def as_array(paths: Sequence[Path], image_size: Any) -> np.ndarray:
    """(image, channel, height, width) in uint8, each scaled to cover the size and cropped to it.

    With "auto", small images of one size stay as they are, and grey ones get one channel.
    """
    is_auto = image_size == AUTO
    size = _own_size(paths) if is_auto else (checks.whole("image_size", image_size),) * 2
    require_memory(
        bytes_for(len(paths), size), CPU, f"Loading {len(paths):,} images", "Lower image_size."
    )
    pixels = np.stack(
        [np.asarray(ImageOps.fit(opened(p), size)) for p in progress(paths, "images")]
    )
    is_grey = is_auto and bool((pixels == pixels[..., :1]).all())
    return pixels[..., : 1 if is_grey else 3].transpose(0, 3, 1, 2)


def _own_size(paths: Sequence[Path]) -> tuple[int, int]:
    sizes = []
    for path in paths[:: 1 + len(paths) // 500]:
        with _opening(path) as file:
            sizes.append(file.size)
    if len({*sizes}) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
        return sizes[0]
    return (min(median_low(map(min, sizes)), _USUAL_SIDE),) * 2


@contextmanager
def _opening(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has over 178 million pixels. Scale it down.") from None
    except (OSError, SyntaxError):
        raise ValueError(f"{path} is missing or is not a whole image. Replace it.") from None
