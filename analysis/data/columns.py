"""Which of a table's columns are fair inputs, and those as rows of numbers."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.data import cells, labels
from analysis.data.containers import Data, Request, listed, reserve
from analysis.data.labels import FEW, Labels

_IDENTIFIER = re.compile(r"^(index|unnamed 1|unnamed: 0)$|\b(id|uuid|guid)\b")
_COUNTER = re.compile(r"(id|\bno|\bnr|num|number|index|\brow|rownames|#)\.?$")
_MOST_CATEGORIES = 1000


def fair_inputs(
    request: Request, table: pd.DataFrame, label_names: list[str], exempt: list[str]
) -> list[str]:
    """All but the labels and the columns that would give a score which new examples cannot have."""
    used = table.columns.drop(label_names)
    suspects = table[used.drop(exempt, errors="ignore")]
    is_sorted, leaks = False, []
    for name in label_names:
        codes, values = pd.factorize(table[name])
        if len(values) > FEW:
            leaks += _copies(table[name], suspects)
        if 1 < len(values) <= min(len(table) / 2, len(table) - 10):
            is_sorted |= int(np.count_nonzero(np.diff(codes))) < len(values)
            leaks += _renamings(name, codes, suspects)
    counters = [n for n in suspects if _numbers_rows(table[n], n == used[0], is_sorted)]
    leaks = sorted({*leaks} - {*counters})
    for found, why in [(counters, "number or name the rows"), (leaks, "give the label away")]:
        if 0 < len(found) < len(used):
            request.warn(f"The columns {found} are not used, unless in `keep`: they {why}.")
            used = used.drop(found)
    return [*used]


def _numbers_rows(column: pd.Series, is_first: bool, is_sorted: bool) -> bool:
    """In a table sorted by its classes, a count from any number tells them."""
    if _IDENTIFIER.search(column.name) and column.is_unique:
        return True
    is_named = _COUNTER.search(column.name)
    if not (is_named or ((is_first or is_sorted) and len(column) >= FEW)):
        return False
    if not all(str(cell).removesuffix(".0").isdigit() for cell in column.array[:FEW]):
        return False
    values = pd.to_numeric(column, errors="coerce").astype(float)
    if is_named:
        return values.max() - values.min() < 1.25 * len(values) and values.is_unique
    return (is_sorted or values.iloc[0] in (0, 1)) and bool((np.diff(values) == 1).all())


def _is_related(name: str, label: str) -> bool:
    words = {*labels.words_in(label), "label", "target", "class"}
    return name == "y" or not words.isdisjoint(labels.words_in(name))


def _copies(label: pd.Series, table: pd.DataFrame) -> list[str]:
    """The columns that are a target again, or if named like it, the target in another unit."""
    found, first = [], str(label.iloc[0]).removesuffix(".0")
    for name, cell in table.iloc[0].items():
        if _is_related(name, label.name) or str(cell).removesuffix(".0") == first:
            both = pd.concat([table[name], label], axis=1).apply(pd.to_numeric, errors="coerce")
            if abs(both.corr("spearman").iloc[0, 1]) > 0.9999 or table[name].equals(label):
                found.append(name)
    return found


def _renamings(label: str, classes: np.ndarray, table: pd.DataFrame) -> list[str]:
    """The columns that are the classes again, in other words or other numbers."""
    found = []
    for name, changes_alike in zip(table, _changing_with(classes, table), strict=True):
        is_related, is_code = _is_related(name, label), labels.is_code(name)
        if not (is_related or is_code or changes_alike):
            continue
        codes, values = pd.factorize(table[name])
        given = (codes >= 0) & (classes >= 0)
        if given.sum() < max(2 * len(values), len(codes) / 2):
            continue
        are_whole = all(str(value).lstrip("-").removesuffix(".0").isdigit() for value in values)
        if cells.is_numeric(table[name]) and not (are_whole or is_related):
            continue  # A measurement, and no code.
        tells = _explained(classes[given], by=codes[given])
        is_told = _explained(codes[given], by=classes[given])
        # A name like the label's makes finer or coarser classes, or a few slips, a leak too.
        is_alike = is_related and max(tells, is_told) >= 0.9
        if is_alike or (tells >= 0.98 and (is_code or is_told >= 0.98)):
            found.append(name)
    return found


def _changing_with(classes: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """A look at a few pairs of rows, which spares most columns of a wide table a closer one."""
    order = np.argsort(classes, kind="stable")
    some = np.linspace(0, len(order) - 2, 30).astype(int)
    rows = order[np.stack([some, some + 1, (some + len(order) // 2) % len(order)])]
    seen = np.stack(np.split(table.iloc[rows.ravel()].astype(object).to_numpy(na_value=None), 3))
    agree = (seen[0] != seen[1:]) == (classes[rows[0]] != classes[rows[1:]])[..., None]
    return agree.mean((0, 1)) >= 0.75


def _explained(codes: np.ndarray, by: np.ndarray) -> float:
    """Goodman and Kruskal's λ: the share of errors in guessing `codes` that `by` prevents."""
    right = pd.DataFrame({"by": by, "codes": codes}).value_counts().groupby("by").max().sum()
    blind = np.bincount(codes).max()
    return float((right - blind) / max(len(codes) - blind, 1))


class _Input(NamedTuple):
    """Numbers, or places among `categories` with -1 for an unknown one. NaN is a gap."""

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


def labelled(request: Request, table: pd.DataFrame, mark: str, found: Labels) -> Data:
    """A column of categories becomes a column of 0 and 1 for each."""
    inputs = [part for _, column in table.items() for part in _inputs(request, column, mark)]
    if not inputs:
        raise ValueError(" ".join(["no column is left as an input.", *request.notes]))
    names = [name for part in inputs for name in part.names]
    widest = max(inputs, key=lambda part: len(part.names))
    fix = f"Keep fewer rows, or `drop` columns: {widest.name!r} takes {len(widest.names):,}."
    reserve(len(table) * (4 * len(names) + 16), f"Holding {len(names):,} columns of inputs", fix)
    x, at, filled = np.zeros((len(table), len(names)), np.float32), 0, []
    for part in inputs:
        values = part.values[found.order]
        if (gaps := np.isnan(values)).any():
            values[gaps] = filler = _filler(part, values[: found.n_train], request.like)
            shown = repr(part.categories[int(filler)]) if part.categories else f"{filler:g}"
            filled.append(f"{gaps.sum():,} in {part.name!r} with {shown}")
        if part.categories:
            rows = np.flatnonzero(values >= 0)
            x[rows, at + values[rows].astype(int)] = 1
        else:
            x[:, at] = values
        at += len(part.names)
    if filled:
        which = listed(filled, 30, str)
        request.warn(f"Gaps are filled with the training median or commonest value: {which}.")
    return found.with_inputs(x[:, None] if request.series else x, columns=names)


def _filler(part: _Input, train: np.ndarray, like: Data | None) -> float:
    """The median, or the place of the commonest category."""
    if like and like.columns:
        own = like.train.x.flatten(1)[:, [*map(like.columns.index, part.names)]].numpy(force=True)
        return own.sum(0).argmax() if part.categories else np.median(own)
    if not len(known := train[~np.isnan(train)]):
        raise ValueError(f"{part.name!r} has no value in the training split. `drop` it.")
    return float(np.bincount(known.astype(int)).argmax() if part.categories else np.median(known))


def _inputs(request: Request, column: pd.Series, mark: str) -> list[_Input]:
    name, like = column.name, request.like
    kind = request.terms.inputs.get(name) or _kind(request, column)
    if kind is None:
        return []
    if kind == "numbers":
        parts = [_Input(name, cells.numbers(request, column, mark))]
    elif kind == "dates":
        days = cells.dates(column)
        # Apart, since float32 would keep only minutes of their sum.
        parts = [_Input(name, np.floor(days)), _Input(f"{name}: hour", 24 * (days % 1))]
        has_hour = parts[1].name in (like.columns or []) if like else (parts[1].values > 0).any()
        parts = parts if has_hour else parts[:1]
        request.note(f"{name!r} is read as days since 1970{', and the hour' if has_hour else ''}.")
    else:
        parts = [_categories(request, column)]
    gaps = np.isnan(parts[0].values)
    if gaps.all() and not like:
        request.note(f"{name!r} is not used: it has no values.")
        return []
    if gaps.any() and not request.imputes:
        why = "a missing value. Correct it, pass missing='impute', or `drop` the column"
        cells.refuse(column, gaps, why)
    request.terms.inputs[name] = kind
    return parts


def _kind(request: Request, column: pd.Series) -> str | None:
    """How the column is read; None if it is of no use."""
    most = min(_MOST_CATEGORIES, max(FEW, len(column) // 2))
    if cells.is_numeric(column):
        is_named = labels.is_code(column.name)
        if is_named and column.dtype.kind == "f":
            is_named = not (column % 1).any()
        are_codes = is_named or (cells.has_leading_zeros(column) and not _exceeds(column, most))
        if not are_codes or request.series or column.name in request.keep:
            return "numbers"
        request.note(f"The numbers in {column.name!r} are codes, and no quantities.")
    elif request.series:
        request.warn(f"{column.name!r} is not used: a series holds only numbers.")
        return None
    elif cells.date_formats(column):
        return "dates"
    if _exceeds(column, most):
        request.warn(
            f"{column.name!r} is not used: it has over {most:,} different values, too many for "
            "categories. To have it read as the texts, `drop` the other columns."
        )
        return None
    return "categories"


def _exceeds(column: pd.Series, most: int) -> bool:
    parts = (column[: 10 * most], column)  # The first rows spare a count of all names.
    return any(len({*map(cells.folded, part.dropna().unique())}) > most for part in parts)


def _categories(request: Request, column: pd.Series) -> _Input:
    if request.imputes:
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
    return _Input(column.name, np.append(places, np.nan).astype(np.float32)[codes], known)
