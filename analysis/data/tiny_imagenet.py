"""Tiny ImageNet, from its unpacked folder. Its test images have no labels, so `val` is used."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.data import images, labels
from analysis.data.request import Request
from analysis.data.splits import Data

_ANNOTATIONS = "val/val_annotations.txt"


def is_folder(path: Path) -> bool:
    return (path / "train").is_dir() and (path / _ANNOTATIONS).is_file()


def read(request: Request, folder: Path) -> Data:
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
    classes = labels.of_arrays(request, [np.array([*train.values(), *test.values()])], len(train))
    own_size = replace(request, image_size=images.opened(found[0]).width)
    return images.labelled(own_size, [*train, *test], classes)
