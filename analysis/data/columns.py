"""Turn a table's columns of numbers, dates and categories into rows of inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.data import cells, labels
from analysis.data.labels import FEW, Labels
from analysis.data.request import Request, listed, reserve
from analysis.data.splits import Data

_MOST_CATEGORIES = 1000
_UNSEEN = -2  # The place of a category that the known data lacks.
_ROWS_AT_ONCE = 8192  # Few enough to stay in the cache while each column is written.


@dataclass(frozen=True)
class _Input:
    """Numbers with NaN for gaps, or places among `categories` with -1 for gaps."""

    name: str
    values: np.ndarray
    categories: list[str] | None = None

    @property
    def names(self) -> list[str]:
        if not self.categories:
            return [self.name]
        short = [*map(cells.folded, self.categories)]
        values = short if len({*short}) == len(short) else self.categories
        return [f"{self.name} = {value}" for value in values]

    @property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values) if self.categories is None else self.values == -1

    def filler(self, train: np.ndarray, like: Data | None) -> Any:
        """The median or the commonest value in those rows; None if there is no gap to fill."""
        if not (gaps := self.gaps).any():
            return None
        if like and like.columns:
            own = like.train.x.flatten(1)[:, [*map(like.columns.index, self.names)]].numpy(
                force=True
            )
            return own.sum(0).argmax() if self.categories else np.median(own)
        if not len(known := self.values[train[~gaps[train]]]):
            raise ValueError(f"{self.name!r} has no value in the training split. `drop` it.")
        return np.bincount(known).argmax() if self.categories else np.median(known)


def labelled(request: Request, table: pd.DataFrame, mark: str, found: Labels) -> Data:
    inputs = [part for _, column in table.items() for part in _inputs(request, column, mark)]
    if not inputs:
        raise ValueError(" ".join(["no column is left as an input.", *request.notes]))
    names = [name for part in inputs for name in part.names]
    widest = max(inputs, key=lambda part: len(part.names))
    fix = f"Keep fewer rows, or `drop` columns: {widest.name!r} takes {len(widest.names):,}."
    n_bytes = len(table) * (4 * len(names) + 8 * any(part.gaps.any() for part in inputs))
    reserve(n_bytes, f"Holding {len(names):,} columns of inputs", fix)
    fillers = [part.filler(found.order[: found.n_train], request.like) for part in inputs]
    starts = np.cumsum([0] + [len(part.names) for part in inputs])
    x = np.zeros((len(table), len(names)), np.float32)
    for first in range(0, len(x), _ROWS_AT_ONCE):
        block, rows = x[first:][:_ROWS_AT_ONCE], found.order[first:][:_ROWS_AT_ONCE]
        for part, filler, at in zip(inputs, fillers, starts, strict=False):
            values = part.values[rows]
            if filler is not None:
                values[values == -1 if part.categories else np.isnan(values)] = filler
            if part.categories:
                seen = np.flatnonzero(values != _UNSEEN)
                block[seen, at + values[seen]] = 1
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
    name, like = column.name, request.like
    kind = request.terms.inputs.get(name) or _kind(request, column)
    if kind is None:
        return []
    if kind == "numbers":
        parts = [_Input(name, cells.numbers(request, column, mark))]
    elif kind == "dates":
        if (days := cells.dates(column)) is None:
            cells.refuse(column, column.notna(), "which is no date. Write it like 2024-01-31")
        # Apart, since float32 would keep only minutes of their sum.
        parts = [_Input(name, np.floor(days)), _Input(f"{name}: hour", 24 * (days % 1))]
        has_hour = parts[1].name in (like.columns or []) if like else (parts[1].values > 0).any()
        parts = parts if has_hour else parts[:1]
        request.note(f"{name!r} is read as days since 1970{', and the hour' if has_hour else ''}.")
    else:
        parts = [_categories(request, column)]
    if (gaps := parts[0].gaps).all() and not like:
        request.note(f"{name!r} is not used: it has no values.")
        return []
    request.terms.inputs[name] = kind
    if gaps.any() and request.missing == "refuse":
        why = "a missing value. Correct it, pass missing='impute', or `drop` the column"
        cells.refuse(column, gaps, why)
    return parts


def _kind(request: Request, column: pd.Series) -> str | None:
    """How the column is read; None if it is of no use."""
    most = min(_MOST_CATEGORIES, max(FEW, len(column) // 2))
    if is_numeric := cells.is_numeric(column):
        is_named = labels.is_code(column.name) and not (
            column.dtype.kind == "f" and (column % 1).any()
        )
        are_codes = is_named or (cells.has_leading_zeros(column) and not _exceeds(column, most))
        if not are_codes or request.series or column.name in request.keep:
            return "numbers"
        request.note(f"The numbers in {column.name!r} are codes, and no quantities.")
    if request.series:
        request.warn(f"{column.name!r} is not used: a series holds only numbers.")
        return None
    if not is_numeric and cells.dates(column) is not None:
        return "dates"
    if _exceeds(column, most):
        request.warn(
            f"{column.name!r} is not used: it has over {most:,} different values, too many for "
            "categories. To have it read as the texts, `drop` the other columns."
        )
        return None
    return "categories"


def _categories(request: Request, column: pd.Series) -> _Input:
    if request.missing == "impute":
        column = column.mask(column.isin(cells.GAP_SPELLINGS))
    known = request.terms.categories.get(column.name, [])
    codes, names = cells.classes(request, column, known)
    known = known or sorted(names, key=lambda name: (cells.folded(name), name))
    request.terms.categories[column.name] = known
    places = cells.places(names, known)
    if unseen := [name for name, place in zip(names, places, strict=True) if place < 0]:
        if unseen == names:
            why = f"and the known data has only {listed(known)}. Rename it, or `drop` it from both"
            cells.refuse(column, codes >= 0, why)
        request.warn(
            f"The known data lacks {listed(unseen)} in {column.name!r}, so in those rows the "
            "column of every category is 0."
        )
    places[places < 0] = _UNSEEN
    return _Input(column.name, np.append(places, -1).astype(np.int16)[codes], known)


def _exceeds(column: pd.Series, most: int) -> bool:
    parts = (column.array[: 10 * most], column.array)  # The first rows spare a count of all names.
    return any(
        len(values := pd.factorize(part)[1]) > most and len({*map(cells.folded, values)}) > most
        for part in parts
    )
