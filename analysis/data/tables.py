"""A table of numbers, of texts or of images: which rows and columns count, and their labels."""

import io
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from analysis import checks
from analysis.data import arrays, cells, columns, images, labels, texts
from analysis.data.containers import Data, Request, listed
from analysis.data.labels import FEW, Labels
from analysis.data.sheets import INPUT_NAMES, TEXT_NAMES, WIDE, Sheet

_SPLIT_NAMES = ["split", "set", "subset", "partition"]
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
_SMALLEST_EXAMPLE = 16  # Numbers in an array that outweighs the other columns.


def read(request: Request, sheet: Sheet, folder: Path, first_test: int | None = None) -> Data:
    """Image paths start from `folder`. The rows numbered from `first_test` are the test split."""
    table = _tidied(request, sheet)
    objects = [name for name, column in _words(table).items() if _holds_objects(column)]
    if lists := [name for name in sheet.labels if name in objects]:
        raise ValueError(f"{lists[0]!r} holds lists. Give each label a column of its own.")
    if first_test is None:
        table, test_rows = _by_split(request, table, [*sheet.labels, *objects])
    else:
        test_rows = table.index[table.index >= first_test]
    used, source = _inputs(request, table, sheet.labels, objects)
    request.terms.labels = sheet.labels
    mark = sheet.decimal or _decimal_mark(table[sheet.labels if source else used])
    table, found = _labelled(request, table, sheet.labels, source, mark, test_rows)
    found = replace(found, sources=table.index.to_numpy())
    if source is None:
        return columns.labelled(request, table[used], mark, found)
    entries = table[source].tolist()
    if isinstance(entries[0], np.ndarray | list):
        return arrays.labelled(request, [arrays.as_array(entries)], found)
    if isinstance(entries[0], str) and not images.is_image(entries[0]):
        return texts.labelled(request, [*map(str, entries)], found)
    files = [_image(entry, folder) for entry in entries]
    if any(lost := [isinstance(file, Path) and not file.is_file() for file in files]):
        why = "and there is no such file. Give paths relative to the table, or `drop` the column"
        cells.refuse(table[source], lost, why)
    parents = {str(file.parent) for file in files if isinstance(file, Path)}
    read = images.streamed if request.stream == "always" else images.labelled
    return replace(read(request, files, found), also_read=tuple(parents))


def _words(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that pandas did not read as numbers."""
    return table.select_dtypes(exclude="number")


def _holds_objects(column: pd.Series) -> bool:
    kinds = np.ndarray | list | dict | Image.Image
    return column.dtype == object and any(isinstance(c, kinds) for c in cells.first(column, 1))


def _tidied(request: Request, sheet: Sheet) -> pd.DataFrame:
    """Without dropped and empty columns, empty rows, spaces around cells, and totals."""
    # pandas makes a block for each column, and spends time on each. A deep copy joins the blocks.
    table = sheet.table.copy(deep=sheet.table.shape[1] >= WIDE)
    dropped = [name for name in request.drop if name in table or not request.like]
    for name in dropped:
        checks.one_of("column to drop", name, table.columns.drop(sheet.labels))
    if dropped:
        request.note(f"The columns {dropped} are not used: they are in `drop`.")
    for name, column in _words(table).items():
        if any(not cell or cell != cell.strip() for cell in cells.strings(column)):
            table[name] = column.map(lambda c: (c.strip() or None) if isinstance(c, str) else c)
    if table.iloc[:, 0].hasnans:
        table = table.dropna(how="all")
    while len(table) > 2 and _ends_in_totals(table):
        request.warn(f"Row {table.index[-1]} is left out as a row of totals.")
        table = table.iloc[:-1]
    if table.empty:
        raise ValueError("there are no rows below its header.")
    needed = {*sheet.labels, *request.terms.inputs}
    blank = [name for name in table.columns[table.isna().all()] if name not in needed]
    if named := [name for name in blank if not name.startswith("unnamed") and name not in dropped]:
        request.warn(f"The columns {named} are not used: they are empty.")
    return table.drop(columns=[*dropped, *blank])


def _ends_in_totals(table: pd.DataFrame) -> bool:
    for name, cell in table.iloc[-1].items():
        is_named = isinstance(cell, str) and _TOTAL.fullmatch(cells.folded(cell))
        if is_named and (table[name] == cell).sum() == 1:
            return True
    numbers = table.select_dtypes("number", exclude="timedelta")
    ends = numbers.iloc[-1].dropna().astype(float)
    if len(table) <= 10 or len(ends) < 2 or not ends.all():
        return False
    return np.allclose(numbers.sum()[ends.index].astype(float), 2 * ends, 1e-4, 0)


def _by_split(
    request: Request, table: pd.DataFrame, excluded: list[str]
) -> tuple[pd.DataFrame, pd.Index | None]:
    """If a column names each row's split: the training rows and then the test rows, and those."""
    for name in _SPLIT_NAMES:
        if name in table and name not in excluded:
            splits = table[name].astype(object).map(cells.folded)
            if len(found := labels.split_names([*splits.unique()])) == 2:
                train, test = (table[splits == split].drop(columns=name) for split in found)
                request.note(f"The rows whose {name!r} is {found[1]!r} are the test split.")
                if unread := len(table) - len(train) - len(test):
                    request.warn(f"{unread:,} rows in neither of the splits {found} are not read.")
                return pd.concat([train, test]), test.index
    return table, None


def _inputs(
    request: Request, table: pd.DataFrame, label_names: list[str], objects: list[str]
) -> tuple[list[str], str | None]:
    """The columns that may be inputs, and the one of images, texts or arrays if there is one."""
    others, known = [*table.columns.drop(label_names)], request.terms.inputs
    if not others:
        raise ValueError("it has only labels. Add columns of inputs.")
    if request.like and request.like.columns:
        if lacking := [name for name in known if name not in table]:
            raise ValueError(f"it lacks the columns {listed(lacking)} of {request.like.name}.")
        if unused := [name for name in others if name not in known]:
            request.note(f"The columns {listed(unused)} are no inputs of the known data.")
        return [*known], None
    if known and known.keys() <= {*others}:
        return [*known], next(iter(known))
    used = columns.fair_inputs(request, table, label_names, [*objects, *request.keep])
    source = _examples(table[used])
    if source and (unused := [name for name in used if name != source]):
        request.warn(f"The columns {unused} are not used as inputs: {source!r} is.")
    request.terms.inputs = {source: "examples"} if source else {}
    return used, source


def _examples(table: pd.DataFrame) -> str | None:
    firsts = {name: c for name, column in _words(table).items() for c in cells.first(column, 1)}
    for name, cell in firsts.items():
        is_path = name in INPUT_NAMES and isinstance(cell, str) and images.is_image(cell)
        if is_path or isinstance(cell, dict | Image.Image):
            return name
    for name in TEXT_NAMES:
        if isinstance(firsts.get(name), str) and _is_prose(table[name]):
            return name
    for name, cell in firsts.items():
        if isinstance(cell, np.ndarray | list):
            if table.shape[1] > 1 and arrays.as_array(cell).size < _SMALLEST_EXAMPLE:
                raise ValueError(f"{name!r} holds lists. `drop` it, or else the other inputs.")
            return name
        is_only_text = table.shape[1] == 1 and isinstance(cell, str)
        if is_only_text and not (cells.is_numeric(table[name]) or cells.date_formats(table[name])):
            return name
    return None


def _is_prose(column: pd.Series) -> bool:
    """Rather than categories, names or codes."""
    some = [*map(str, cells.first(column.iloc[:: 1 + len(column) // 1000]))] or [""]
    is_long = fmean(len(text.split()) > 2 or len(text.encode()) > 24 for text in some) > 0.5
    return is_long and len({*some}) > min(FEW, len(some) / 4) and not cells.date_formats(column)


def _decimal_mark(table: pd.DataFrame) -> str:
    written = [column.unique() for _, column in _words(table).items() if cells.is_numeric(column)]
    has_fractions = written and (table.select_dtypes("floating") % 1).any(axis=None)
    return cells.decimal_mark(chain([0.5] if has_fractions else [], *written))


def _labelled(
    request: Request,
    table: pd.DataFrame,
    names: list[str],
    source: str | None,
    mark: str,
    test_rows: pd.Index | None,
) -> tuple[pd.DataFrame, Labels]:
    """The rows that have their labels, and those. A label or a text is never imputed."""
    if request.like and table[names].isna().all(axis=None):
        names = []
    is_regression = all(_is_target(request, table[name], mark) for name in names)
    if is_regression:
        targets = [cells.numbers(request, table[name], mark) for name in names]
        gaps = [*map(np.isnan, targets)]
    else:
        pairs = zip(names, labels.known_classes(request, len(names)), strict=True)
        classes = [cells.classes(request, table[n], known, is_label=True) for n, known in pairs]
        gaps = [codes < 0 for codes, _ in classes]
    needed = dict(zip(names, gaps, strict=True))
    if source:
        needed[source] = table[source].isna()
    for name, lacking in needed.items():
        if lacking.any():
            if not request.imputes or lacking.all():
                why = "a missing value. Correct it, or pass missing='impute' to leave such rows out"
                cells.refuse(table[name], lacking, why)
            rows = listed(table.index[lacking], spell=str)
            request.warn(f"Rows without {name!r} are left out: {rows}.")
            return _labelled(request, table[~lacking], names, source, mark, test_rows)
    n_train = None if test_rows is None else int((~table.index.isin(test_rows)).sum())
    if n_train in (0, len(table)):
        raise ValueError("one split has no labelled rows. Give the other alone.")
    if not names:
        return table, labels.absent(request, len(table), n_train)
    if is_regression:
        return table, labels.of_targets(request, np.column_stack(targets), names, n_train)
    for name, (codes, found) in zip(names, classes, strict=True):
        _check_classes(request, table, name, codes, found)
    return table, labels.of_classes(request, classes, n_train)


def _is_target(request: Request, column: pd.Series, mark: str) -> bool:
    if request.task == "classes" or not cells.is_numeric(column):
        return False
    if request.task:
        return True
    if column.nunique() <= labels.most_classes(column.name) or cells.has_leading_zeros(column):
        return False
    values = cells.numbers(request, column, mark)
    given = values[~np.isnan(values)]
    return cells.holds_times(column) or labels.are_quantities(request, column.name, given)


def _check_classes(
    request: Request, table: pd.DataFrame, name: str, codes: np.ndarray, classes: list[str]
) -> None:
    if not request.task and len(classes) > max(FEW, len(table) / 2):
        raise ValueError(
            f"{name!r} has {len(classes):,} different values in {len(table):,} rows, so it "
            "holds no classes. Name another column, or pass task='regression' or 'classes'."
        )
    # A header among the rows would be a class of its own.
    counts = np.bincount(codes)
    if name.startswith("column ") and counts[codes[0]] == 1 and (counts < 5).sum() == 1:
        why = "as no other row is. If it is a header, pass it as `label`"
        cells.refuse(table[name], [True], why)
    if name in map(cells.folded, classes):
        two = table[[name, table.columns.drop(name)[0]]]
        is_header = (two.astype(object).map(cells.folded) == two.columns).all(axis=1)
        if is_header.any():
            cells.refuse(table[name], is_header, "as in the header. Remove this second header")


def _image(entry: Any, folder: Path) -> images.Source:
    if isinstance(entry, dict):  # As Hugging Face keeps an image.
        if not (entry.get("bytes") or entry.get("path")):
            raise ValueError(f"a column holds records of {listed(entry)}. Flatten or `drop` it.")
        entry = io.BytesIO(entry["bytes"]) if entry.get("bytes") else entry["path"]
    return folder / entry.replace("\\", "/") if isinstance(entry, str) else entry
