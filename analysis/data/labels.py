"""Decide between classes and a regression, and which examples are held out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from analysis.data import cells
from analysis.data.containers import Data, Request, Split, class_lists, listed
from analysis.probing import UNSCORED

TEST_SHARE = 0.2
FEW = 20  # Up to this many different values may always be classes or categories.

# What the last word in a column's name says about its whole numbers.
_CODES = {"id", "uuid", "guid", "zip", "zipcode", "postcode", "plz", "sku"}
_CLASSES = {"class", "classid", "category", "type", "species", "cluster", "group"}
_AMOUNTS = {"price", "cost", "salary", "income", "amount", "total", "rent", "wage", "sales"}
_AMOUNTS |= {"age", "year", "years", "days", "count", "counts", "quantity", "duration"}
_ANY_LABEL = {"label", "labels", "target", "y"}

_TRAIN = ("train", "training")
_TEST = ("val", "valid", "validation", "test", "testing", "dev", "eval")  # ImageNet's test is bare.
_AFTER_SPLIT = r"[-_ ]?(set|data|dataset|images|imgs|split|\d+)?"


@dataclass(frozen=True)
class Labels:
    """`y` lists the training examples first, and `order` is their rows in the source."""

    y: np.ndarray
    classes: list[Any]
    targets: list[str] | None
    order: np.ndarray
    n_train: int
    has_test_split: bool = True
    sources: np.ndarray | None = None  # Each example's file or line, in the source's order.

    def with_inputs(self, x: np.ndarray, **fields: Any) -> Data:
        """`x` is in `order`. The splits are views of it, so that it is held once."""
        return self.divided(Split(torch.from_numpy(x), torch.from_numpy(self.y)), **fields)

    def divided(self, examples: Any, **fields: Any) -> Data:
        """Of a Split or a stream that is in `order`. `load` gives the data its name."""
        fields |= {"targets": self.targets, "has_test_split": self.has_test_split}
        names = pd.Series("" if self.sources is None else self.sources, range(len(self.y)))
        train, test = names.iloc[self.order[: self.n_train]], names.iloc[self.order[self.n_train :]]
        if self.has_test_split:
            test = test.reset_index(drop=True)
        fields["origins"] = {"train": train if len(train) else test, "test": test}
        return Data("", self.classes, examples[: self.n_train], examples[self.n_train :], **fields)


def absent(request: Request, count: int, n_train: int | None = None) -> Labels:
    """For examples without labels, which only a source read `like` another may have."""
    assert request.like
    known = request.like.test.y[:0].numpy(force=True)
    y = np.full((count, *known.shape[1:]), UNSCORED, known.dtype)
    request.note("It has no labels.")
    return Labels(y, request.like.classes, request.like.targets, np.arange(count), n_train or 0)


def known_classes(request: Request, count: int) -> list[list[str]]:
    """The classes of `like` for each of so many labels; without it, none."""
    lists = request.like and class_lists(request.like)
    if lists and len(lists) != count:
        raise ValueError(f"it has {count} label(s). Give {len(lists)}, as the known data has.")
    return lists or [[]] * count


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def is_code(name: str) -> bool:
    """Whether the name says that its numbers only name things."""
    *before, last = ["", *words_in(name)]
    return last in _CODES or (last == "code" and before[-1] != "of")


def most_classes(name: str) -> int:
    """Up to this many different numbers in a label are classes, whatever they are."""
    return 5 if _AMOUNTS & {*words_in(name)[-1:]} else FEW


def are_quantities(request: Request, name: str, y: np.ndarray) -> bool:
    """Whether numbers are a regression's target rather than classes. What is unclear is refused."""
    if request.task:
        return request.task == "regression"
    values, counts = np.unique(y, return_counts=True)
    if len(values) <= most_classes(name):
        return False
    words = words_in(name)
    if (values != values.round()).any():
        found = True
    elif is_code(name) or _CLASSES & {*words[-1:]}:
        found = False
    elif _AMOUNTS & {*words} or (len(values) > 100 and np.ptp(values * 1.0) > 10 * len(values)):
        found = True
    elif _ANY_LABEL & {*words} and _number_classes(values, counts):
        found = False
    elif len(values) > max(y.size / 2, 2 * FEW):
        found = True
    else:
        raise ValueError(
            f"{name!r} has {len(values):,} different whole numbers from {values[0]:.0f} to "
            f"{values[-1]:.0f}, which may be quantities or classes. Pass task='regression' or "
            "task='classes'."
        )
    task = "the target of a regression" if found else "classes"
    request.note(f"The {len(values):,} different numbers in {name!r} are read as {task}.")
    return found


def _number_classes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether they run from 0 or 1, with no more gaps than a sample leaves and no thin tail."""
    if values[0] < 0 or counts.mean() > 20 * counts.min():
        return False
    size = float(values[-1]) + 1
    each = counts.sum() / size
    unused = size * np.exp(-each)  # By chance, among so many equally common classes.
    return bool(values[0] <= 1 + 7 / each and size - len(values) <= 1 + unused + 3 * unused**0.5)


def of_targets(request: Request, y: np.ndarray, names: list[str], n_train: int | None) -> Labels:
    """`y` is (example, target). Without `n_train`, the examples are split here."""
    if not (finite := np.abs(y) <= np.finfo(np.float32).max).all():
        raise ValueError(f"target {np.argwhere(~finite)[0, 0]} is not finite. Drop that example.")
    if request.like:
        if len(names) != request.like.outputs:
            raise ValueError(f"it needs the targets {listed(request.like.targets or [])}.")
        names = request.like.targets or names
    elif (flat := y.min(0) == y.max(0)).any():
        raise ValueError(f"the target {names[flat.argmax()]!r} never varies. Name another.")
    order, n_train, is_own = _split(request, np.zeros(len(y), np.int8), n_train)
    y = y.astype(np.float32)[order]
    return Labels(y[:, 0] if len(names) == 1 else y, [], names, order, n_train, is_own)


def of_classes(
    request: Request, columns: Sequence[tuple[np.ndarray, list[str]]], n_train: int | None
) -> Labels:
    """Each column is its class numbers, and the names of its classes."""
    if request.task == "regression":
        raise ValueError("the labels are names, and a regression needs numbers. Leave out `task`.")
    if request.like:
        pairs = zip(columns, known_classes(request, len(columns)), strict=True)
        columns = [(_renumbered(*column, known), known) for column, known in pairs]
    order, n_train, is_own = _split(request, columns[0][0], n_train)
    y = np.stack([codes[order] for codes, _ in columns], axis=1, dtype=np.int64)
    for codes, (_, names) in zip(y.T, columns, strict=True):
        if len(names) < 2:
            raise ValueError(f"every label is {names[0]!r}. Give at least two classes.")
        if not request.like and (unlearnt := _lacking(codes[:n_train], names)):
            request.warn(f"Only the test split has the classes {unlearnt}.")
        if untested := _lacking(codes[n_train:], names):
            request.note(f"The test split lacks the classes {untested}.")
    classes = [names for _, names in columns]
    if len(classes) == 1:
        return Labels(y[:, 0], classes[0], None, order, n_train, is_own)
    return Labels(y, classes, None, order, n_train, is_own)


def _lacking(codes: np.ndarray, names: list[str]) -> str:
    return listed(names[i] for i in np.flatnonzero(np.bincount(codes, minlength=len(names)) == 0))


def _renumbered(codes: np.ndarray, names: list[str], known: list[str]) -> np.ndarray:
    places = cells.places(names, known)
    if strangers := [names[i] for i in np.unique(codes) if places[i] < 0]:
        raise ValueError(
            f"it has the class {listed(strangers)}, and the known data has only {listed(known)}. "
            "Rename it, or leave its examples out."
        )
    return places[codes]


def of_arrays(
    request: Request,
    arrays: Sequence[np.ndarray],
    n_train: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Labels:
    """One array for each label, with the training examples first."""
    names = request.labels if len(request.labels) == len(arrays) else ["y"] * len(arrays)
    if class_names is not None:
        request.terms.class_names = [*class_names]
    named = list(zip(names, arrays, strict=True))
    are_numbers = all(y.dtype.kind in "biuf" for y in arrays)
    are_named = class_names is not None and not request.task
    if are_numbers and not are_named and all(are_quantities(request, *pair) for pair in named):
        y = np.column_stack([y.reshape(len(y), -1) for y in arrays])
        if len(names) < y.shape[1]:
            names = [f"{names[0]} {i}" for i in range(y.shape[1])]
        return of_targets(request, y, names, n_train)
    return of_classes(request, [_numbered(y, request.terms.class_names) for y in arrays], n_train)


def _numbered(y: np.ndarray, names: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # One-hot.
    regress = "or pass task='regression'."
    if y.size != len(y):
        raise ValueError(f"the labels have shape {y.shape}. Give one class each, {regress}")
    y = y.ravel()
    if y.dtype.kind == "f":
        if (broken := np.flatnonzero(~np.isfinite(y) | (y != y.round()))).size:
            raise ValueError(
                f"label {broken[0]} is {y[broken[0]]}. Give whole numbers or names, {regress}"
            )
        y = y.astype(np.int64)
    values, codes = np.unique(y, return_inverse=True)
    if names is None or y.dtype.kind not in "iu":
        return codes, values.astype(str).tolist()
    if values[0] < 0 or values[-1] >= len(names):
        raise ValueError(f"{len(names)} class names cannot serve labels {values[0]}..{values[-1]}.")
    return codes, [str(names[value]) for value in values]


def split_names(names: list[str]) -> list[str]:
    """That of the training split and, if there is one, of the test split; or neither."""

    def first(words: tuple[str, ...], before: str) -> list[str]:
        forms = [before + word + after for after in ("", _AFTER_SPLIT) for word in words]
        return [name for form in forms for name in names if re.fullmatch(form, name.lower())][:1]

    if train := first(_TRAIN, ""):
        return train + first(_TEST, "")
    for name in names:  # As in seg_train and seg_test, but not in freight_train and blood_test.
        before = re.escape(name.lower().partition("train")[0])
        if len(both := first(_TRAIN, before) + first(_TEST, before)) == 2:
            return both
    return []


def _split(request: Request, y: np.ndarray, n_train: int | None) -> tuple[np.ndarray, int, bool]:
    """The order of the rows, how many are for training, and whether the source said so."""
    if n_train is not None or request.like:
        return np.arange(len(y)), n_train or 0, True
    if not (is_test := held_out(y)).any():
        raise ValueError("no class has two examples, so none is left to test on. Add more.")
    request.note("The source has no test split, so a fixed fifth of it is held out.")
    return np.argsort(is_test, kind="stable"), len(y) - int(is_test.sum()), False


def held_out(y: np.ndarray) -> np.ndarray:
    """A fixed fifth of each class. NumPy promises that RandomState's stream never changes."""
    chosen = np.zeros(len(y), bool)
    order = np.random.RandomState(0).permutation(len(y))
    by_class = order[np.argsort(y.astype(np.min_scalar_type(y.max()))[order], kind="stable")]
    for rows in np.split(by_class, np.bincount(y).cumsum()[:-1]):
        chosen[rows[: min(max(round(TEST_SHARE * len(rows)), 1), len(rows) - 1)]] = True
    return chosen
