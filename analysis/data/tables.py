"""A table of numbers, of texts or of images, with columns of labels."""

import io
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from analysis import checks
from analysis.data import arrays, cells, columns, images, labels, words
from analysis.data.labels import FEW, Labels
from analysis.data.request import Request, listed
from analysis.data.sheets import INPUT_NAMES, Sheet
from analysis.data.splits import Data

_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")


def read(request: Request, sheet: Sheet, folder: Path, first_test: int | None = None) -> Data:
    """Image paths start from `folder`. The rows numbered from `first_test` are the test split."""
    table = _tidied(request, sheet)
    others = [name for name in table if name not in sheet.labels]
    if not others:
        raise ValueError("it has only labels. Add columns of inputs.")
    if request.like and request.like.columns:
        used, source = [*request.terms.inputs], None
        if lacking := [name for name in used if name not in others]:
            raise ValueError(f"it lacks the columns {listed(lacking)} of {request.like.name}.")
        if unused := [name for name in others if name not in used]:
            request.note(f"The columns {listed(unused)} are no inputs of the known data.")
    else:
        used = [name for name in others if name in request.terms.inputs]
        used = used or columns.without_identifiers(request, table, others)
        source = _column_of_examples(table[used])
        if source and (unused := [name for name in used if name != source]):
            request.warn(f"The columns {unused} are not used as inputs: {source!r} is.")
        request.terms.inputs = {source: "examples"} if source else {}
    request.terms.labels = sheet.labels
    mark = sheet.decimal or _decimal_mark(table[used] if not source else table[sheet.labels])
    table, found = _labelled(request, table, sheet.labels, source, mark, first_test)
    if source is None:
        return columns.labelled(request, table[used], mark, found)
    entries = table[source].tolist()
    if isinstance(entries[0], np.ndarray | list):
        return arrays.labelled(request, [_stacked(table[source])], found)
    if isinstance(entries[0], str) and not images.is_image(Path(entries[0])):
        return words.labelled(request, [*map(str, entries)], found)
    files = [_image(entry, folder) for entry in entries]
    if any(lost := [isinstance(file, Path) and not file.is_file() for file in files]):
        why = "and there is no such file. Give paths relative to the table"
        cells.refuse(table[source], lost, why)
    folders = {str(file.parent) for file in files if isinstance(file, Path)}
    return replace(images.labelled(request, files, found), also_read=tuple(folders))


def _tidied(request: Request, sheet: Sheet) -> pd.DataFrame:
    """Without dropped and empty columns, empty rows, spaces around cells, and totals."""
    dropped = [*map(cells.folded, request.drop)]
    if request.like:
        dropped = [name for name in dropped if name in sheet.table]
    for name in dropped:
        checks.one_of("column to drop", name, (n for n in sheet.table if n not in sheet.labels))
    if dropped:
        request.note(f"The columns {dropped} are not used: they are in `drop`.")
    table = sheet.table.copy(deep=False)
    for name in table:
        given = cells.strings(table[name])
        if len(given) and (not given.str.strip().equals(given) or (given == "").any()):
            stripped = table[name].str.strip()
            table[name] = stripped.mask(stripped == "")
    if table[[*sheet.labels, table.columns[0]][0]].hasnans:
        table = table.dropna(how="all")
    while len(table) > 2 and _ends_in_totals(table):
        request.warn(f"Row {table.index[-1]} is left out as a row of totals.")
        table = table.iloc[:-1]
    if table.empty:
        raise ValueError("there are no rows below its header.")
    needed = {*sheet.labels, *request.terms.inputs}
    blank = [n for n in table if n not in needed and _first_cell(table[n]) is None]
    if named := [n for n in blank if not n.startswith("unnamed") and n not in dropped]:
        request.warn(f"The columns {named} are not used: they are empty.")
    return table.drop(columns=[*dropped, *blank])


def _ends_in_totals(table: pd.DataFrame) -> bool:
    last = table.iloc[-1].dropna()
    words = [name for name, cell in last.items() if isinstance(cell, str)]
    numbers = [name for name in last.index if table[name].dtype.kind in "iuf"]
    are_sums = bool(numbers) and all(
        last[name] and np.isclose(table[name].sum(), 2 * last[name], 1e-4, 0) for name in numbers
    )
    is_named = any(
        _TOTAL.fullmatch(cells.folded(last[name])) and (table[name] == last[name]).sum() == 1
        for name in words
    )
    return is_named or (are_sums and len(numbers) > 1 and len(table) > 10)


def _column_of_examples(inputs: pd.DataFrame) -> str | None:
    """The column of texts, images or arrays, if the table has one."""
    for name, column in inputs.items():
        if isinstance(_first_cell(column), np.ndarray | list | dict | Image.Image):
            return name
    candidates = [*inputs] if inputs.shape[1] == 1 else [n for n in INPUT_NAMES if n in inputs]
    for name in candidates:
        column = inputs[name]
        is_text = isinstance(_first_cell(column), str)
        if is_text and not cells.is_numeric(column) and cells.dates(column) is None:
            return name
    return None


def _first_cell(column: pd.Series) -> Any:
    return next(iter(cells.first(column, 1)), None)


def _decimal_mark(table: pd.DataFrame) -> str:
    numeric = [name for name in table if cells.is_numeric(table[name])]
    if all(table[name].dtype.kind in "iuf" for name in numeric):
        return ""  # Nothing is left to parse.
    texts = [name for name in numeric if table[name].dtype.kind not in "iuf"]
    fractions = [
        0.5 for name in numeric if name not in texts and (table[name].astype(float) % 1).any()
    ]
    return cells.decimal_mark(chain(fractions, *(table[name].unique() for name in texts)))


def _labelled(
    request: Request,
    table: pd.DataFrame,
    names: list[str],
    source: str | None,
    mark: str,
    first_test: int | None,
) -> tuple[pd.DataFrame, Labels]:
    """The rows that have their labels, and those. A label or a text is never imputed."""
    if request.like and table[names].isna().all(axis=None):
        names = []
    read: list[Any]
    if is_regression := all(_is_target(request, table[name], mark) for name in names):
        read = [cells.numbers(request, table[name], mark) for name in names]
        gaps = [*map(np.isnan, read)]
    else:
        pairs = zip(names, labels.known_classes(request, len(names)), strict=True)
        read = [cells.classes(request, table[name], known, is_label=True) for name, known in pairs]
        gaps = [codes < 0 for codes, _ in read]
    needed = dict(zip(names, gaps, strict=True)) | (
        {source: table[source].isna()} if source else {}
    )
    for name, lacking in needed.items():
        if lacking.any():
            if request.missing == "refuse" or lacking.all():
                why = "a missing value. Correct it, or pass missing='impute' to leave such rows out"
                cells.refuse(table[name], lacking, why)
            rows = listed(table.index[lacking], spell=str)
            request.warn(f"Rows without {name!r} are left out: {rows}.")
            return _labelled(request, table[~lacking], names, source, mark, first_test)
    n_train = None if first_test is None else int(table.index.searchsorted(first_test))
    if n_train in (0, len(table)):
        raise ValueError("one split has no labelled rows. Give the other alone.")
    if not names:
        return table, labels.absent(request, len(table), n_train)
    if is_regression:
        return table, labels.of_targets(request, np.column_stack(read), names, n_train)
    for name, (_, classes) in zip(names, read, strict=True):
        if len(classes) == 1 and not request.like:
            raise ValueError(f"every label in {name!r} is {classes[0]!r}. Give two classes.")
        if not request.task and len(classes) > max(FEW, len(table) / 2):
            raise ValueError(
                f"{name!r} has {len(classes):,} different values in {len(table):,} rows, so it "
                "holds no classes. Name another column, or pass task='regression' or 'classes'."
            )
        if name in map(cells.folded, classes) and len(name) > 1:
            request.warn(
                f"{name!r} is also a class. Check that the table has a header, and one only."
            )
    return table, labels.of_classes(request, read, n_train)


def _is_target(request: Request, column: pd.Series, mark: str) -> bool:
    if request.task == "classes" or not cells.is_numeric(column):
        return False
    if not request.task and column[:1000].nunique() <= FEW and column.nunique() <= FEW:
        return False
    values = cells.numbers(request, column, mark)
    if labels.are_quantities(request, column.name, values[~np.isnan(values)]):
        return True
    if found := column.nunique() > max(FEW, len(column) / 2):
        request.note(f"Most numbers in {column.name!r} differ, so the task is a regression.")
    return found


def _stacked(column: pd.Series) -> np.ndarray:
    def plain(cell: Any) -> Any:  # Arrow gives nested lists as arrays of arrays.
        return [*map(plain, cell)] if getattr(cell, "dtype", None) == np.dtype(object) else cell

    try:
        return np.array([*map(plain, column)])
    except ValueError:
        raise ValueError(f"the arrays in {column.name!r} differ in shape. Pad them.") from None


def _image(entry: Any, folder: Path) -> Any:
    if isinstance(entry, dict):  # As Hugging Face keeps an image.
        if not (entry.get("bytes") or entry.get("path")):
            raise ValueError(f"a column holds records of {listed(entry)}. Flatten or `drop` it.")
        entry = io.BytesIO(entry["bytes"]) if entry.get("bytes") else entry["path"]
    return folder / entry.replace("\\", "/") if isinstance(entry, str) else entry
