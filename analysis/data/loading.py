"""Turn a name or a path into data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from analysis import checks
from analysis.data import folders, npz, standard, tables, tiny_imagenet, two_labels
from analysis.data.splits import Data
from analysis.files import SHIPPED

EMBEDDED = "fashion-mnist-14"

_FILES = "a .npz file, a CSV file of texts or images, or a folder in a known layout"


def load(
    name_or_path: str | os.PathLike[str],
    *,
    label: str | Sequence[str] | None = None,
    image_size: int = 224,
    text_length: int = 100,
) -> Data:
    """Load a dataset by name, from a .npz or CSV file, or from a folder; see docs/data.md.

    `label` names the file's label array or column, or a list of them. Image files are scaled and
    cropped to `image_size`, and texts are cut to `text_length` words.
    Images come back as float32 (N, C, H, W) in [0, 1].
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"A dataset is a name or a path, not a {type(name_or_path).__name__}.")
    names = {_folded(name): name for name in (EMBEDDED, *standard.SOURCES)}
    name = names.get(_folded(name_or_path)) if isinstance(name_or_path, str) else None
    path = Path(name_or_path).expanduser()
    if (name or path.is_dir()) and label is not None:
        raise ValueError(f"{name or path} has its own labels. Leave out `label`.")
    if name == EMBEDDED:
        return replace(npz.read(SHIPPED / "data" / "fashion_mnist_14.npz"), name=name)
    if name:
        return standard.read(name)
    if tiny_imagenet.is_folder(path):
        return tiny_imagenet.read(path)
    if folders.is_folder(path):
        return folders.read(path, image_size)
    if two_labels.is_nico(path):
        return two_labels.read_nico(path, image_size)
    if two_labels.review_files(path):
        return two_labels.read_reviews(path, text_length)
    if path.suffix.lower() in tables.SUFFIXES and path.is_file():
        return tables.read(path, label, image_size, text_length)
    if path.suffix.lower() == ".npz":
        return npz.read(path, label)
    if path.exists():
        raise ValueError(f"{path} is not {_FILES}. {npz.LAYOUT}")
    message = checks.unknown("dataset", str(name_or_path), names.values())
    raise ValueError(f"{message} Or give the path of {_FILES}.")


def _folded(name: str) -> str:
    """CIFAR-10, cifar_10 and cifar10 are one name."""
    return name.lower().translate(str.maketrans("", "", "-_ "))
