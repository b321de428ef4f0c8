"""Read image files into one array."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from analysis import checks
from analysis.progress import progress
from analysis.runtime import CPU, require_memory

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in SUFFIXES)


def folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_dir())


def opened(path: str | Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            return file.convert("RGB")
    except OSError:
        raise ValueError(f"{path} is missing or is not a whole image. Replace it.") from None


def squares(paths: Sequence[Path], size: int) -> np.ndarray:
    """(image, 3, size, size) in uint8, each scaled to cover the square and cropped to it."""
    n_bytes = 30 * checks.whole("image_size", size) ** 2 * len(paths)
    require_memory(n_bytes, CPU, f"Loading {len(paths):,} images", "Lower image_size.")
    pixels = [np.asarray(ImageOps.fit(opened(p), (size, size))) for p in progress(paths, "images")]
    return np.stack(pixels).transpose(0, 3, 1, 2)
