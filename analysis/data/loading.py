"""Turn a name, a path or a Python object into data."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from analysis import checks
from analysis.data import arrays, cells, folders, labels, sheets, tables, texts
from analysis.data.arrays import as_array
from analysis.data.containers import Data, Request, Split, Terms, listed, reserve
from analysis.files import SHIPPED
from analysis.progress import progress

EMBEDDED = "fashion-mnist-14"

_NAMES = [EMBEDDED, *folders.IN_TORCHVISION]
_FILES = "a table, a .npz, idx or .txt file, or a folder with a folder for each class"
_KINDS = "a name, a path, a DataFrame, (x, y), a torch or Hugging Face dataset, or two of these"


def load(
    source: Any,
    *,
    label: str | Sequence[str] | None = None,
    missing: str = "refuse",
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    task: str | None = None,
    series: bool | str = False,
    image_size: int | str = 224,
    text_length: int = 100,
    tokens: Any = None,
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
    is_path = isinstance(source, str | os.PathLike)
    name = str(Path(source).expanduser()) if is_path else f"your {type(source).__name__}"
    if like:
        if not like.terms:
            raise ValueError("`like` is transformed. Give it as loaded, then transform both.")
        task = "regression" if like.targets else "classes"
    request = Request(
        _known_name(source) or name,
        _names(label),
        checks.one_of("missing", missing, ["refuse", "impute"]) == "impute",
        [*map(cells.folded, _names(drop))],
        [*map(cells.folded, _names(keep))],
        task and checks.one_of("task", task, ["classes", "regression"]),
        series and checks.one_of("series", str(series), ["True", *arrays.SERIES_LAYOUTS]),
        image_size,
        text_length,
        tokens,
        stream,
        like,
        deepcopy(like.terms) if like and like.terms else Terms(),
    )
    try:
        data = _from_path(request, source) if is_path else _from_object(request, source)
        _check(request, data)
    except ValueError as error:
        if request.name not in str(error):
            raise ValueError(f"{request.name}: {error}") from error.__cause__
        raise
    for note, is_warning in request.notes.items():
        if is_warning:
            warnings.warn(f"{request.name}: {note}", stacklevel=2)
    train = data.train if len(data.train) else data.test
    notes = tuple(request.notes)
    return replace(data, name=request.name, train=train, notes=notes, terms=request.terms)


def _known_name(source: object) -> str | None:
    """CIFAR-10, cifar_10 and cifar10 are one name."""
    names = {name.replace("-", ""): name for name in _NAMES}
    return names.get(re.sub("[-_ ]", "", source.lower())) if isinstance(source, str) else None


def _names(given: str | int | Sequence[str] | None) -> list[str]:
    return [str(given)] if isinstance(given, str | int) else [*map(str, given or [])]


def _check(request: Request, data: Data) -> None:
    if like := request.like:
        fix = "Save both alike, and load them with the same options."
        if data.vocabulary != like.vocabulary or data.columns != like.columns:
            raise ValueError(f"it does not have the columns or tokens of {like.name}. {fix}")
        if data.shape != like.shape and not like.vocabulary:
            shapes = f"its examples have shape {data.shape}, and those of {like.name} {like.shape}"
            raise ValueError(f"{shapes}. {fix}")
    elif request.drop and not request.terms.inputs:
        raise ValueError("it is no table, so it has no columns. Leave out `drop`.")
    if request.series and len(data.shape) != 2:
        raise ValueError("it holds images or texts. Leave out `series`.")
    if request.task == "regression" and not data.targets:
        raise ValueError("it has classes. Leave out `task`.")


def _from_path(request: Request, source: str | os.PathLike[str]) -> Data:
    path, known = Path(request.name), _known_name(source)
    is_folder = not known and path.is_dir()
    suffix = "" if is_folder else path.suffix.lower()
    if not known and not path.exists():
        missing = f"There is no file or folder at {path.absolute()}."
        if path.suffix or path.name != source:
            raise ValueError(f"{missing} Check the path.")
        message = checks.unknown("dataset name", source, _NAMES)
        raise ValueError(f"{missing} {message} Or give the path of {_FILES}.")
    if suffix == ".npz":
        return arrays.read_npz(request, path)
    if suffix in sheets.SUFFIXES or (suffix in (".txt", ".data") and request.labels):
        return tables.read(request, sheets.read(request, path), path.parent)
    if is_folder and folders.has_contexts(request, path):
        return folders.read_contexts(request, path)
    if request.labels and not request.like:
        raise ValueError(f"{request.name} has its own labels. Leave out `label`.")
    if known == EMBEDDED:
        return arrays.read_npz(request, SHIPPED / "data" / "fashion_mnist_14.npz")
    if known:
        return folders.read_downloaded(request)
    if suffix == ".txt":
        return texts.next_tokens(request, path)
    if files := folders.idx_files(path):
        return folders.read_idx(request, files)
    if not is_folder:
        raise ValueError(f"{path} is not {_FILES}. {arrays.NPZ_LAYOUT}")
    return folders.read(request, path)


def _from_object(request: Request, source: Any) -> Data:
    if isinstance(source, Mapping) and len(source) == 1 and _is_split(*source.values()):
        (source,) = source.values()
    if isinstance(source, Mapping):
        keys = [*map(str, source)]
        if not (names := labels.split_names(keys)) or "x_train" in map(str.lower, keys):
            return arrays.from_named(request, {str(k): as_array(v) for k, v in source.items()})
        if unused := [key for key in keys if key not in names]:
            request.warn(f"The splits {listed(unused)} are not read.")
        splits = [source[name] for name in names]
    else:
        is_two = isinstance(source, tuple | list) and len(source) == 2
        splits = [*source] if is_two and _is_split(source[1]) else [source]
    parts = [_examples(request, split) for split in splits]
    if all(isinstance(part, tuple) for part in parts):
        x, *y = zip(*parts, strict=True)
        return arrays.from_arrays(request, x, y, getattr(splits[0], "classes", None))
    if len({frozenset(p.columns) if isinstance(p, pd.DataFrame) else None for p in parts}) > 1:
        raise ValueError("the splits have different columns. Give both the same, with the labels.")
    sheet = sheets.of_frame(request, pd.concat(parts) if len(parts) == 2 else parts[0])
    return tables.read(request, sheet, Path(), len(parts[0]) if len(parts) == 2 else None)


def _is_split(source: object) -> bool:
    """Rather than the labels in (x, y)."""
    if isinstance(source, pd.DataFrame):
        return source.shape[1] > 1
    if isinstance(source, tuple):
        return len(source) == 2 and hasattr(source[0], "__len__")
    return isinstance(source, Dataset | Split) or hasattr(source, "features")


def _examples(request: Request, source: Any) -> pd.DataFrame | tuple[np.ndarray, ...]:
    """A table, or a pair of arrays. With `like`, the labels may be absent."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, Split):
        source = source.x, source.y
    elif hasattr(source, "features") and hasattr(source, "to_pandas"):
        return _hugging_face(source)
    elif isinstance(source, Dataset):
        rows = _rows(source)
        if isinstance(rows[0], dict):
            return pd.DataFrame(rows)
        source = tuple(zip(*rows, strict=True))
    elif request.like and _are_inputs(source):
        source = (source,)
    lengths = (1, 2) if request.like else (2,)
    if not isinstance(source, tuple | list) or len(source) not in lengths:
        raise TypeError(f"A dataset is {_KINDS}, and each example has one input and one label.")
    x, *given = source
    first = None if isinstance(x, pd.DataFrame) else next(iter(x), None)
    if isinstance(first, str | Image.Image):
        x = pd.DataFrame({"text" if isinstance(first, str) else "image": [*x]})
    if not isinstance(x, pd.DataFrame):
        return as_array(x), *map(as_array, given)
    if not given:
        return x
    if (y := as_array(given[0])).size != len(x):
        raise ValueError(f"{len(x)} inputs have labels of shape {y.shape}. Give one each.")
    name = [*request.terms.labels, *request.labels, "label"][0]
    return pd.concat([x, pd.Series(y.ravel(), x.index, name=name)], axis=1)


def _are_inputs(source: object) -> bool:
    """Rather than (x,) or (x, y)."""
    if isinstance(source, tuple | list):
        return len(source) > 2 or any(isinstance(part, str | Image.Image) for part in source)
    return isinstance(source, np.ndarray | torch.Tensor)


def _hugging_face(source: Any) -> pd.DataFrame:
    if not hasattr(source, "data"):
        raise TypeError("A streamed dataset may not end. Give Dataset.from_list([*it.take(n)]).")
    reserve(2 * source.data.nbytes * len(source) / (len(source.data) or 1), "Reading the dataset")
    frame = source.to_pandas()
    for name, feature in source.features.items():
        if hasattr(feature, "names"):  # Ordered, so that the classes keep their numbers.
            codes = frame[name].fillna(-1).astype(int)
            frame[name] = pd.Categorical.from_codes(codes, feature.names, ordered=True)
    return frame


def _rows(dataset: Any) -> list[Any]:
    """Each example as a dict or a list, with arrays for tensors."""
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise TypeError("The Dataset is empty or has no length. Give a finite part, as (x, y).")

    def plain(item: Any) -> Any:
        return as_array(item)[()] if isinstance(item, torch.Tensor) else item

    def row(item: Any) -> dict[str, Any] | list[Any]:
        if isinstance(item, Mapping):
            return {name: plain(part) for name, part in item.items()}
        return [*map(plain, item if isinstance(item, tuple | list) else [item])]

    is_stream = isinstance(dataset, IterableDataset)
    rows = map(row, dataset if is_stream else map(dataset.__getitem__, range(len(dataset))))
    first = next(rows)
    parts = first.values() if isinstance(first, dict) else first
    n_bytes = 2 * len(dataset) * sum(as_array(part).nbytes + 400 for part in parts)
    reserve(n_bytes, f"Holding {len(dataset):,} examples")
    return [first, *progress(rows, "examples")]
