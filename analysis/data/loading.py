"""Turn a name or a path into data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from analysis import checks
from analysis.data import folders, idx, npz, standard, tables, text, tiny_imagenet, two_labels
from analysis.data.splits import Data
from analysis.data.words import Reading
from analysis.files import SHIPPED

EMBEDDED = "fashion-mnist-14"

_FILES = "a .npz, CSV, TSV, idx or .txt file, or a folder with a folder for each class"


def load(
    name_or_path: str | os.PathLike[str],
    *,
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    series: bool = False,
    image_size: int | str = 224,
    text_length: int = 100,
    tokens: str | os.PathLike[str] | list[str] | None = None,
    stream: bool = True,
) -> Data:
    """Load a dataset by name, from a file or from a folder; see docs/your-data.md.

    `label` names the file's label array or column, or a list of them. Image files are scaled and
    cropped to `image_size`; "auto" keeps small ones as they are. Without `stream` they are always
    held in memory. Texts are cut to `text_length` words, or to that many of the `tokens` of a
    tokenizer.json. Images come back as float32 (N, C, H, W) in [0, 1].
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"A dataset is a name or a path, not a {type(name_or_path).__name__}.")
    if task is not None:
        checks.one_of("task", task, ["classes", "regression"])
    name, path = _known_name(name_or_path), Path(name_or_path).expanduser()
    reading, suffix = (
        Reading(text_length, tokens),
        "" if name or path.is_dir() else path.suffix.lower(),
    )
    if suffix == ".npz":
        return npz.read(path, label, task, series)
    if not name and not path.exists():
        missing = f"There is no file or folder at {path.absolute()}."
        if path.suffix or path.name != name_or_path:
            raise ValueError(f"{missing} Check the path.")
        message = checks.unknown("dataset name", name_or_path, [EMBEDDED, *standard.SOURCES])
        raise ValueError(f"{missing} {message} Or give the path of {_FILES}.")
    if suffix in tables.SUFFIXES or (suffix == ".txt" and label is not None):
        return tables.read(path, label, image_size, reading, task, series)
    if label is not None:
        raise ValueError(f"{name or path} has its own labels. Leave out `label`.")
    if name == EMBEDDED:
        return replace(npz.read(SHIPPED / "data" / "fashion_mnist_14.npz"), name=name)
    if name:
        return standard.read(name)
    if suffix == ".txt":
        return text.next_tokens(path, text_length, tokens)
    if idx.files(path):
        return idx.read(path)
    if not path.is_dir():
        raise ValueError(f"{path} is not {_FILES}. {npz.LAYOUT}")
    if tiny_imagenet.is_folder(path):
        return tiny_imagenet.read(path)
    if two_labels.is_nico(path):
        return two_labels.read_nico(path, image_size)
    if two_labels.review_files(path):
        return two_labels.read_reviews(path, reading)
    return folders.read(path, image_size, stream, reading)


def _known_name(name_or_path: object) -> str | None:
    """CIFAR-10, cifar_10 and cifar10 are one name."""

    def folded(name: str) -> str:
        return name.lower().translate(str.maketrans("", "", "-_ "))

    names = {folded(name): name for name in (EMBEDDED, *standard.SOURCES)}
    return names.get(folded(name_or_path)) if isinstance(name_or_path, str) else None
