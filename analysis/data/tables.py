"""A table of numbers, of texts or of images, with columns of labels."""

import io
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis import checks
from analysis.data import arrays, cells, columns, folders, images, labels, roles, words
from analysis.data.images import streamed
from analysis.data.labels import FEW, Labels
from analysis.data.request import Request, listed
from analysis.data.sheets import Sheet
from analysis.data.splits import Data

_SPLIT_NAMES = ["split", "set", "subset", "partition"]
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")


def read(request: Request, sheet: Sheet, folder: Path, first_test: int | None = None) -> Data:
    """Image paths start from `folder`. The rows numbered from `first_test` are the test split."""
    table = _tidied(request, sheet)
    if {*sheet.labels} & {*_to_seconds(request, table, sheet.labels)}:
        request = replace(request, task="regression")
    if first_test is None:
        table, test_rows = _by_split(request, table, sheet.labels)
    else:
        test_rows = table.index[table.index >= first_test]
    others = [name for name in table if name not in sheet.labels]
    if not others:
        raise ValueError("it has only labels. Add columns of inputs.")
    if request.like and request.like.columns:
        used, source = [*request.terms.inputs], None
        if lacking := [name for name in used if name not in table]:
            raise ValueError(f"it lacks the columns {listed(lacking)} of {request.like.name}.")
        if unused := [name for name in others if name not in request.terms.inputs]:
            request.note(f"The columns {listed(unused)} are no inputs of the known data.")
    else:
        used = [name for name in others if name in request.terms.inputs]
        used = used or roles.inputs(request, table, sheet.labels)
        source = used[0] if request.terms.inputs.keys() == {*used} else roles.examples(table[used])
        if source and (unused := [name for name in used if name != source]):
            request.warn(f"The columns {unused} are not used as inputs: {source!r} is.")
        request.terms.inputs = {source: "examples"} if source else {}
    request.terms.labels = sheet.labels
    mark = sheet.decimal or _decimal_mark(table[used] if not source else table[sheet.labels])
    table, found = _labelled(request, table, sheet.labels, source, mark, test_rows)
    if source is None:
        return columns.labelled(request, table[used], mark, found)
    entries = table[source].tolist()
    if isinstance(entries[0], np.ndarray | list):
        return arrays.labelled(request, [cells.stacked(table[source])], found)
    if isinstance(entries[0], str) and not images.is_image(entries[0]):
        return words.labelled(request, [*map(str, entries)], found)
    files = [_image(entry, folder) for entry in entries]
    if any(lost := [isinstance(file, Path) and not file.is_file() for file in files]):
        why = "and there is no such file. Give paths relative to the table, or `drop` the column"
        cells.refuse(table[source], lost, why)
    parents = {str(file.parent) for file in files if isinstance(file, Path)}
    read = streamed if request.stream == "always" else images.labelled
    return replace(read(request, files, found), also_read=tuple(parents))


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
    for name, column in table.select_dtypes(exclude="number").items():
        if any(not cell or cell != cell.strip() for cell in cells.strings(column)):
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
    blank = [name for name in table.columns[table.isna().all()] if name not in needed]
    if named := [n for n in blank if not n.startswith("unnamed") and n not in dropped]:
        request.warn(f"The columns {named} are not used: they are empty.")
    return table.drop(columns=[*dropped, *blank])


def _to_seconds(request: Request, table: pd.DataFrame, label_names: list[str]) -> list[str]:
    """Change the columns of times, and name them. A few times as labels stay classes."""
    changed = []
    for name, column in table.select_dtypes(["object", "string", "category", "timedelta"]).items():
        if name in request.terms.categories or cells.holds_objects(column):
            continue
        if (
            name in label_names
            and request.task != "regression"
            and (request.task or column.nunique() <= FEW)
        ):
            continue
        if (times := cells.seconds(column)) is not None:
            at = np.isfinite(times).argmax()
            request.note(f"In {name!r}, {column.iloc[at]} is read as {times[at]:g} seconds.")
            table[name] = times
            changed.append(name)
    return changed


def _by_split(
    request: Request, table: pd.DataFrame, label_names: list[str]
) -> tuple[pd.DataFrame, pd.Index | None]:
    """If a column names each row's split: the training rows and then the test rows, and those."""
    for name in _SPLIT_NAMES:
        if name in table and name not in label_names and not cells.holds_objects(table[name]):
            splits = table[name].astype(object).map(cells.folded)
            if len(found := folders.split_names([*splits.unique()])) == 2:
                train, test = (table[splits == split].drop(columns=name) for split in found)
                request.note(f"The rows whose {name!r} is {found[1]!r} are the test split.")
                if unread := len(table) - len(train) - len(test):
                    request.warn(f"{unread:,} rows in neither of the splits {found} are not read.")
                return pd.concat([train, test]), test.index
    return table, None


def _ends_in_totals(table: pd.DataFrame) -> bool:
    last = table.iloc[-1].dropna()
    words = [name for name, cell in last.items() if isinstance(cell, str)]
    numbers = table.select_dtypes("number", exclude="timedelta")
    ends = numbers.iloc[-1].dropna().astype(float)
    are_sums = ends.all() and np.allclose(
        numbers.sum()[ends.index].astype(float), 2 * ends, 1e-4, 0
    )
    is_named = any(
        _TOTAL.fullmatch(cells.folded(last[name])) and (table[name] == last[name]).sum() == 1
        for name in words
    )
    return is_named or (are_sums and len(ends) > 1 and len(table) > 10)


def _decimal_mark(table: pd.DataFrame) -> str:
    others = table.select_dtypes(exclude="number")
    texts = [column.unique() for _, column in others.items() if cells.is_numeric(column)]
    if not texts:
        return ""  # Nothing is left to parse.
    has_fractions = (table.select_dtypes("floating") % 1).any(axis=None)
    return cells.decimal_mark(chain([0.5] if has_fractions else [], *texts))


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
            return _labelled(request, table[~lacking], names, source, mark, test_rows)
    n_train = None if test_rows is None else int((~table.index.isin(test_rows)).sum())
    if n_train in (0, len(table)):
        raise ValueError("one split has no labelled rows. Give the other alone.")
    if not names:
        return table, labels.absent(request, len(table), n_train)
    if is_regression:
        return table, labels.of_targets(request, np.column_stack(read), names, n_train)
    for name, (codes, classes) in zip(names, read, strict=True):
        if len(classes) == 1 and not request.like:
            raise ValueError(f"every label in {name!r} is {classes[0]!r}. Give two classes.")
        if not request.task and len(classes) > max(FEW, len(table) / 2):
            raise ValueError(
                f"{name!r} has {len(classes):,} different values in {len(table):,} rows, so it "
                "holds no classes. Name another column, or pass task='regression' or 'classes'."
            )
        _refuse_headers(table, name, codes, classes)
    return table, labels.of_classes(request, read, n_train)


def _refuse_headers(table: pd.DataFrame, name: str, codes: np.ndarray, classes: list[str]) -> None:
    """A header among the rows would be a class of its own."""
    counts = np.bincount(codes)
    if name.startswith("column ") and counts[codes[0]] == 1 and (counts < 5).sum() == 1:
        cells.refuse(
            table[name], [True], "as no other row is. If it is a header, pass it as `label`"
        )
    if name in (short := [*map(cells.folded, classes)]):
        other = table.columns.drop(name)[0]
        again = (codes == short.index(name)) & (
            table[other].astype(object).map(cells.folded) == other
        )
        if again.any():
            cells.refuse(table[name], again, "as in the header. Remove this second header")


def _is_target(request: Request, column: pd.Series, mark: str) -> bool:
    if request.task == "classes" or not cells.is_numeric(column):
        return False
    if not request.task and (
        column.nunique() <= labels.most_classes(column.name) or cells.has_leading_zeros(column)
    ):
        return False
    values = cells.numbers(request, column, mark)
    return labels.are_quantities(request, column.name, values[~np.isnan(values)])


def _image(entry: Any, folder: Path) -> Any:
    if isinstance(entry, dict):  # As Hugging Face keeps an image.
        if not (entry.get("bytes") or entry.get("path")):
            raise ValueError(f"a column holds records of {listed(entry)}. Flatten or `drop` it.")
        entry = io.BytesIO(entry["bytes"]) if entry.get("bytes") else entry["path"]
    return folder / entry.replace("\\", "/") if isinstance(entry, str) else entry
