"""Data that is already in Python: arrays, DataFrames, and torch or Hugging Face datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from analysis.data import folders, npz, sheets, tables
from analysis.data.arrays import from_arrays
from analysis.data.request import Request, listed, reserve
from analysis.data.splits import Data, Split
from analysis.progress import progress

_KINDS = "a name, a path, a DataFrame, (x, y), a torch or Hugging Face dataset, or two of these"


def read(request: Request, source: Any) -> Data:
    if isinstance(source, Mapping) and len(source) == 1 and _is_split(*source.values()):
        (source,) = source.values()
    if isinstance(source, Mapping):
        if not (names := folders.split_names([*map(str, source)])) or "x_train" in map(
            str.lower, source
        ):
            return npz.from_named(request, {str(k): _array(v) for k, v in source.items()})
        if unused := [name for name in source if name not in names]:
            request.warn(f"The splits {listed(unused)} are not read.")
        splits = [source[name] for name in names]
    else:
        is_two = isinstance(source, tuple | list) and len(source) == 2
        splits = [*source] if is_two and _is_split(source[1]) else [source]
    parts = [_examples(request, split) for split in splits]
    if all(isinstance(part, tuple) for part in parts):
        x, *y = zip(*parts, strict=True)
        return from_arrays(request, x, y, getattr(splits[0], "classes", None))
    if len({frozenset(p.columns) if isinstance(p, pd.DataFrame) else None for p in parts}) > 1:
        raise ValueError("the splits have different columns. Give both the same, with the labels.")
    sheet = sheets.of_frame(request, pd.concat(parts) if len(parts) == 2 else parts[0])
    return tables.read(request, sheet, Path(), len(parts[0]) if len(parts) == 2 else None)


def _is_split(source: Any) -> bool:
    """Rather than the labels in (x, y)."""
    if isinstance(source, pd.DataFrame):
        return source.shape[1] > 1
    if isinstance(source, tuple):
        return len(source) == 2 and hasattr(source[0], "__len__")
    return isinstance(source, Dataset | Split) or hasattr(source, "features")


def _examples(request: Request, source: Any) -> Any:
    """A DataFrame, or a pair of arrays. With `like`, the labels may be absent."""
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, Split):
        source = source.x, source.y
    elif hasattr(source, "features") and hasattr(source, "to_pandas"):
        return _hugging_face(source)
    elif isinstance(source, Dataset):
        rows = _rows(source)
        if isinstance(rows[0], Mapping):
            return pd.DataFrame([{k: _cell(v) for k, v in row.items()} for row in rows])
        rows = rows if isinstance(rows[0], tuple | list) else [(row,) for row in rows]
        source = tuple([*map(_cell, column)] for column in zip(*rows, strict=True))
    elif request.like and _are_inputs(source):
        source = (source,)
    if not isinstance(source, tuple | list) or len(source) not in (2, 1 if request.like else 2):
        raise TypeError(f"A dataset is {_KINDS}, and each example has one input and one label.")
    x, *given = source
    first = None if isinstance(x, pd.DataFrame) else next(iter(x), None)
    if isinstance(first, str | Image.Image):
        x = pd.DataFrame({"text" if isinstance(first, str) else "image": [*x]})
    if not isinstance(x, pd.DataFrame):
        return _array(x), *map(_array, given)
    if not given:
        return x
    if (y := _array(given[0])).size != len(x):
        raise ValueError(f"{len(x)} inputs have labels of shape {y.shape}. Give one each.")
    name = [*request.terms.labels, *request.labels, "label"][0]
    return pd.concat([x, pd.Series(y.ravel(), x.index, name=name)], axis=1)


def _are_inputs(source: Any) -> bool:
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


def _rows(source: Any) -> list[Any]:
    if not hasattr(source, "__len__") or not len(source):
        raise TypeError("The Dataset is empty or has no length. Give a finite part, as (x, y).")
    is_stream = isinstance(source, IterableDataset)
    rows = iter(source) if is_stream else map(source.__getitem__, range(len(source)))
    first = next(rows)
    parts = first if isinstance(first, tuple | list) else [first]
    parts = [*first.values()] if isinstance(first, Mapping) else parts
    each = sum(_array(part).nbytes + 400 for part in parts)
    reserve(2 * each * len(source), f"Holding {len(source):,} examples")
    return [first, *progress(rows, "examples")]


def _cell(value: Any) -> Any:
    return _array(value)[()] if isinstance(value, torch.Tensor) else value


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("the examples differ in shape. Resize or pad them.") from None
    if array.dtype == object and pd.isna(array).any():
        raise ValueError(
            f"example {np.argwhere(pd.isna(array))[0, 0]} has a missing value. Drop it."
        )
    return np.array(array.tolist()) if array.dtype == object else array
