"""Turn a name, a path or a Python object into data."""

import os
import warnings
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis import checks
from analysis.data import (
    arrays,
    cells,
    folders,
    idx,
    npz,
    objects,
    sheets,
    standard,
    tables,
    text,
    tiny_imagenet,
    two_labels,
)
from analysis.data.request import Request, Terms
from analysis.data.splits import Data
from analysis.files import SHIPPED

EMBEDDED = "fashion-mnist-14"

_FILES = "a table, a .npz, idx or .txt file, or a folder with a folder for each class"


def load(
    source: Any,
    *,
    label: str | list[str] | tuple[str, ...] | None = None,
    missing: str = "refuse",
    drop: str | list[str] | tuple[str, ...] = (),
    keep: str | list[str] | tuple[str, ...] = (),
    task: str | None = None,
    series: bool | str = False,
    image_size: int | str = 224,
    text_length: int = 100,
    tokens: str | os.PathLike[str] | list[str] | None = None,
    stream: bool | str = True,
    like: Data | None = None,
) -> Data:
    """Load a dataset by name, from a file or folder, or from Python; see docs/your-data.md.

    `label` names the label array or column, or a list of them, and `drop` columns to leave out.
    `keep` names columns that are inputs although they number the rows or give the label away.
    `missing` is "refuse" or "impute". `task` is "classes" or "regression"; None infers it. With
    `series`, inputs are (N, C, T). Image files are scaled and cropped to `image_size`; "auto" keeps
    small ones as they are. Without `stream` they stay in memory; with "always", on disk.
    Texts are cut to `text_length` words, or to that many `tokens` of a tokenizer or tokenizer.json.
    Images come back as float32 (N, C, H, W), pixels in [0, 1]. With `like`, the source is read in
    that data's terms and nothing is held out.
    """
    is_named = isinstance(source, str | os.PathLike)
    known = _known_name(source)
    if like and not like.terms:
        raise ValueError("`like` is transformed. Give it as it was loaded, then transform both.")
    if like and tokens is None and (like.vocabulary or [])[:2] == ["<padding>", "<unknown>"]:
        tokens = like.vocabulary
    request = Request(
        known or str(Path(source).expanduser() if is_named else f"your {type(source).__name__}"),
        _names(label),
        checks.one_of("missing", missing, ["refuse", "impute"]),
        _names(drop),
        [*map(cells.folded, _names(keep))],
        _task_of(like) if like else task and checks.one_of("task", task, ["classes", "regression"]),
        series and checks.one_of("series", str(series), ["True", *arrays.SERIES_LAYOUTS]),
        image_size,
        text_length,
        tokens,
        stream,
        like,
        deepcopy(like.terms) if like and like.terms else Terms(),
    )
    try:
        data = _read(request, source, known) if is_named else objects.read(request, source)
    except ValueError as error:
        if request.name not in str(error):
            raise ValueError(f"{request.name}: {error}") from error.__cause__
        raise
    if like:
        _check_alike(data, like)
        data = data if len(data.train) else replace(data, train=data.test)
    elif request.drop and not any("in `drop`" in note for note in request.notes):
        raise ValueError(f"{request.name} is no table, so it has no columns. Leave out `drop`.")
    if series and len(data.shape) != 2:
        raise ValueError(f"{request.name} holds images or texts. Leave out `series`.")
    if task == "regression" and not data.targets:
        raise ValueError(f"{request.name} has classes. Leave out `task`.")
    for note in filter(request.notes.get, request.notes):
        warnings.warn(f"{request.name}: {note}", stacklevel=2)
    return replace(data, notes=tuple(request.notes), terms=request.terms)


def _task_of(data: Data) -> str:
    return "regression" if data.targets else "classes"


def _check_alike(data: Data, like: Data) -> None:
    if data.vocabulary != like.vocabulary or data.columns != like.columns:
        raise ValueError(
            f"{data.name} does not have the columns or tokens of {like.name}. Save both alike, "
            "and load them with the same options."
        )
    if data.shape != like.shape and not like.vocabulary:
        raise ValueError(
            f"{data.name} has examples of shape {data.shape}, and {like.name} of {like.shape}. "
            "Save both alike, and load them with the same options."
        )


def _read(request: Request, source: Any, known: str | None) -> Data:
    path = Path(request.name)
    suffix = "" if known or path.is_dir() else path.suffix.lower()
    if suffix == ".npz":
        return npz.read(request, path)
    if not known and not path.exists():
        missing = f"There is no file or folder at {path.absolute()}."
        if path.suffix or path.name != source:
            raise ValueError(f"{missing} Check the path.")
        message = checks.unknown("dataset name", source, [EMBEDDED, *standard.SOURCES])
        raise ValueError(f"{missing} {message} Or give the path of {_FILES}.")
    if suffix in sheets.SUFFIXES or (suffix in (".txt", ".data") and request.labels):
        return tables.read(request, sheets.read(request, path), path.parent)
    if not known and path.is_dir() and two_labels.has_contexts(request, path):
        return two_labels.read_contexts(request, path)
    if request.labels and not request.like:
        raise ValueError(f"{request.name} has its own labels. Leave out `label`.")
    if known == EMBEDDED:
        return npz.read(request, SHIPPED / "data" / "fashion_mnist_14.npz")
    if known:
        return standard.read(request)
    if suffix == ".txt":
        if request.like:
            raise ValueError("a single text has no labelled examples to read `like` others.")
        runs = text.next_tokens(path, request.text_length, request.tokens)
        return replace(runs, has_test_split=False)
    if idx.files(path):
        return idx.read(request, path)
    if not path.is_dir():
        raise ValueError(f"{path} is not {_FILES}. {npz.LAYOUT}")
    if tiny_imagenet.is_folder(path):
        return tiny_imagenet.read(request, path)
    if two_labels.review_files(path):
        return two_labels.read_reviews(request, path)
    return folders.read(request, path)


def _names(given: Any) -> list[str]:
    several = [given] if isinstance(given, str | int) else [] if given is None else given
    return [*map(str, several)]


def _known_name(source: object) -> str | None:
    """CIFAR-10, cifar_10 and cifar10 are one name."""

    def folded(name: str) -> str:
        return name.lower().translate(str.maketrans("", "", "-_ "))

    names = {folded(name): name for name in (EMBEDDED, *standard.SOURCES)}
    return names.get(folded(source)) if isinstance(source, str) else None
