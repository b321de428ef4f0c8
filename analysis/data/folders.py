"""A folder for each class, of images or of text files, with or without train and test folders."""

import re
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis import checks
from analysis.data import images, labels, words
from analysis.data.images import ImageStream, streamed
from analysis.data.labels import Labels
from analysis.data.request import Request, listed
from analysis.data.splits import Data
from analysis.files import read_text
from analysis.runtime import CPU, free_memory

TRAIN = ("train", "training")
TEST = ("val", "valid", "validation", "test", "testing", "dev", "eval")  # ImageNet's test is bare.

_AFTER_SPLIT = r"[-_ ]?(set|data|dataset|images|imgs|split|\d+)?"
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}

Listing = dict[Path, str]  # The class of each file.


def read(request: Request, folder: Path) -> Data:
    is_flat = request.like and not images.folders_in(folder)
    roots = [folder] if is_flat else _split_folders(request, folder)
    splits = [dict.fromkeys(files(root), "") if is_flat else _listing(root) for root in roots]
    has_images = any(images.is_image(path) for path in splits[0])
    splits = [_usable(request, *pair, has_images) for pair in zip(roots, splits, strict=True)]
    classes = sorted({*splits[0].values()})
    if not request.like:
        if len(classes) < 2:
            raise ValueError(f"{roots[0]} has the one class {classes[0]!r}. Give at least two.")
        if strangers := sorted({*splits[-1].values()} - {*classes}):
            raise ValueError(
                f"{folder}: class {strangers[0]!r} has no training examples. Add them."
            )
    paths = [path for split in splits for path in split]
    names = np.array([name for split in splits for name in split.values()])
    n_train = len(splits[0]) if len(roots) > 1 else None
    found = (
        labels.absent(request, len(paths))
        if is_flat
        else labels.of_arrays(request, [names], n_train)
    )
    if not has_images:
        data = words.labelled(request, [*map(read_text, paths)], found)
    else:
        data = of_images(request, paths, found)
    real = {parent.resolve() for parent in {path.parent for path in paths}}
    linked = sorted(str(parent) for parent in real if not parent.is_relative_to(folder.resolve()))
    return replace(data, also_read=tuple(linked))


def split_names(names: list[str]) -> list[str]:
    """That of the training split and, if there is one, of the test split; or neither."""

    def first(words: tuple[str, ...], before: str) -> list[str]:
        forms = [before + word + after for after in ("", _AFTER_SPLIT) for word in words]
        return [name for form in forms for name in names if re.fullmatch(form, name.lower())][:1]

    if train := first(TRAIN, ""):
        return train + first(TEST, "")
    for name in names:  # As in seg_train and seg_test, but not in freight_train and blood_test.
        before = re.escape(name.lower().partition("train")[0])
        if len(both := first(TRAIN, before) + first(TEST, before)) == 2:
            return both
    return []


def of_images(request: Request, paths: list[Path], found: Labels) -> Data:
    if _streams(request, len(paths), found):
        return streamed(request, paths, found)
    return images.labelled(request, paths, found)


def _streams(request: Request, count: int, found: Labels) -> bool:
    if request.like:  # A stream crops otherwise.
        return isinstance(request.like.test, ImageStream)
    if not request.stream or request.image_size == images.AUTO or found.y.ndim > 1:
        return False
    size = checks.whole("image_size", request.image_size)
    return (
        request.stream == "always"
        or found.has_test_split
        or 2.5 * images.bytes_for(count, (size, size)) > free_memory(CPU)
    )


def _split_folders(request: Request, folder: Path) -> list[Path]:
    """The training and the test folder, or one folder that is to be split."""
    inside = images.folders_in(folder)
    roots = [folder / name for name in split_names([path.name for path in inside])]
    if not roots or images.files_in(roots[0]) or not images.folders_in(roots[0]):
        # Then it may be the class of trains.
        if len(roots) > 1:
            raise ValueError(_unsorted(roots[0]))
        return [folder]
    if unused := [path.name for path in inside if path not in roots]:
        request.warn(f"The folders {unused} are not read.")
    if len(roots) > 1:
        request.note(f"The folder {roots[1].name!r} is the test split.")
    # Unpacking an archive often doubles its folder.
    return [r / r.name if images.folders_in(r) == [r / r.name] else r for r in roots]


def _listing(root: Path) -> Listing:
    classes = images.folders_in(root)
    if not classes or images.files_in(root):
        raise ValueError(_unsorted(root))
    return {path: kind.name for kind in classes for path in files(kind, {root.resolve()})}


def files(folder: Path, above: Set[Path] = frozenset()) -> Iterator[Path]:
    """At any depth and through links, except those that lead back up."""
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES):
            yield from files(path, above | {real}) if path.is_dir() else [path]


def _usable(request: Request, root: Path, listing: Listing, has_images: bool) -> Listing:
    suffixes, what = (
        (images.SUFFIXES, "images") if has_images else ({".txt"}, "images or .txt files")
    )
    usable = {path: name for path, name in listing.items() if path.suffix.lower() in suffixes}
    filled = {*usable.values()}
    empty = [kind for kind in images.folders_in(root) if kind.name not in filled]
    if not usable or (empty and not request.like):
        raise ValueError(f"{[*empty, root][0]} holds no {what}. Fill or remove it.")
    if others := [path for path in listing if path not in usable]:
        some = listed(others, 1, str)
        request.warn(f"{len(others)} file(s) are not read, as they are no {what}: {some}.")
    return usable


def _unsorted(folder: Path) -> str:
    return f"{folder} must hold a folder of images for each class, or of .txt files. Sort them so."
