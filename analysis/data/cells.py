"""Read a table's cells as classes or as numbers. What is unclear is refused with its place."""

from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from analysis.data.sheets import folded

_MISSING = ["nan", "n/a", "#n/a", "null", "?", "#div/0!", "#value!", "#ref!"]
_MOST_CATEGORIES = 1000
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{1} ']\d{{3}})+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[+-]?\d+)?"
_WITH_MARK = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}


def require_filled(path: Path, table: pd.DataFrame) -> None:
    if (empty := table.isna()).any(axis=None):
        row = empty.any(axis=1).idxmax()
        column = empty.loc[row].idxmax()
        raise ValueError(f"{path}, row {row}: {column!r} is empty. Fill it or drop the row.")


def classes(path: Path, column: pd.Series) -> np.ndarray:
    """Values that differ only in case and spacing are one, spelt in its commonest way."""
    column = column.astype(str)
    plain = column.map(folded).str.rstrip(".")
    numbers = pd.to_numeric(plain.str.replace(",", "."), errors="coerce")
    is_number = np.isfinite(numbers)
    if (odd := plain.isin(_MISSING) | (~is_number & (is_number.mean() > 0.9))).any():
        _refuse(path, column, odd, "which is no class. Correct it")
    if (numbers % 1 == 0).all():
        return numbers.to_numpy(np.int64)
    if is_number.all():
        return numbers.astype(str).to_numpy(str)
    return column.groupby(plain).transform(lambda group: group.mode()[0]).to_numpy(str)


def is_numeric(column: pd.Series) -> bool:
    """Whether it is meant to hold numbers, though some cells may not."""
    if is_numeric_dtype(column):
        return True
    cells = _plain(column.dropna()[:1000])
    return bool(
        cells[~cells.isin(_MISSING)].str.fullmatch("|".join(_WITH_MARK.values())).mean() > 0.5
    )


def inputs(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Numbers as they are, and a column of 0 and 1 for each value of a column of categories."""
    numeric = [name for name in table if is_numeric(table[name])]
    marks = {name: _possible_marks(path, table[name]) for name in numeric}
    settled = {found for found in marks.values() if len(found) == 1}
    parts = []
    for name in table:
        if name in marks:
            shared = next(iter(settled)) if len(settled) == 1 else marks[name]
            parts.append(
                _numbers(path, table[name], marks[name] if len(marks[name]) == 1 else shared)
            )
            continue
        values = pd.Series(classes(path, table[name]), table.index).map(folded)
        if (count := values.nunique()) > min(_MOST_CATEGORIES, max(20, len(table) / 2)):
            raise ValueError(
                f"{path}: {name!r} has {count:,} different values, too many for categories. Remove "
                "the column, or name it 'text' to have it read as the texts."
            )
        parts.append(pd.get_dummies(values, prefix=name, prefix_sep=" = "))
    return pd.concat(parts, axis=1)


def _possible_marks(path: Path, column: pd.Series) -> str:
    """The decimal marks with which every cell is a number."""
    if is_numeric_dtype(column):
        return ".," if (column % 1 == 0).all() else "."
    cells = _plain(column)
    fits = {mark: cells.str.fullmatch(form) for mark, form in _WITH_MARK.items()}
    if not (marks := "".join(mark for mark in fits if fits[mark].all())):
        commoner = max(fits.values(), key=lambda flags: flags.sum())
        _refuse(path, column, ~commoner, "which is no number like the others. Correct it")
    return marks


def _numbers(path: Path, column: pd.Series, marks: str) -> pd.Series:
    values = column
    if not is_numeric_dtype(column):
        cells = _plain(column)
        if len(marks) > 1 and (unclear := cells.str.contains(",")).any():
            advice = (
                "which may have a decimal comma or a thousands separator. Write it with a point"
            )
            _refuse(path, column, unclear, advice)
        cells = cells.str.replace("[, ']" if marks[0] == "." else "[. ']", "", regex=True)
        values = cells.str.replace(",", ".").astype(float)
    if (huge := ~(values.abs() <= np.finfo(np.float32).max)).any():
        _refuse(path, column, huge, "which is not finite in float32. Correct it")
    return values


def _plain(column: pd.Series) -> pd.Series:
    return column.astype(str).str.normalize("NFKC").str.lower().str.replace("−", "-")


def _refuse(path: Path, column: pd.Series, wrong: pd.Series, why: str) -> NoReturn:
    row = wrong.idxmax()
    raise ValueError(f"{path}, row {row}: {column.name!r} is {str(column[row])!r}, {why}.")
