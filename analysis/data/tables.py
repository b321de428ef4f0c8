"""A CSV or TSV file with a column of texts or of image paths, and columns of labels."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from analysis import checks
from analysis.data import images, words
from analysis.data.arrays import from_arrays
from analysis.data.splits import Data
from analysis.files import read_text

SUFFIXES = {".csv", ".tsv"}

_INPUT_NAMES = ["text", "review", "image", "file", "filename", "path"]
_MISSING = ["nan", "n/a", "#n/a", "null"]
_TITLE_ROWS = 20  # At most this many may stand above the header.


def read(path: Path, label: str | Sequence[str] | None, image_size: int, text_length: int) -> Data:
    names = [_folded(name) for name in ([label] if isinstance(label, str) else label or ["label"])]
    table = _table(path, names)
    others = [column for column in table if column not in names]
    named = others if len(others) == 1 else [name for name in _INPUT_NAMES if name in others]
    if not named:
        raise ValueError(f"{path} needs a column named 'text' or 'image', and has {[*table]}.")
    for column in [named[0], *names]:
        if (empty := table.index[table[column] == ""]).size:
            raise ValueError(
                f"{path}, row {empty[0]}: {column!r} is empty. Fill it or drop the row."
            )
    inputs, labels = table[named[0]].tolist(), [_labels(path, table[name]) for name in names]
    if Path(inputs[0]).suffix.lower() in images.SUFFIXES:
        files = [path.parent / name.replace("\\", "/") for name in inputs]
        return from_arrays(str(path), [images.squares(files, image_size)], [[y] for y in labels])
    if pd.to_numeric(table[named[0]], errors="coerce").notna().all():
        raise ValueError(f"{path}: {named[0]!r} holds numbers. Save such a table as a .npz file.")
    return words.from_texts(str(path), inputs, labels, text_length)


def _table(path: Path, names: list[str]) -> pd.DataFrame:
    """The rows below the one that names the labels, numbered as a spreadsheet numbers them."""
    text, first_rows = read_text(path), []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        try:
            top = [[*map(_folded, row)] for _, row in zip(range(_TITLE_ROWS), reader, strict=False)]
        except csv.Error:
            continue
        first_rows.append(max(top[:5], key=len))
        for above, header in enumerate(top):
            if {*names} <= {*header} and len(header) > 1:
                return _below(path, text, delimiter, above, header)
    columns = max(first_rows, key=len, default=[])
    missing = next((name for name in names if name not in columns), names[0])
    unknown = checks.unknown("label column", missing, columns)
    raise ValueError(
        f"{path}: {unknown} Pass it as `label`, or to gradient_directions as `labels`."
    )


def _below(path: Path, text: str, delimiter: str, above: int, header: list[str]) -> pd.DataFrame:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path} has more than one column {repeated[0]!r}. Rename one.")
    as_text = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    try:
        table = pd.read_csv(
            io.StringIO(text), sep=delimiter, skiprows=above, header=None, **as_text
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path}: {str(error).strip()}. Check the quotes in that row.") from None
    table = table.set_axis(header, axis=1).set_axis(table.index + above + 1).iloc[1:]
    table = table.drop(columns="", errors="ignore").map(str.strip)
    table = table[(table != "").any(axis=1)]
    if table.empty:
        raise ValueError(f"{path} has no rows below its header.")
    return table


def _labels(path: Path, column: pd.Series) -> np.ndarray:
    """Labels that differ only in case and spacing are one, spelt in its commonest way."""
    folded = column.map(_folded).str.rstrip(".")
    numbers = pd.to_numeric(folded.str.replace(",", "."), errors="coerce")
    is_number = np.isfinite(numbers)
    if (odd := folded.isin(_MISSING) | (~is_number & (is_number.mean() > 0.9))).any():
        row = odd.idxmax()
        raise ValueError(
            f"{path}, row {row}: {column.name!r} is {column[row]!r}, which is no class. Correct it."
        )
    if (numbers % 1 == 0).all():
        return numbers.to_numpy(np.int64)
    return column.groupby(folded).transform(lambda group: group.mode()[0]).to_numpy(str)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").split()).casefold()
