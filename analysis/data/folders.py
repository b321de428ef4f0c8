"""A folder for each class, of images or of text files, with or without train and test folders."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from analysis import checks
from analysis.data import images, words
from analysis.data.arrays import from_arrays, held_out
from analysis.data.splits import Data
from analysis.data.streams import ImageStream
from analysis.files import read_text
from analysis.runtime import CPU, free_memory

TRAIN = ("train", "training")
TEST = ("val", "valid", "validation", "test", "testing")  # ImageNet's `test` has no labels.

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_CHECKED_AT_ONCE = 2000  # Images. A larger stream finds a broken one only when it gets there.

Listing = dict[Path, str]  # The class of each file.


def read(folder: Path, image_size: Any, stream: bool, reading: words.Reading) -> Data:
    roots = _split_folders(folder)
    splits = [_listing(root) for root in roots]
    has_images = any(images.is_image(path) for path in splits[0])
    splits = [_usable(root, split, has_images) for root, split in zip(roots, splits, strict=True)]
    classes = sorted({*splits[0].values()})
    if len(classes) < 2:
        raise ValueError(f"{roots[0]} has the one class {classes[0]!r}. Give at least two.")
    if strangers := sorted({*splits[-1].values()} - {*classes}):
        raise ValueError(f"{folder}: class {strangers[0]!r} has no training examples. Add them.")
    paths = [path for split in splits for path in split]
    labels = [np.array([*split.values()]) for split in splits]
    if not has_images:
        texts = [[*map(read_text, split)] for split in splits]
        return words.from_texts(str(folder), texts, [labels], reading)
    if stream and image_size != images.AUTO:
        size = checks.whole("image_size", image_size)
        if len(roots) > 1 or images.bytes_for(len(paths), (size, size)) > free_memory(CPU):
            return _streamed(folder, classes, paths, labels, size)
    parts = np.split(images.as_array(paths, image_size), [len(labels[0])])
    return from_arrays(str(folder), parts[: len(labels)], [labels])


def _streamed(
    folder: Path, classes: list[str], paths: list[Path], labels: list[np.ndarray], size: int
) -> Data:
    for path in paths if len(paths) <= _CHECKED_AT_ONCE else []:
        images.opened(path, draft=True)
    y = np.searchsorted(classes, np.concatenate(labels))
    everything = ImageStream(np.array([*map(str, paths)]), torch.from_numpy(y), size)
    is_test = np.arange(len(y)) >= len(labels[0]) if len(labels) > 1 else held_out(y)
    return Data(str(folder), classes, everything[~is_test], everything[is_test])


def _split_folders(folder: Path) -> list[Path]:
    """The training and the test folder, or one folder that is to be split."""
    inside = {path.name.lower(): path for path in images.folders_in(folder)}
    train, test = (
        [inside[name] for name in names if name in inside][:1] for names in (TRAIN, TEST)
    )
    if not train or images.files_in(train[0]) or not images.folders_in(train[0]):
        # Then it may be the class of trains.
        if train and test:
            raise ValueError(_unsorted(train[0]))
        return [folder]
    if unused := [path.name for path in inside.values() if path not in train + test]:
        warnings.warn(f"{folder}: the folders {unused} are not read.", stacklevel=4)
    return train + test


def _listing(root: Path) -> Listing:
    classes = images.folders_in(root)
    if not classes or images.files_in(root):
        raise ValueError(_unsorted(root))
    return {
        path: kind.name
        for kind in classes
        for path in sorted(kind.rglob("[!.]*"))
        if not any(map(_is_hidden, path.parts[len(kind.parts) :]))
        and (images.is_image(path) or not path.is_dir())
    }


def _usable(root: Path, listing: Listing, has_images: bool) -> Listing:
    suffixes, what = (
        (images.SUFFIXES, "images") if has_images else ({".txt"}, "images or .txt files")
    )
    usable = {path: name for path, name in listing.items() if path.suffix.lower() in suffixes}
    filled = {*usable.values()}
    if empty := [kind for kind in images.folders_in(root) if kind.name not in filled]:
        raise ValueError(f"{empty[0]} holds no {what}. Fill or remove it.")
    if others := [path for path in listing if path not in usable]:
        message = f"{len(others)} file(s) are not read, as they are no {what}: {others[0]}"
        warnings.warn(message + ", ..." * (len(others) > 1), stacklevel=4)
    return usable


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _unsorted(folder: Path) -> str:
    return f"{folder} must hold a folder of images for each class, or of .txt files. Sort them so."
