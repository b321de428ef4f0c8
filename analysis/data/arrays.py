"""Bring raw input and label arrays into the one form that the notebooks use."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from analysis.data.splits import Data, Split

TEST_SHARE = 0.2


def from_arrays(
    name: str,
    inputs: Sequence[np.ndarray],
    labels: Sequence[Sequence[np.ndarray]],
    class_names: Sequence[str] | None = None,
    *,
    tokens: bool = False,
    targets: list[str] | None = None,
    series: bool = False,
) -> Data:
    """`inputs`, and each entry of `labels`, is [train, test], or one array that is to be split."""
    try:
        _check_shapes(inputs, labels)
        x = np.concatenate(inputs) if tokens else _inputs(np.concatenate(inputs), series)
        if targets:
            return _regression(name, x, len(inputs[0]), labels, targets)
        columns = [_labels(np.concatenate(parts), class_names) for parts in labels]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    y = np.stack([codes for codes, _ in columns], axis=1)
    classes = [names for _, names in columns]
    everything = Split(torch.from_numpy(x), torch.from_numpy(y).squeeze(1))
    if len(inputs) == 2:
        train, test = everything[: len(inputs[0])], everything[len(inputs[0]) :]
    else:
        is_test = torch.from_numpy(held_out(y[:, 0]))
        train, test = everything[~is_test], everything[is_test]
    if not len(test):
        raise ValueError(
            f"{name}: no class has two examples, so none is left to test on. Add more."
        )
    return Data(name, classes if len(classes) > 1 else classes[0], train, test)


def are_quantities(y: np.ndarray) -> bool:
    return y.dtype.kind == "f" and bool((y % 1 > 0).any()) and len(np.unique(y)) > 20


def _regression(
    name: str, x: np.ndarray, n_train: int, labels: Sequence[Sequence[np.ndarray]], names: list[str]
) -> Data:
    y = np.column_stack([np.concatenate(parts) for parts in labels]).astype(np.float32)
    if not np.isfinite(y).all():
        raise ValueError("a target is NaN or infinite. Drop its example.")
    names = names if len(names) == y.shape[1] else [f"y {i}" for i in range(y.shape[1])]
    is_test = np.arange(len(x)) >= n_train if n_train < len(x) else held_out(np.zeros(len(x)))
    everything = Split(torch.from_numpy(x), torch.from_numpy(y).squeeze(1))
    return Data(name, [], everything[~is_test], everything[is_test], targets=names)


def _check_shapes(inputs: Sequence[np.ndarray], labels: Sequence[Sequence[np.ndarray]]) -> None:
    shapes = [x.shape for x in inputs]
    if any(not 2 <= x.ndim <= 4 or not x.size for x in inputs):
        raise ValueError(
            f"the inputs have shape {shapes}. Give rows (N, D) or images (N, H, W[, C])."
        )
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"training and test inputs have the shapes {shapes}. Make them alike.")
    if len({x.dtype.kind == "f" for x in inputs}) > 1 and inputs[0].ndim > 2:
        raise ValueError("one split holds integer pixels and the other floats. Save both alike.")
    for parts in labels:
        for x, y in zip(inputs, parts, strict=True):
            if y.shape[:1] != x.shape[:1]:
                raise ValueError(f"{len(x)} inputs have labels of shape {y.shape}. Give one each.")


def _inputs(x: np.ndarray, series: bool) -> np.ndarray:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"the inputs are of type {x.dtype}. Save them as numbers.")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise ValueError(f"input {row} (training rows first) has NaN or infinity. Fill or drop it.")
    if series:
        if x.ndim > 3:
            raise ValueError(f"the inputs have shape {x.shape}. Give series as (N, C, T).")
        return x.astype(np.float32).reshape(len(x), -1, x.shape[-1])
    return x.astype(np.float32) if x.ndim == 2 else _unit_range(_channels_first(x))


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    _, first, middle, last = images.shape
    # Channels are the odd axis out of a square image, and otherwise the shorter end.
    is_last = first == middle != last or (middle != last and last < first)
    return images.transpose(0, 3, 1, 2) if is_last else images


def _unit_range(images: np.ndarray) -> np.ndarray:
    low, high = float(images.min()), float(images.max())
    if images.dtype == np.uint8 or (low >= 0 and 2 < high <= 255):
        low, high = 0, 255
    elif low >= 0 and high <= 1:
        low, high = 0, 1
    elif images.dtype == np.uint16:
        low, high = 0, 65535
    else:
        warnings.warn(f"Pixels from {low:g} to {high:g} were mapped onto [0, 1].", stacklevel=2)
    scaled = images.astype(np.float32, order="C")
    scaled -= low
    scaled /= (high - low) or 1
    return scaled


def _labels(y: np.ndarray, names: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)  # One-hot.
    if y.size != len(y):
        raise ValueError(f"the labels have shape {y.shape}. Give one class for each example.")
    y = y.ravel()
    if y.dtype.kind == "f":
        if (broken := np.flatnonzero(~np.isfinite(y) | (y != y.round()))).size:
            raise ValueError(f"label {broken[0]} is {y[broken[0]]}. Give whole numbers or names.")
        y = y.astype(np.int64)
    values, codes = np.unique(y, return_inverse=True)
    if len(values) < 2:
        raise ValueError(f"every label is {values[0]}. Give at least two classes.")
    if names is None or y.dtype.kind not in "iu":
        return codes, values.astype(str).tolist()
    if values[0] < 0 or values[-1] >= len(names):
        raise ValueError(f"{len(names)} class names cannot serve labels {values[0]}..{values[-1]}.")
    return codes, [str(names[value]) for value in values]


def held_out(y: np.ndarray) -> np.ndarray:
    """A fixed fifth of each class. NumPy promises that RandomState's stream never changes."""
    chosen = np.zeros(len(y), bool)
    order = np.random.RandomState(0).permutation(len(y))
    for value in np.unique(y):
        rows = order[y[order] == value]
        chosen[rows[: min(max(round(TEST_SHARE * len(rows)), 1), len(rows) - 1)]] = True
    return chosen
