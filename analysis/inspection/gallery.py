"""Examples as a reader sees them: a `picture`, a `curve`, or the `words` of a text or a row."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from analysis.data.containers import spelt_row
from analysis.inspection.scanning import Scan
from analysis.inspection.subject import Subject, small
from analysis.models.normalisation import RAW

PAGE = 12  # Examples.

_THUMBNAIL = 64  # Pixels.
_MOST_CHANNELS, _MOST_STEPS = 3, 256  # That are drawn of a series.
_MOST_CURVES = 12  # With more channels it is drawn as a picture, which it may well be.


def depicted(subject: Subject, x: Tensor, first: Sequence[int] = ()) -> xr.Dataset:
    """Inputs as they were fed, along `shown`. Of a table or a series, these columns go `first`."""
    if subject.data.vocabulary:
        return xr.Dataset({"words": ("shown", [subject.spelt(text) for text in x.tolist()])})
    x = x.float() if subject.scale == RAW else subject.scale.undo(x)
    order = [*dict.fromkeys([*first, *range(x.shape[1])])]
    side = math.isqrt(x.shape[1])
    if x.ndim == 2 and not subject.is_table and side**2 == x.shape[1]:
        x = x.reshape(-1, 1, side, side)
    elif x.ndim == 3 and x.shape[1] > _MOST_CURVES:
        x = x[:, None]
    if x.ndim == 2:
        names = [subject.columns[i] for i in order]
        return xr.Dataset({"words": ("shown", [spelt_row(names, row) for row in x[:, order]])})
    if x.ndim != 4:
        curves = x.flatten(2)[:, order[:_MOST_CHANNELS], :: 1 + x[0, 0].numel() // _MOST_STEPS]
        return xr.Dataset({"curve": (("shown", "channel", "time"), curves.numpy())})
    x = small(x, _THUMBNAIL)
    if x.min() < -0.5 or x.max() > 1.5:  # It was normalised in a way that we cannot undo.
        low, high = x.amin((0, 2, 3), keepdim=True), x.amax((0, 2, 3), keepdim=True)
        x = (x - low) / (high - low).clamp_min(1e-12)
    pixels = (255 * x.clamp(0, 1)).round().byte().movedim(1, -1).numpy()
    return xr.Dataset({"picture": (("shown", "row", "column", "channel"), pixels)})


def captioned(found: xr.Dataset, title: str, captions: Sequence[str]) -> xr.Dataset:
    """Examples with the same title stand on one `shelf`."""
    return found.assign(shelf=("shown", [title] * len(captions)), caption=("shown", [*captions]))


def shelf(
    subject: Subject, scan: Scan, rows: Tensor, title: str, remarks: Sequence[str] = ()
) -> xr.Dataset:
    """These rows of the scan, each with its label, a remark and its place in the source."""
    examples, origins = scan.examples[rows.tolist()], scan.origins.iloc[rows.tolist()]
    places = [source or f"{scan.split} row {row}" for row, source in origins.items()]
    lines = [subject.named(examples.y), *([remarks] if remarks else []), places]
    captions = ["\n".join(own) for own in zip(*lines, strict=True)]
    return captioned(depicted(subject, subject.feed(examples)), title, captions)


def joined(shelves: Sequence[xr.Dataset]) -> xr.Dataset:
    return xr.concat(shelves, "shown") if shelves else xr.Dataset()


def names_along(values: xr.DataArray, axis: object) -> np.ndarray:
    """Those for a reader, where a reading has them beside its own."""
    return values.coords.get(f"{axis}_name", values[axis]).values


def highest(values: Tensor, n: int, among: Tensor | None = None) -> Tensor:
    """The rows of the `n` highest values, in order."""
    order = torch.argsort(values, descending=True, stable=True)
    return (order if among is None else order[among[order]])[:n]


def on(found: xr.Dataset, titles: Sequence[str], n: int, start: int = 0) -> xr.Dataset:
    """Only `n` of the examples on each of these shelves."""
    places = [np.flatnonzero(found.shelf == title)[start : start + n] for title in titles]
    names = [name for name, values in found.items() if "shown" in values.dims]
    return found[names].isel(shown=np.concatenate(places)).drop_attrs()
