"""Tiny ImageNet, from its unpacked folder. Its test images have no labels, so `val` is used."""

from pathlib import Path

import numpy as np

from analysis.data import images
from analysis.data.arrays import from_arrays
from analysis.data.splits import Data
from analysis.progress import progress
from analysis.runtime import CPU, require_memory

_ANNOTATIONS = "val/val_annotations.txt"


def is_folder(path: Path) -> bool:
    return (path / "train").is_dir() and (path / _ANNOTATIONS).is_file()


def read(folder: Path) -> Data:
    found = sorted(folder.glob("train/*/images/[!.]*.[Jj][Pp]*[Gg]"))
    train = {path: path.parts[-3] for path in found}
    test = {}
    for number, line in enumerate((folder / _ANNOTATIONS).read_text("utf-8-sig").splitlines(), 1):
        if len(fields := line.split()) == 1:
            raise ValueError(f"{folder / _ANNOTATIONS}, line {number}: give a file and its class.")
        if fields:
            test[folder / "val" / "images" / fields[0]] = fields[1]
    if not train or not test:
        raise ValueError(f"{folder} lacks training or validation images. Unpack the whole archive.")
    first = _image(found[0])
    n_bytes = 6 * first.size * (len(train) + len(test))
    require_memory(n_bytes, CPU, f"Loading {folder}", "Keep fewer classes in the folder.")
    inputs = [
        np.stack([_image(path, first.shape) for path in progress(split, "images")])
        for split in (train, test)
    ]
    return from_arrays(str(folder), inputs, [[np.array([*s.values()]) for s in (train, test)]])


def _image(path: Path, shape: tuple[int, ...] | None = None) -> np.ndarray:
    image = np.asarray(images.opened(path))
    if shape not in (None, image.shape):
        raise ValueError(f"{path} has another size than the other images. Resize it.")
    return image
