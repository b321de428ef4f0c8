"""Which columns of a table are its inputs, and which would give the label away."""

import re
from statistics import fmean

import numpy as np
import pandas as pd
from PIL import Image

from analysis.data import cells, images, labels
from analysis.data.labels import FEW
from analysis.data.request import Request, listed
from analysis.data.sheets import INPUT_NAMES, TEXT_NAMES

_IDENTIFIER = re.compile(r"^(index|unnamed 1|unnamed: 0)$|\b(id|uuid|guid)\b")
_COUNTER = re.compile(r"(id|\bno|\bnr|num|number|index|\brow|rownames|#)\.?$")
_SMALLEST_EXAMPLE = 16  # Numbers in an array that outweighs the other columns.


def inputs(request: Request, table: pd.DataFrame, label_names: list[str]) -> list[str]:
    """All but the labels and the columns that would give a score which new examples cannot have."""
    others = table.drop(columns=label_names)
    texts = others.select_dtypes(exclude="number")
    plain = others.drop(columns=[n for n, c in texts.items() if cells.holds_objects(c)])
    plain = plain.drop(columns=request.keep, errors="ignore")
    targets = [_Label(table[name]) for name in label_names]
    is_sorted = any(label.is_sorted for label in targets)
    may_count = {*others} if is_sorted else {others.columns[0]}
    counters = [
        name
        for name in plain
        if (name in may_count or _IDENTIFIER.search(name) or _COUNTER.search(name))
        and _identifies(plain[name], is_sorted)
    ]
    leaks = [name for label in targets for name in label.leaks(plain.drop(columns=counters))]
    used = [*others]
    for found, why in [(counters, "number or name the rows"), (leaks, "give the label away")]:
        if 0 < len(found) < len(used):
            request.warn(f"The columns {found} are not used, unless in `keep`: they {why}.")
            used = sorted({*used} - {*found}, key=others.columns.get_loc)
    return used


def examples(table: pd.DataFrame) -> str | None:
    """The column of images, texts or arrays, if the table has one."""
    firsts = {
        name: next(iter(cells.first(column, 1)), None)
        for name, column in table.select_dtypes(exclude="number").items()
    }
    for name, cell in firsts.items():
        is_path = name in INPUT_NAMES and isinstance(cell, str) and images.is_image(cell)
        if is_path or isinstance(cell, dict | Image.Image):
            return name
    for name in TEXT_NAMES:
        if isinstance(firsts.get(name), str) and _is_prose(table[name]):
            return name
    for name, cell in firsts.items():
        if isinstance(cell, np.ndarray | list):
            if table.shape[1] > 1 and cells.stacked(table[name][:1]).size < _SMALLEST_EXAMPLE:
                raise ValueError(
                    f"{name!r} holds lists, which cannot be inputs beside "
                    f"{listed(table.columns.drop(name))}. `drop` the one or the others."
                )
            return name
        if table.shape[1] == 1 and isinstance(cell, str):
            is_quantity = cells.is_numeric(table[name]) or cells.dates(table[name]) is not None
            return None if is_quantity else name
    return None


def _is_prose(column: pd.Series) -> bool:
    """Rather than categories, names or codes."""
    some = [*map(str, cells.first(column.iloc[:: 1 + len(column) // 1000], 1000))]
    is_long = fmean(len(text.split()) > 2 or len(text.encode()) > 24 for text in some) > 0.5
    return is_long and len({*some}) > min(FEW, len(some) / 4) and cells.dates(column) is None


def _identifies(column: pd.Series, is_sorted: bool) -> bool:
    """In a table sorted by its classes, a count from any number tells them."""
    if _IDENTIFIER.search(column.name) and pd.Index(column).is_unique:
        return True
    if not ((is_named := _COUNTER.search(column.name)) or len(column) >= FEW):
        return False
    if not all(str(cell).removesuffix(".0").isdigit() for cell in column.array[:FEW]):
        return False
    if not is_named and float(column.array[FEW - 1]) - float(column.array[0]) != FEW - 1:
        return False
    values = pd.to_numeric(column, errors="coerce").astype(float)
    if is_named:
        return values.max() - values.min() < 1.25 * len(values) and values.is_unique
    return (is_sorted or values.iloc[0] in (0, 1)) and bool((np.diff(values) == 1).all())


class _Label:
    def __init__(self, label: pd.Series) -> None:
        if cells.holds_objects(label):
            raise ValueError(f"{label.name!r} holds lists. Give each label a column of its own.")
        self.label, self.words = label, {*labels.words_in(label.name), "label", "target", "class"}
        self.codes, values = pd.factorize(label)
        self.count = len(values)
        self.has_classes = 1 < self.count <= min(len(label) / 2, len(label) - 10)
        self.is_sorted = self.has_classes and np.count_nonzero(np.diff(self.codes)) < self.count

    def leaks(self, table: pd.DataFrame) -> list[str]:
        """The columns that are the label again, in other words or other numbers."""
        related = {name for name in table if name == "y" or self.words & {*labels.words_in(name)}}
        found = []
        if self.count > FEW:
            first = str(self.label.iloc[0]).removesuffix(".0")
            alike = {
                n for n, cell in table.iloc[0].items() if str(cell).removesuffix(".0") == first
            }
            found += [name for name in related | alike if self._ranks_alike(table[name])]
        if self.has_classes:
            suspects = {*related, *filter(labels.is_code, table), *self._changing_with(table)}
            found += [name for name in suspects if self._is_told_by(table[name], name in related)]
        return sorted({*found})

    def _changing_with(self, table: pd.DataFrame) -> pd.Index:
        """A look at a few pairs of rows, which spares most columns of a wide table a closer one."""
        order = np.argsort(self.codes, kind="stable")
        some = np.linspace(0, len(order) - 2, 30).astype(int)
        rows = order[[some, some + 1, (some + len(order) // 2) % len(order)],]
        seen = table.iloc[rows.ravel()].astype(object).to_numpy(na_value=None)
        one, *others = np.split(seen, 3)
        differ = np.concatenate([one != other for other in others])
        agree = differ == (self.codes[rows[0]] != self.codes[rows[1:]]).reshape(-1, 1)
        return table.columns[agree.mean(0) >= 0.75]

    def _is_told_by(self, column: pd.Series, is_related: bool) -> bool:
        codes, values = pd.factorize(column)
        are_whole = all(str(value).lstrip("-").removesuffix(".0").isdigit() for value in values)
        if cells.is_numeric(column) and not (are_whole or is_related):
            return False  # A measurement, and no code.
        given = (codes >= 0) & (self.codes >= 0)
        ours, theirs = self.codes[given], codes[given]
        if len(ours) < max(len(np.unique(theirs)) * 2, len(codes) / 2):
            return False
        tells = _explained(ours, theirs)
        # A name like the label's makes finer or coarser classes, or a few slips, a leak too.
        if is_related:
            return max(tells, _explained(theirs, ours)) >= 0.9
        return tells >= 0.98 and (labels.is_code(column.name) or _explained(theirs, ours) >= 0.98)

    def _ranks_alike(self, column: pd.Series) -> bool:
        both = pd.concat([column, self.label], axis=1).apply(pd.to_numeric, errors="coerce")
        return bool(abs(both.corr("spearman").iloc[0, 1]) > 0.9999)


def _explained(codes: np.ndarray, by: np.ndarray) -> float:
    """Goodman and Kruskal's λ: the share of errors in guessing `codes` that `by` prevents."""
    pairs, counts = np.unique(by * (width := codes.max() + 1) + codes, return_counts=True)
    right = np.zeros(by.max() + 1, int)
    np.maximum.at(right, pairs // width, counts)
    blind = np.bincount(codes).max()
    return float((right.sum() - blind) / max(len(codes) - blind, 1))
