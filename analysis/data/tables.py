"""A CSV or TSV file of numbers, of texts or of image paths, with columns of labels."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.data import cells, images, sheets, words
from analysis.data.arrays import are_quantities, from_arrays
from analysis.data.splits import Data

SUFFIXES = {".csv", ".tsv"}

_INPUT_NAMES = ["text", "review", "sentence", "image", "file", "filename", "path"]
_ROW_NAMES = ["id", "index", "unnamed 1", "unnamed: 0"]


def read(
    path: Path,
    label: str | Sequence[str] | None,
    image_size: Any,
    reading: words.Reading,
    task: str | None,
    series: bool,
) -> Data:
    table, names = sheets.read(path, [label] if isinstance(label, str) else label)
    others = [column for column in table if column not in names]
    used = [
        name for name in others if name not in _ROW_NAMES or not table[name].is_unique
    ] or others
    source = _column_of_texts(table[used])
    used = [source] if source else used
    if unused := [name for name in others if name not in used]:
        warnings.warn(f"{path}: the columns {unused} are not used as inputs.", stacklevel=3)
    cells.require_filled(path, table[used + names])
    real = []
    if task != "classes" and source is None and all(cells.is_numeric(table[n]) for n in names):
        real = [cells.inputs(path, table[[name]]).to_numpy(float) for name in names]
    if task == "regression" and not real:
        raise ValueError(f"{path}: a regression needs numbers in {names}, and columns of inputs.")
    targets = names if real and (task or are_quantities(real[0])) else None
    labels = [[y] for y in real] if targets else [[_labels(path, table[n])] for n in names]
    if source is None:
        if not used:
            raise ValueError(f"{path} has only labels. Add columns of inputs.")
        x = cells.inputs(path, table[used])
        rows = [x.to_numpy(np.float32)]
        data = from_arrays(str(path), rows, labels, targets=targets, series=series)
        return data if series else replace(data, columns=[*x])
    entries = table[source].tolist()
    if not images.is_image(Path(entries[0])):
        return words.from_texts(str(path), [entries], labels, reading)
    files = [path.parent / name.replace("\\", "/") for name in entries]
    if lost := [row for row, file in zip(table.index, files, strict=True) if not file.is_file()]:
        raise ValueError(
            f"{path}, row {lost[0]}: {source!r} is {table[source][lost[0]]!r}, and there is no "
            "such file. Give paths relative to the table."
        )
    data = from_arrays(str(path), [images.as_array(files, image_size)], labels)
    return replace(data, also_read=tuple({str(file.parent) for file in files}))


def _column_of_texts(inputs: pd.DataFrame) -> str | None:
    """The column of texts or image paths, if the table has one."""
    candidates = [*inputs] if inputs.shape[1] == 1 else [n for n in _INPUT_NAMES if n in inputs]
    return next((name for name in candidates if not cells.is_numeric(inputs[name])), None)


def _labels(path: Path, column: pd.Series) -> np.ndarray:
    labels = cells.classes(path, column)
    count = len(np.unique(labels))
    if count == 1:
        raise ValueError(
            f"{path}: every label in {column.name!r} is {str(labels[0])!r}. Give two classes."
        )
    if count > max(20, len(labels) / 2):
        raise ValueError(
            f"{path}: {column.name!r} has {count:,} different values in {len(labels):,} rows, "
            "so it holds no classes. Bin it, or name another column."
        )
    return labels
