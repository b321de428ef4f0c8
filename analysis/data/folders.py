"""Data that lies in a folder: one for each class, or a public dataset in its own layout."""

import gzip
import os
import re
import socket
import zlib
from collections.abc import Iterator, Set
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.data import arrays, images, labels, texts
from analysis.data.containers import Data, Request, listed, reserve
from analysis.files import entries, read_text

IN_TORCHVISION = {name.lower(): name for name in ("MNIST", "CIFAR10", "CIFAR100", "SVHN")}
IN_TORCHVISION |= {"fashion-mnist": "FashionMNIST", "cifar10-16": "CIFAR10"}

_LEVELS = {"class": -1, "context": -2}  # In context/class.
_NICO = {"autumn", "dim", "grass", "outdoor", "rock", "water"}
_TINY_ANNOTATIONS = "val/val_annotations.txt"
_MOST_REVIEWS = 100_000  # From each file. That of the books has nine million.
_IDX_NAME = re.compile(r"[-._]idx\d?([-._]ubyte)?(\.gz)?$|[-._]ubyte(\.gz)?$", re.IGNORECASE)
_IDX_TEST = re.compile("t10k|test|val", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def read(request: Request, folder: Path) -> Data:
    if (folder / "train").is_dir() and (folder / _TINY_ANNOTATIONS).is_file():
        return _read_tiny_imagenet(request, folder)
    inside = _folders_in(folder)
    reviews = [path for path in entries(folder) if path.name.endswith((".json", ".json.gz"))]
    if reviews and len(inside) < 2 and not _has_images(folder):  # Or else they describe images.
        return _read_reviews(request, reviews)
    is_flat = bool(request.like and not inside)
    roots = [folder] if is_flat else _split_folders(request, folder)
    are_images = any(map(images.is_image, _files(roots[0])))
    splits = [_listing(request, root, are_images, is_flat) for root in roots]
    strangers = sorted({*splits[-1].values()} - {*splits[0].values()})
    if strangers and not request.like:
        raise ValueError(f"class {strangers[0]!r} has no training examples. Add them.")
    paths = [path for split in splits for path in split]
    if is_flat:
        found = labels.absent(request, len(paths))
    else:
        names = np.array([name for split in splits for name in split.values()])
        found = labels.of_arrays(request, [names], len(splits[0]) if len(roots) > 1 else None)
    if are_images:
        data = images.held_or_streamed(request, paths, found)
    else:
        data = texts.labelled(request, [*map(read_text, paths)], found)
    real = {parent.resolve() for parent in {path.parent for path in paths}}
    linked = sorted(str(parent) for parent in real if not parent.is_relative_to(folder.resolve()))
    return replace(data, also_read=tuple(linked))


def has_contexts(request: Request, folder: Path) -> bool:
    """Whether it holds context/class/image, and is asked for so or has the contexts of NICO++."""
    outer = _folders_in(folder)
    names = [context.name for context in outer]
    if labels.split_names(names) or any(map(_has_images, outer)):
        return False
    inner = [{kind.name for kind in _folders_in(context) if _has_images(kind)} for context in outer]
    if not any(inner):
        return False
    if not {*request.labels} <= {*_LEVELS}:
        raise ValueError(f"{folder} can have the labels {listed(_LEVELS)}. Give those, or none.")
    shared = sorted(set.intersection(*inner))
    if request.labels or ({*names} <= _NICO and shared):
        return True
    if len(shared) > 1:
        raise ValueError(
            f"the classes may be {listed(names)}, or their subfolders {listed(shared)}. Pass "
            "label='context' for the former, label='class' for the latter, or a list of both."
        )
    return False


def read_contexts(request: Request, folder: Path) -> Data:
    kinds = [kind for context in _folders_in(folder) for kind in _folders_in(context)]
    files = {file: kind for kind in kinds for file in _files(kind) if images.is_image(file)}
    levels = [_LEVELS[name] for name in request.labels or _LEVELS]
    names = [np.array([kind.parts[at] for kind in files.values()]) for at in levels]
    return images.held_or_streamed(request, [*files], labels.of_arrays(request, names))


def _split_folders(request: Request, folder: Path) -> list[Path]:
    """The training and the test folder, or one folder that is to be split."""
    inside = _folders_in(folder)
    roots = [folder / name for name in labels.split_names([path.name for path in inside])]
    if not roots or (len(roots) == 1 and not _is_sorted(roots[0])):  # The class of trains, say.
        return [folder]
    if unused := [path.name for path in inside if path not in roots]:
        request.warn(f"The folders {unused} are not read.")
    if len(roots) > 1:
        request.note(f"The folder {roots[1].name!r} is the test split.")
    # Unpacking an archive often doubles its folder.
    return [r / r.name if _folders_in(r) == [r / r.name] else r for r in roots]


def _listing(request: Request, root: Path, are_images: bool, is_flat: bool) -> dict[Path, str]:
    """The class of each image, or of each text. In a flat folder, they have none."""
    kinds = _folders_in(root)
    if is_flat:
        listing = dict.fromkeys(_files(root), "")
    elif _is_sorted(root):
        listing = {file: kind.name for kind in kinds for file in _files(kind, {root.resolve()})}
    else:
        raise ValueError(f"{root} must hold a folder of images for each class, or of .txt files.")
    suffixes = images.SUFFIXES if are_images else {".txt"}
    what = "images" if are_images else "images or .txt files"
    usable = {path: name for path, name in listing.items() if path.suffix.lower() in suffixes}
    filled = {*usable.values()}
    empty = [kind for kind in kinds if kind.name not in filled]
    if not usable or (empty and not request.like):
        raise ValueError(f"{[*empty, root][0]} holds no {what}. Fill or remove it.")
    if others := [path for path in listing if path not in usable]:
        some = listed(others, 1, str)
        request.warn(f"{len(others)} file(s) are not read, as they are no {what}: {some}.")
    return usable


def _files(folder: Path, above: Set[Path] = frozenset()) -> Iterator[Path]:
    """At any depth and through links, except those that lead back up."""
    if (real := folder.resolve()) not in above:
        for path in entries(folder):
            yield from _files(path, above | {real}) if path.is_dir() else [path]


def _folders_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _has_images(folder: Path) -> bool:
    return any(map(images.is_image, folder.glob("[!.]*")))


def _is_sorted(folder: Path) -> bool:
    return bool(_folders_in(folder)) and not _has_images(folder)


def read_downloaded(request: Request) -> Data:
    from torchvision import datasets  # Slow to import, and only these datasets need it.

    source = getattr(datasets, IN_TORCHVISION[request.name])
    root = Path(os.environ.get("ANALYSIS_DATA", "~/.cache/inductive-bias-lab")).expanduser()
    is_svhn = request.name == "svhn"  # It names its splits and labels otherwise.
    kept_in = root / getattr(source, "base_folder", source.__name__)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or 10)  # A firewall that drops packets would hang the run.
    try:
        if is_svhn:
            splits = [source(kept_in, split, download=True) for split in ("train", "test")]
        else:
            splits = [source(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        if is_svhn:
            fetch = f"{source.split_list['train'][0]} and {source.split_list['test'][0]}", kept_in
        elif hasattr(source, "resources"):
            files = ", ".join(file for file, _ in source.resources)
            fetch = f"{files} from {source.mirrors[0]}", kept_in / "raw"
        else:
            fetch = source.url, root
        raise ValueError(
            f"{request.name} is not on disk and could not be downloaded. Fetch {fetch[0]} into "
            f"{fetch[1]}. To use another folder, set ANALYSIS_DATA. "
            "fashion-mnist-14 needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    x = [np.asarray(split.data) for split in splits]
    if request.name == "cifar10-16":
        x = [part.reshape(-1, 16, 2, 16, 2, 3).mean((2, 4)).round().astype(np.uint8) for part in x]
    y = [np.asarray(split.labels if is_svhn else split.targets) for split in splits]
    classes = [*"0123456789"] if is_svhn else splits[0].classes
    return replace(arrays.from_arrays(request, x, [y], classes), also_read=(str(kept_in),))


def idx_files(path: Path) -> list[Path]:
    """Those in a folder, or in its `raw` folder; or for one such file, those beside it."""
    is_one = path.is_file() and _IDX_NAME.search(path.name)
    folders = [path.parent] if is_one else [path, path / "raw"]
    found = [p for f in folders for p in entries(f) if _IDX_NAME.search(p.name)]
    unpacked = [file.with_name(f"{file.name}.gz") for file in found]
    return [file for file in found if file.is_file() and file not in unpacked]


def read_idx(request: Request, files: list[Path]) -> Data:
    """Files in MNIST's format, compressed or not."""
    splits = ["test" if _IDX_TEST.search(file.name) else "training" for file in files]
    parts = ["labels" if "label" in file.name.lower() else "images" for file in files]
    kinds = [f"{split} {part}" for split, part in zip(splits, parts, strict=True)]

    def array(kind: str) -> np.ndarray:
        if kinds.count(kind) != 1:
            raise ValueError(
                f"{files[0].parent} has {kinds.count(kind)} idx files of {kind}, and needs one. "
                "Name them like train-images-idx3-ubyte and t10k-labels-idx1-ubyte."
            )
        return _idx_array(files[kinds.index(kind)])

    # Pixels pack to about a fifth, and if they are not packed, floats take four times as much.
    reserve(5 * sum(file.stat().st_size for file in files), f"Reading {files[0].parent}")
    present = [split for split in ("training", "test") if split in splits]
    x, y = ([array(f"{split} {part}") for split in present] for part in ("images", "labels"))
    return replace(arrays.from_arrays(request, x, [y]), also_read=tuple(map(str, files)))


def _idx_array(path: Path) -> np.ndarray:
    """Two zero bytes, the type, the number of axes, their sizes, and then the values."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, _IDX_TYPES[raw[2]], offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError, LookupError):
        raise ValueError(f"{path} is not a whole idx file. Copy or download it again.") from None


def _read_tiny_imagenet(request: Request, folder: Path) -> Data:
    """Its test images have no labels, so `val` is the test split."""
    found = sorted(folder.glob("train/*/images/[!.]*.[Jj][Pp]*[Gg]"))
    train = {path: path.parts[-3] for path in found}
    rows = [line.split() for line in read_text(folder / _TINY_ANNOTATIONS).splitlines()]
    test = {folder / "val" / "images" / name: kind for name, kind, *_ in filter(None, rows)}
    if not train:
        raise ValueError(f"{folder} lacks the training images. Unpack the whole archive.")
    classes = labels.of_arrays(request, [np.array([*train.values(), *test.values()])], len(train))
    own_size = replace(request, image_size=images.opened(found[0]).width)
    return images.labelled(own_size, [*train, *test], classes)


def _read_reviews(request: Request, files: list[Path]) -> Data:
    """Amazon's reviews, a file for each category, labelled (category, rating)."""
    rows, length = [], request.text_length
    for file in files:
        category = file.name.partition(".json")[0].removeprefix("reviews_").removesuffix("_5")
        try:
            table = pd.read_json(file, lines=True, nrows=_MOST_REVIEWS, dtype=False)
            reviews = table[["reviewText", "overall"]].dropna().itertuples(index=False)
        except (ValueError, KeyError, OSError, EOFError) as error:
            raise ValueError(
                f"{file} is not a whole file of reviews ({error}). Each line must be a JSON object "
                "with reviewText and overall."
            ) from None
        for text, rating in reviews:
            if 0 < len(texts.words_of(text)) <= length:
                rows.append((text, category, rating))
    if not rows:
        raise ValueError(f"it has no review of at most {length} words.")
    request.note(f"Of each file's first {_MOST_REVIEWS:,}, those of 1 to {length} words are kept.")
    kept, *both = zip(*rows, strict=True)
    return texts.labelled(request, kept, labels.of_arrays(request, [*map(np.array, both)]))
