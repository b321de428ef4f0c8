"""Bring raw input and label arrays into the one form that the notebooks use."""

from collections.abc import Sequence

import numpy as np

from analysis.data import labels
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data

Range = tuple[float, float]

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
    joined = [np.concatenate(parts) for parts in label_arrays]
    return labelled(request, inputs, labels.of_arrays(request, joined, n_train, class_names))


def labelled(request: Request, inputs: Sequence[np.ndarray], found: Labels) -> Data:
    if others := [x.dtype for x in inputs if x.dtype.kind not in "biuf"]:
        raise ValueError(f"the inputs are of type {others[0]}. Save them as numbers.")
    reserve(4 * sum(x.size for x in inputs), "Holding the inputs")
    spans = [(float(np.nanmin(x)), float(np.nanmax(x))) for x in inputs]
    if request.series or inputs[0].ndim == 2:
        ranges = [(0.0, 1.0)] * len(inputs)
        inputs = [_as_series(request, x) for x in inputs] if request.series else inputs
    else:
        ranges = _pixel_ranges(request, inputs, spans)
        inputs = [_channels_first(x) for x in inputs]
    widths = [(b - a) / ((hi - lo) or 1) for (a, b), (lo, hi) in zip(spans, ranges, strict=True)]
    if max(widths) > 20 * min(widths):
        request.warn(
            "The training inputs span {:g} to {:g}, and the test inputs {:g} to {:g}. Check that "
            "they are on one scale.".format(*spans[0], *spans[1])
        )
    x = np.empty((len(found.order), *inputs[0].shape[1:]), np.float32)
    step, done, gaps = 1 + _AT_ONCE // x[0].size, 0, 0
    for part, (low, high) in zip(inputs, ranges, strict=True):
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
            block -= low
            block /= (high - low) or 1
        done += len(part)
    if gaps:
        request.warn(
            f"{gaps:,} NaNs are filled with the training median of their column or channel."
        )
        for column in x.swapaxes(0, 1):
            if np.isnan(train := column[: found.n_train]).all():
                raise ValueError("a column or channel has no value in training. Remove it.")
            column[np.isnan(column)] = np.nanmedian(train)
    return found.with_inputs(request.name, x)


def pixel_range(request: Request, low: float, high: float, dtype: np.dtype) -> Range:
    """The values that become 0 and 1."""
    if usual := _usual_range(low, high, dtype):
        return usual
    request.warn(f"Pixels from {low:g} to {high:g} were mapped onto [0, 1].")
    return low, high


def _usual_range(low: float, high: float, dtype: np.dtype) -> Range | None:
    if dtype == np.uint8 or (low >= 0 and 2 < high <= 255):
        return 0, 255
    if low >= 0 and high <= 1:
        return 0, 1
    return (0, 65535) if dtype == np.uint16 else None


def _pixel_ranges(
    request: Request, inputs: Sequence[np.ndarray], spans: list[Range]
) -> list[Range]:
    own = [_usual_range(*span, x.dtype) for span, x in zip(spans, inputs, strict=True)]
    sides = inputs[0].shape[1:]
    if len(sides) == 2 and (None in own or max(sides) >= 4 * min(sides)):
        request.warn(
            f"Inputs of shape {sides} are read as grey images. For series, pass series=True."
        )
    if len(own) == 2 and own[0] and own[1] and own[0] != own[1] and (0, 1) in own:
        request.warn(
            f"The splits are on different scales: training pixels were divided by {own[0][1]}, "
            f"and test pixels by {own[1][1]}."
        )
        return [own[0], own[1]]
    low, high = min(low for low, _ in spans), max(high for _, high in spans)
    return [pixel_range(request, low, high, np.result_type(*inputs))] * len(inputs)


def _as_series(request: Request, x: np.ndarray) -> np.ndarray:
    if x.ndim > 3:
        raise ValueError(f"the inputs have shape {x.shape}. Give series as (N, C, T).")
    if x.ndim == 3 and x.shape[1] > x.shape[2]:
        request.warn(
            f"The series are read as {x.shape[1]} channels of {x.shape[2]} steps. If they are "
            "(N, T, C), swap the last two axes."
        )
    return x if x.ndim == 3 else x[:, None]


def _channels_first(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[:, None]
    _, first, middle, last = images.shape
    # Channels are the odd axis out of a square image, and otherwise the shorter end.
    is_last = first == middle != last or (middle != last and last < first)
    return images.transpose(0, 3, 1, 2) if is_last else images
