"""Find the positions in what a layer puts out for sequences, so that padding counts nowhere."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from analysis.probing.nested import mapped
from analysis.probing.padding import cut

Record = Callable[[Any], Mapping[str, Tensor]]


class Stretch(NamedTuple):
    """An axis of positions. A sequence of `length` gives `size`, and each `stride` `gain` more."""

    length: int
    size: int
    stride: int = 1
    gain: int = 1
    is_decoded: bool = False

    def at(self, length: Any) -> Any:
        return self.size + self.gain * ((length - self.length) // self.stride)


class Positions:
    """`record` runs the model, and gives tensors that each have the examples on the first axis.

    Sizes alone mislead when a sequence is as long as a layer is wide, so this runs one example at
    several lengths, and sees how the axes shrink. A model of fixed length is judged by its sizes.
    """

    def __init__(self, record: Record, model: nn.Module, inputs: Any, real: Tensor) -> None:
        self._record, self._model = record, model
        self.axes: dict[str, dict[int, Stretch]] = {}  # By label, with axes counted from the end.
        self._unclear: set[str] = set()
        if not self._follow(inputs, real, decoded=False):
            for label, x in record(mapped(lambda x: x[[0, -1]] if x.ndim else x, inputs)).items():
                self._judge_by_size(label, x, real.shape[1])
        if (decoded := getattr(real, "decoded", None)) is not None:
            self._follow(inputs, decoded, decoded=True)

    def real_entries(self, label: str, x: Tensor, real: Tensor) -> Tensor | None:
        """A mask that broadcasts against x, or None if the layer has no positions."""
        if label in self._unclear and not real.all():
            raise _untold(label)
        found = None
        for axis, stretch in self.axes.get(label, {}).items():
            along = _mask_for(stretch, real).to(x.device)
            if (stretch.stride, stretch.gain) != (1, 1) or stretch.size != stretch.length:
                start = along.byte().argmax(1, keepdim=True)
                is_cropped = stretch.stride == stretch.gain and stretch.size < stretch.length
                if not is_cropped and start.any():  # Padding on the left shifts the windows.
                    raise _untold(label)
                places = torch.arange(x.shape[axis], device=x.device) - start
                along = (places >= 0) & (places < stretch.at(along.sum(1, keepdim=True)))
            shape = [len(x), *[1] * (x.ndim - 1)]
            shape[axis] = x.shape[axis]
            along = along[:, : x.shape[axis]].reshape(shape)
            found = along if found is None else found & along
        return found

    def blanked(self, label: str, x: Tensor, real: Tensor) -> Tensor:
        """As rows, with NaN at the padding for `filled`. Any NaN of its own becomes infinite."""
        for axis, stretch in self.axes.get(label, {}).items():
            missing = stretch.at(_mask_for(stretch, real).shape[1]) - x.shape[axis]
            if missing > 0:  # A packed sequence.
                x = nn.functional.pad(x, (0, 0) * (-1 - axis) + (0, missing))
        if (entries := self.real_entries(label, x, real)) is None:
            return _without_nan(x).reshape(len(x), -1)
        return _without_nan(x).where(entries, torch.nan).reshape(len(x), -1)

    def _follow(self, inputs: Any, real: Tensor, *, decoded: bool) -> bool:
        """Note the axes that shrink with the longest example. False if it cannot be shortened."""
        row = int(real.sum(1).argmax())
        two = mapped(lambda x: x[[row, row]] if x.ndim else x, inputs)
        places = real[row].nonzero()[:, 0].tolist() or [0]
        length = places[-1] + 1 - places[0]
        shapes: dict[int, dict[str, torch.Size]] = {}

        def runs_at(n: int) -> bool:
            kept = [*range(places[0], places[0] + n - 1), places[-1]]  # BART needs its end token.
            with suppress(Exception):  # Models refuse a length in many ways.
                seen = self._record(cut(self._model, two, real.shape[1], kept, decoded=decoded))
                shapes[n] = {label: x.shape for label, x in seen.items()}
            return n in shapes

        shorter = [n for n in (length // 2, length - 4, length - 1) if n > 0]
        if not runs_at(length) or not any(map(runs_at, shorter)):
            return False
        short = min(shapes)
        for label, shape in shapes[length].items():
            for axis in range(1 - len(shape), 0):
                change = shape[axis] - shapes[short].get(label, shape)[axis]
                stretch: Stretch | None = Stretch(length, shape[axis])
                if change and change != length - short:
                    tried = (n for n in range(length, 0, -1) if n in shapes or runs_at(n))
                    stretch = _strided((n, shapes[n][label][axis]) for n in tried)
                if stretch is None:
                    self._unclear.add(label)
                elif change:
                    self.axes.setdefault(label, {})[axis] = stretch._replace(is_decoded=decoded)
        return True

    def _judge_by_size(self, label: str, x: Tensor, size: int) -> None:
        axes = [axis for axis in range(1 - x.ndim, 0) if x.shape[axis] == size]
        if axes and x.squeeze(1).ndim > 2:
            self.axes[label] = {axes[0]: Stretch(size, size)}
            if len(axes) > 1:
                self._unclear.add(label)


def _strided(falling: Iterable[tuple[int, int]]) -> Stretch | None:
    """From an axis's size at ever shorter lengths, if those fall in even steps."""
    sizes: dict[int, int] = {}
    shortest: dict[int, int] = {}  # The shortest length that gives each size.
    for length, size in falling:
        sizes[length], shortest[size] = size, length
        if len(shortest) > 3:
            break
    (size, length), (smaller, shorter), *_ = shortest.items()
    found = Stretch(length, size, length - shorter, size - smaller)
    return found if all(found.at(n) == sizes[n] for n in sizes) else None


def _mask_for(stretch: Stretch, real: Tensor) -> Tensor:
    return vars(real)["decoded"] if stretch.is_decoded else real


def _untold(label: str) -> ValueError:
    return ValueError(
        f"It cannot be told which entries of layer {label!r} are padding. Give sequences without "
        "padding, or pad on the right and to another length, or leave that layer out."
    )


def filled(rows: Tensor, n_fit: int | None = None) -> Tensor:
    """Blank entries get their column's mean over the first rows, and so add nothing once centred.

    Zeros would not do: they make any two layers alike, by telling both the examples' lengths.
    """
    known = ~rows.isnan()
    means = rows.where(known, 0)[:n_fit].sum(0) / known[:n_fit].sum(0).clamp_min(1)
    return rows.where(known, means)


def _without_nan(x: Tensor) -> Tensor:
    return x.nan_to_num(torch.inf, torch.inf, -torch.inf) if x.is_floating_point() else x.float()
