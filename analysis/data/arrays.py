"""Arrays of inputs and labels, named or not, in the one form that the notebooks use."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from analysis.data import labels
from analysis.data.containers import Data, Request, listed, reserve
from analysis.data.labels import Labels

NPZ_LAYOUT = (
    "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...), "
    "or with x and y alone to have it split."
)
SERIES_LAYOUTS = ["channels_first", "channels_last"]

_SCALES_APART = 20  # The ratio of two spans of values beyond which they are not on one scale.
_SYNONYMS = {"images": "x", "inputs": "x", "labels": "y", "targets": "y"}
_SYNONYMS |= {"training": "train", "testing": "test", "valid": "val", "validation": "val"}


def read_npz(request: Request, path: Path) -> Data:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .npz archive. {NPZ_LAYOUT}")
    with np.load(path, allow_pickle=False) as archive:
        reserve(sum(member.file_size for member in archive.zip.infolist()), f"Unpacking {path}")
        return from_named(request, archive)


def from_named(request: Request, archive: Mapping[str, np.ndarray]) -> Data:
    keys, used = {key: _normal(key) for key in archive}, set()

    def array(name: str) -> np.ndarray:
        found = [name] if name in keys else [key for key in keys if keys[key] == _normal(name)]
        if len(found) != 1:
            problem = "more than one" if found else "no"
            raise ValueError(f"there is {problem} array {name!r} among {[*keys]}. {NPZ_LAYOUT}")
        used.add(found[0])
        try:
            values = np.asarray(archive[found[0]])
            return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"array {found[0]!r} is damaged or holds Python objects, which are never "
                "unpickled. Save it as plain numbers or text, as with .astype(str)."
            ) from error

    names, present = request.labels or ["y"], {*keys.values()}
    if request.like and not any(key.startswith(_normal(names[0])) for key in present):
        names = []
    needed = ["x", *names[:1]]
    test = [s for s in ("_test", "_val") if all(_normal(n + s) in present for n in needed)][:1]
    suffixes = ["_train" if "x_train" in present else "", *test]
    if request.like and test and not {"x", "x_train"} & present:
        suffixes = test
    inputs = [array(f"x{suffix}") for suffix in suffixes]
    given = [[array(f"{name}{suffix}") for suffix in suffixes] for name in names]
    are_named = not request.labels and "classes" in present
    data = from_arrays(request, inputs, given, array("classes").tolist() if are_named else None)
    if test == ["_val"]:
        request.note("The validation arrays are the test split.")
    if unused := [key for key in keys if key not in used]:
        tell = request.warn if any(keys[key].startswith("x") for key in unused) else request.note
        tell(f"The arrays {listed(unused)} are not used.")
    return data


def _normal(key: str) -> str:
    """X_train, train_x and train_images all mean x_train."""
    words = [_SYNONYMS.get(word, word) for word in key.lower().split("_")]
    return "_".join(sorted(words, key=lambda word: word in ("train", "test", "val")))


def as_array(values: Any) -> np.ndarray:
    """Of a tensor, or of lists and arrays within each other, as Arrow gives them."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
        while array.dtype == object and array.size and np.ndim(array.flat[0]):
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError("the examples differ in shape. Resize or pad them.") from None
    if array.dtype != object:
        return array
    if len(gaps := np.argwhere(pd.isna(array))):
        raise ValueError(f"example {gaps[0, 0]} has a missing value. Drop it.")
    return np.array(array.tolist())


def from_arrays(
    request: Request,
    inputs: Sequence[np.ndarray],
    label_arrays: Sequence[Sequence[np.ndarray]],
    class_names: Sequence[str] | None = None,
) -> Data:
    """`inputs`, and each of `label_arrays`, is [train, test], or one array that is to be split."""
    shapes = [x.shape for x in inputs]
    if any(not 2 <= x.ndim <= 4 or not x.size for x in inputs):
        raise ValueError(f"the inputs have shape {shapes}. Give rows (N, D), series or images.")
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"training and test inputs have the shapes {shapes}. Make them alike.")
    for parts in label_arrays:
        for x, y in zip(inputs, parts, strict=True):
            if y.shape[:1] != x.shape[:1]:
                raise ValueError(f"{len(x)} inputs have labels of shape {y.shape}. Give one each.")
    n_train = len(inputs[0]) if len(inputs) == 2 else None
    if not label_arrays:
        return labelled(request, inputs, labels.absent(request, sum(map(len, inputs)), n_train))
    joined = [np.concatenate(parts) for parts in label_arrays]
    return labelled(request, inputs, labels.of_arrays(request, joined, n_train, class_names))


def labelled(request: Request, inputs: Sequence[np.ndarray], found: Labels) -> Data:
    if others := [x.dtype for x in inputs if x.dtype.kind not in "biuf"]:
        raise ValueError(f"the inputs are of type {others[0]}. Save them as numbers.")
    reserve(4 * sum(x.size for x in inputs), "Holding the inputs")
    whites = [1] * len(inputs)
    if request.series:
        inputs = [_as_series(request, x) for x in inputs]
    elif inputs[0].ndim > 2:
        whites = _whites(request, inputs)
        inputs = [_channels_first(request, x) for x in inputs]
    if len(inputs) == 2 and not request.like:
        _check_scales(_some(inputs[0]) / whites[0], _some(inputs[1]) / whites[1])
    x = np.empty((len(found.order), *inputs[0].shape[1:]), np.float32)
    start, places = 0, np.argsort(found.order)
    for part, white in zip(inputs, whites, strict=True):
        x[places[start : start + len(part)]] = part
        x[start : start + len(part)] /= white  # The order moves no example out of its part.
        start += len(part)
    if not np.isfinite([x.min(), x.max()]).all():
        _fill_gaps(request, x, found)
    return found.with_inputs(x)


def _fill_gaps(request: Request, x: np.ndarray, found: Labels) -> None:
    if not request.imputes or np.isinf(x).any():
        row = found.order[~np.isfinite(x).reshape(len(x), -1).all(1)].min()
        raise ValueError(
            f"input {row} (training rows first) has NaN or infinity. Correct it, or to fill NaN "
            "pass missing='impute'."
        )
    count = np.isnan(x).sum()
    request.warn(f"{count:,} NaNs are filled with the training median of their column or channel.")
    known = request.like.train.x.numpy(force=True) if request.like else x[: found.n_train]
    for column, train in zip(x.swapaxes(0, 1), known.swapaxes(0, 1), strict=True):
        if np.isnan(train).all():
            raise ValueError("a column or channel has no value in training. Remove it.")
        column[np.isnan(column)] = np.nanmedian(train)


def white_of(x: np.ndarray) -> int | None:
    """The value of white if these are pixels in a usual range."""
    if x.dtype == np.uint8:
        return 255
    low, high = _span(x)
    if low < 0:
        return None
    if high <= 1:
        return 1
    some = np.nan_to_num(_some(x))
    if 2 < high <= 255 and (high > 127 or (some == some.round()).all()):
        return 255
    return 65535 if x.dtype == np.uint16 else None


def _whites(request: Request, inputs: Sequence[np.ndarray]) -> list[int]:
    """What each split is divided by. The training split, or `like`, sets the scale."""
    own, like, terms = [*map(white_of, inputs)], request.like, request.terms
    if not like:
        terms.white = own[0]
        short, long = min(inputs[0].shape[1:]), max(inputs[0].shape[1:])
        if inputs[0].ndim == 3 and (long >= 4 * short or (long > short and not own[0])):
            raise ValueError(
                f"examples of shape {inputs[0].shape[1:]} may be series or grey images. Pass "
                "series=True, or give images an axis of channels, as with x[:, None]."
            )
    usual = terms.white or 1
    known = _span(like.train[:1024].x.numpy()) if like else _span(inputs[0]) / usual
    whites = []
    for x, white in zip(inputs, own, strict=True):
        if white == terms.white or not _are_apart(known, _span(x) / usual):
            white = usual
        elif not (white and terms.white):
            raise ValueError(
                f"some images span {_spelt(_span(x))}, and the training images "
                f"{_spelt(known * usual)}. Save them on one scale."
            )
        whites.append(white or 1)
    if max(whites) > 1:
        divisors = ", and those of the test split by ".join(map(str, dict.fromkeys(whites)))
        request.note(f"Pixels are divided by {divisors}.")
    elif not terms.white:
        request.note("The values are in no usual range of pixels, so they stay as they are.")
    return whites


def _check_scales(train: np.ndarray, test: np.ndarray) -> None:
    """An outlier widens a span, and leaves the typical value alone."""
    sizes = [np.abs(x[np.isfinite(x) & (x != 0)]) for x in (train, test)]
    if all(map(len, sizes)) and _are_apart(_span(train), _span(test)):
        small, large = sorted(map(np.median, sizes))
        if large > _SCALES_APART * small:
            raise ValueError(
                f"training inputs span about {_spelt(_span(train))}, and test inputs "
                f"{_spelt(_span(test))}. Save them on one scale, or if the shift is meant, load "
                "the test inputs with `like`."
            )


def _some(x: np.ndarray) -> np.ndarray:
    return x[:: 1 + len(x) // 64]


def _span(x: np.ndarray) -> np.ndarray:
    return np.array([np.nanmin(x), np.nanmax(x)], float)


def _spelt(span: np.ndarray) -> str:
    return f"{span[0]:g} to {span[1]:g}"


def _are_apart(span: np.ndarray, other: np.ndarray) -> bool:
    narrow, wide = sorted([np.ptp(span), np.ptp(other)])
    return bool(wide > _SCALES_APART * narrow)


def _as_series(request: Request, x: np.ndarray) -> np.ndarray:
    if x.ndim > 3:
        raise ValueError(f"the inputs have shape {x.shape}. Give series as (N, C, T).")
    if x.ndim == 2:
        return x[:, None]
    if request.series not in SERIES_LAYOUTS and x.shape[1] > x.shape[2]:
        raise ValueError(
            f"series of shape {x.shape} would have more channels than steps. Pass "
            "series='channels_last' for (N, T, C), or series='channels_first' for (N, C, T)."
        )
    return x.swapaxes(1, 2) if request.series == "channels_last" else x


def _channels_first(request: Request, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    _, first, middle, last = images.shape
    # Channels are the odd axis out of a square image, and otherwise the shorter end.
    is_last = first == middle != last or (middle != last and last < first)
    request.note(f"The channels are the {'last' if is_last else 'first'} axis of each image.")
    return images.transpose(0, 3, 1, 2) if is_last else images
