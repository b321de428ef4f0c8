"""Bring raw input and label arrays into the one form that the notebooks use."""

from collections.abc import Sequence

import numpy as np

from analysis.data import labels
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data

Range = tuple[float, float]

SERIES_LAYOUTS = ["channels_first", "channels_last"]

_SCALES_APART = 20  # The ratio of two spans of values beyond which they are not on one scale.
_AT_ONCE = 2**18  # Numbers converted in one step.


def from_arrays(
    request: Request,
    inputs: Sequence[np.ndarray],
    label_arrays: Sequence[Sequence[np.ndarray]],
    class_names: Sequence[str] | None = None,
) -> Data:
    """`inputs`, and each of `label_arrays`, is [train, test], or one array that is to be split."""
    shapes = [x.shape for x in inputs]
    if any(not 2 <= x.ndim <= 4 or not x.size for x in inputs):
        raise ValueError(
            f"the inputs have shape {shapes}. Give rows (N, D) or images (N, H, W[, C])."
        )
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
    if request.like and inputs[0].shape[1:] != request.like.shape:
        raise ValueError(
            f"its examples have shape {inputs[0].shape[1:]}, and those of {request.like.name} "
            f"{request.like.shape}. Save both alike."
        )
    if len(inputs) == 2 and not request.like:
        _check_scales(
            *(x[:: 1 + len(x) // 64] / white for x, white in zip(inputs, whites, strict=True))
        )
    x = np.empty((len(found.order), *inputs[0].shape[1:]), np.float32)
    step, done, gaps = 1 + _AT_ONCE // x[0].size, 0, 0
    for part, white in zip(inputs, whites, strict=True):
        for start in range(0, len(part), step):
            slots = slice(done + start, done + min(start + step, len(part)))
            rows, block = found.order[slots], x[slots]
            block[:] = part[rows - done]
            if not (finite := np.isfinite(block)).all():
                if request.missing == "refuse" or np.isinf(block).any():
                    raise ValueError(
                        f"input {np.isfinite(part).reshape(len(part), -1).all(1).argmin() + done} "
                        "(training rows first) has NaN or infinity. Correct it, or to fill NaN "
                        "pass missing='impute'."
                    )
                gaps += int((~finite).sum())
            block /= white
        done += len(part)
    if gaps:
        request.warn(
            f"{gaps:,} NaNs are filled with the training median of their column or channel."
        )
        known = request.like.train.x.numpy(force=True) if request.like else x[: found.n_train]
        for column, train in zip(x.swapaxes(0, 1), known.swapaxes(0, 1), strict=True):
            if np.isnan(train).all():
                raise ValueError("a column or channel has no value in training. Remove it.")
            column[np.isnan(column)] = np.nanmedian(train)
    return found.with_inputs(request.name, x)


def white_of(x: np.ndarray) -> int | None:
    """The value of white if these are pixels in a usual range."""
    if x.dtype == np.uint8:
        return 255
    low, high = _span(x)
    if low < 0:
        return None
    if high <= 1:
        return 1
    some = np.nan_to_num(x[:: 1 + len(x) // 64])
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
    known = np.divide(_span(inputs[0]), usual) if not like else _span(like.train[:1024].x.numpy())
    whites = []
    for x, white in zip(inputs, own, strict=True):
        if white == terms.white or not _are_apart(known, np.divide(_span(x), usual)):
            white = usual
        elif not (white and terms.white):
            raise ValueError(
                "some images span {:g} to {:g}, and the training images {:g} to {:g}. Save them "
                "on one scale.".format(*_span(x), *np.multiply(known, usual))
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
                "training inputs span about {:g} to {:g}, and test inputs {:g} to {:g}. Save them "
                "on one scale, or if the shift is meant, load the test inputs with `like`.".format(
                    *_span(train), *_span(test)
                )
            )


def _span(x: np.ndarray) -> np.ndarray:
    return np.array([np.nanmin(x), np.nanmax(x)], float)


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
