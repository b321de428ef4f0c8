"""Turn a table's columns of numbers, dates and categories into rows of inputs."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.data import cells
from analysis.data.labels import FEW, Labels
from analysis.data.request import Request, listed, reserve
from analysis.data.splits import Data

_MOST_CATEGORIES = 1000
_ROWS_AT_ONCE = 8192  # Few enough to stay in the cache while each column is written.
_IDENTIFIER = re.compile(r"^(index|unnamed 1|unnamed: 0)$|\b(id|uuid|guid)\b")
_COUNTER = re.compile(r"(id|\bno|\bnr|num|number|index|\brow|rownames|#)\.?$")


@dataclass(frozen=True)
class _Input:
    """Numbers with NaN for gaps, or the numbers of `categories` with -1."""

    name: str
    values: np.ndarray
    categories: list[str] | None = None

    @property
    def names(self) -> list[str]:
        return [f"{self.name} = {value}" for value in self.categories or []] or [self.name]

    @property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values) if self.categories is None else self.values < 0

    def filler(self, train: np.ndarray) -> Any:
        """The median or the commonest value in those rows; None if there is no gap to fill."""
        if not (gaps := self.gaps).any():
            return None
        if not len(known := self.values[train[~gaps[train]]]):
            raise ValueError(f"{self.name!r} has no value in the training split. `drop` it.")
        return np.bincount(known).argmax() if self.categories else np.median(known)


def without_identifiers(request: Request, table: pd.DataFrame, names: list[str]) -> list[str]:
    """They say nothing about a new example, and in a sorted table they give the label away."""
    found = [name for name in names if _identifies(table[name], name == table.columns[0])]
    if not found or found == names:
        return names
    request.warn(f"The columns {found} are not used as inputs: they number or name the rows.")
    return [name for name in names if name not in found]


def _identifies(column: pd.Series, is_first: bool) -> bool:
    if _IDENTIFIER.search(column.name) and pd.Index(column).is_unique:
        return True
    if not ((is_named := _COUNTER.search(column.name)) or (is_first and len(column) >= FEW)):
        return False
    if not (pd.to_numeric(column[:FEW], errors="coerce").astype(float) % 1 == 0).all():
        return False
    values = pd.to_numeric(column, errors="coerce").astype(float)
    if is_named:
        return values.max() - values.min() < 1.25 * len(values) and values.is_unique
    return values.iloc[0] in (0, 1) and bool((np.diff(values) == 1).all())


def labelled(request: Request, table: pd.DataFrame, mark: str, found: Labels) -> Data:
    inputs = [part for name in table for part in _inputs(request, table[name], mark)]
    if not inputs:
        raise ValueError(" ".join(["no column is left as an input.", *request.notes]))
    names = [name for part in inputs for name in part.names]
    widest = max(inputs, key=lambda part: len(part.names))
    fix = f"Keep fewer rows, or `drop` columns: {widest.name!r} takes {len(widest.names):,}."
    n_bytes = len(table) * (4 * len(names) + 8 * any(part.gaps.any() for part in inputs))
    reserve(n_bytes, f"Holding {len(names):,} columns of inputs", fix)
    fillers = [part.filler(found.order[: found.n_train]) for part in inputs]
    starts = np.cumsum([0] + [len(part.names) for part in inputs])
    x = np.zeros((len(table), len(names)), np.float32)
    for first in range(0, len(x), _ROWS_AT_ONCE):
        block, rows = x[first:][:_ROWS_AT_ONCE], found.order[first:][:_ROWS_AT_ONCE]
        for part, filler, at in zip(inputs, fillers, starts, strict=False):
            values = part.values[rows]
            if filler is not None:
                values[values < 0 if part.categories else np.isnan(values)] = filler
            if part.categories:
                block[np.arange(len(block)), at + values] = 1
            else:
                block[:, at] = values
    filled = [
        f"{part.gaps.sum():,} in {part.name!r} with "
        + (repr(part.categories[filler]) if part.categories else f"{filler:g}")
        for part, filler in zip(inputs, fillers, strict=True)
        if filler is not None
    ]
    if filled:
        which = listed(filled, 30, str)
        request.warn(f"Gaps are filled with the training median or commonest value: {which}.")
    return found.with_inputs(request.name, x[:, None] if request.series else x, columns=names)


def _inputs(request: Request, column: pd.Series, mark: str) -> list[_Input]:
    name = column.name
    if cells.is_numeric(column):
        parts = [_Input(name, cells.numbers(request, column, mark))]
        if (
            _IDENTIFIER.search(name)
            or name.endswith((" number", " no"))
            or _counts_rows(parts[0].values)
        ):
            request.warn(f"{name!r} is used as a quantity. If it only names or counts, `drop` it.")
    elif request.series:
        request.warn(f"{name!r} is not used: a series holds only numbers.")
        return []
    elif (days := cells.dates(column)) is not None:
        # Apart, since float32 would keep only minutes of their sum.
        parts = [_Input(name, np.floor(days)), _Input(f"{name}: hour", 24 * (days % 1))]
        parts = parts[: 1 + (np.nanmax(parts[1].values) > 0)]
        request.note(f"{name!r} is read as days since 1970{', and the hour' * (len(parts) - 1)}.")
    elif _exceeds(column, most := min(_MOST_CATEGORIES, max(FEW, len(column) // 2))):
        request.warn(
            f"{name!r} is not used: it has over {most:,} different values, too many for "
            "categories. "
            "To have it read as the texts, name it 'text' or `drop` the other columns."
        )
        return []
    else:
        if request.missing == "impute":
            column = column.mask(column.isin(cells.GAP_SPELLINGS))
        codes, values = cells.classes(request, column)
        order, names = pd.factorize(pd.Index([*map(cells.folded, values)]), sort=True)
        parts = [_Input(name, np.append(order, -1).astype(np.int16)[codes], [*names])]
    if (gaps := parts[0].gaps).all():
        request.note(f"{name!r} is not used: it has no values.")
        return []
    if gaps.any() and request.missing == "refuse":
        why = "a missing value. Correct it, pass missing='impute', or `drop` the column"
        cells.refuse(column, gaps, why)
    return parts


def _counts_rows(values: np.ndarray) -> bool:
    is_long_and_whole = len(values) >= FEW and values[0] % 1 == 0
    return is_long_and_whole and all((np.diff(v) == 1).all() for v in (values[:FEW], values))


def _exceeds(column: pd.Series, most: int) -> bool:
    parts = (column[: 10 * most], column)  # The first rows spare a count of all names.
    return any(len({*map(cells.folded, part.dropna().unique())}) > most for part in parts)
