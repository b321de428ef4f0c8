"""Find the positions in what a layer puts out for sequences, so that padding counts nowhere."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from analysis.probing.nested import mapped
from analysis.probing.padding import cut

Record = Callable[[Any], Mapping[str, Tensor]]


class Positions:
    """`record` runs the model, and gives tensors that each have the examples on the first axis.

    Sizes alone mislead when a sequence is as long as a layer is wide, so this runs one example at
    two lengths, and sees which axes shrink. A model of fixed length is judged by its sizes.
    """

    def __init__(self, record: Record, model: nn.Module, inputs: Any, real: Tensor) -> None:
        row, size = int(real.sum(1).argmax()), real.shape[1]
        two = mapped(lambda x: x[[row, row]] if x.ndim else x, inputs)
        places = real[row].nonzero()[:, 0].tolist() or [0]
        start, length = places[0], places[-1] + 1 - places[0]
        # By label: each axis, counted from the end, and how much longer it is than the sequence.
        self.axes: dict[str, dict[int, int]] = {}
        self.is_certain = False
        for fewer in [fewer for fewer in (4, 1) if fewer < length]:
            with suppress(Exception):  # Models refuse a length in many ways.
                long, short = (
                    record(cut(model, two, size, slice(start, start + n)))
                    for n in (length, length - fewer)
                )
                shrinking = {label: _shrinking(x, short[label]) for label, x in long.items()}
                self.is_certain = True
                break
        if not self.is_certain:
            self.axes = {label: _sized(x, size) for label, x in record(two).items()}
            return
        for label, changes in shrinking.items():
            along = [axis for axis, change in changes.items() if change == fewer]
            self.axes[label] = {axis: long[label].shape[axis] - length for axis in along}
        if unclear := [label for label, c in shrinking.items() if len(c) > len(self.axes[label])]:
            warnings.warn(
                f"Layer {unclear[0]!r} pools or strides along the sequence, so its padding cannot "
                "be told, and counts. Leave such layers out, or give sequences of one length.",
                stacklevel=2,
            )

    def real_entries(self, label: str, x: Tensor, real: Tensor) -> Tensor | None:
        """A mask that broadcasts against x, or None if the layer has no positions."""
        found = None
        for axis, longer in self.axes.get(label, {}).items():
            along = real.to(x.device)
            if longer:  # As after a class token, or a convolution without padding of its own.
                places = torch.arange(x.shape[axis], device=x.device)
                start = along.byte().argmax(1, keepdim=True)
                along = (start <= places) & (places < start + along.sum(1, keepdim=True) + longer)
            shape = [len(x), *[1] * (x.ndim - 1)]
            shape[axis] = x.shape[axis]
            along = along[:, : x.shape[axis]].reshape(shape)
            found = along if found is None else found & along
        return found

    def blanked(self, label: str, x: Tensor, real: Tensor) -> Tensor:
        """As rows, with NaN at the padding for `filled`. Any NaN of its own becomes infinite."""
        for axis, longer in self.axes.get(label, {}).items():
            if (missing := real.shape[1] + longer - x.shape[axis]) > 0:  # A packed sequence.
                x = nn.functional.pad(x, (0, 0) * (-1 - axis) + (0, missing))
        if (entries := self.real_entries(label, x, real)) is None:
            return _without_nan(x).reshape(len(x), -1)
        return _without_nan(x).where(entries, torch.nan).reshape(len(x), -1)


def filled(rows: Tensor, n_fit: int | None = None) -> Tensor:
    """Blank entries get their column's mean over the first rows, and so add nothing once centred.

    Zeros would not do: they make any two layers alike, by telling both the examples' lengths.
    """
    known = ~rows.isnan()
    means = rows.where(known, 0)[:n_fit].sum(0) / known[:n_fit].sum(0).clamp_min(1)
    return rows.where(known, means)


def _without_nan(x: Tensor) -> Tensor:
    return x.nan_to_num(torch.inf, torch.inf, -torch.inf) if x.is_floating_point() else x.float()


def _shrinking(long: Tensor, short: Tensor) -> dict[int, int]:
    changes = {axis: long.shape[axis] - short.shape[axis] for axis in range(1 - long.ndim, 0)}
    return {axis: change for axis, change in changes.items() if change}


def _sized(x: Tensor, size: int) -> dict[int, int]:
    axes = [axis for axis in range(1 - x.ndim, 0) if x.shape[axis] == size]
    return dict.fromkeys(axes[:1], 0) if x.squeeze(1).ndim > 2 else {}
