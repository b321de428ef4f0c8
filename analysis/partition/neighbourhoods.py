"""Run a model on the vertices x ± r v around each example, and reduce each layer as it appears."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.nonlinearities import Nonlinearity
from analysis.progress import progress
from analysis.runtime import chunk_elements, gaussian, generator, keep_heap

DEFAULT_DIRECTIONS = 25
_READ_SIZE = 256

# Gives a row for each example. It gets a nonlinearity, its input as (example, vertex, *unit), and
# which of (example, *unit) are no padding, or None if the layer has no positions.
Summary = Callable[[Nonlinearity, Tensor, Tensor | None], Tensor]


class Neighbourhoods:
    """The vertices are x + r v for each direction, then x − r v for each, then x if `centre`."""

    def __init__(
        self, model: nn.Module, x: object, radius: float, directions: Any, seed: int, centre: bool
    ) -> None:
        self._radius, self._seed, self._centre = checks.real("radius", radius), seed, centre
        stream = (batch.inputs for batch in probing.batches(x, _READ_SIZE, model))
        first = probing.placed(next(stream), model)
        self._model = model
        self._stream = (probing.Batch(inputs, None) for inputs in chain([first], stream))
        self.frame = as_frame(directions, moving_part(first), seed)
        self._steps = self._steps_along(self.frame)
        self._drawn_steps = cache(self._draw_steps) if isinstance(directions, Real) else None
        self.settings = {"radius": self._radius, "directions": len(self.frame), "seed": seed}
        self.uncounted: set[str] = set()

        record = partial(nonlinearities.inputs_by_label, model, pools=False)
        self.axes = probing.example_axes(record, first)
        if not self.axes:
            known = ", ".join(sorted(nonlinearities.PIECEWISE_LINEAR | nonlinearities.SMOOTH))
            raise ValueError(
                "The model has no nonlinearity that bends at a known point, so there is nothing "
                f"to count (tanh and sigmoid have none). These are recognised: {known}."
            )
        pair = record(probing.mapped(lambda tensor: tensor[[0, -1]], first))
        widest = max(pair[label].numel() // 2 for label in self.axes)
        self._chunk = max(1, 2 * chunk_elements(self.frame.device) // (len(self._steps) * widest))
        self._calls = list(pair)  # These include any that ignore the input, and have no axis.
        self._shortcut = _Shortcut(model, first, self._steps) if isinstance(first, Tensor) else None

        def by_example(two: object) -> dict[str, Tensor]:
            seen = record(two)
            return {label: probing.by_example(seen[label], a, 2) for label, a in self.axes.items()}

        real = probing.real_positions(model, first)
        self._padding = None if real is None else probing.Positions(by_example, model, first, real)

    def summarise(
        self, summary: Summary, label: str, batch_size: int | None, extremes: bool = False
    ) -> Tensor:
        """(example, layer, ...). `extremes` says that it reads only each unit's least and most."""
        keep_heap()
        chunks = probing.batches(self._stream, self._chunk if batch_size is None else batch_size)
        return _gathered(self._rows(c.inputs, summary, extremes) for c in progress(chunks, label))

    def _rows(self, inputs: Any, summary: Summary, extremes: bool) -> Tensor:
        inputs = probing.placed(inputs, self._model)
        points = moving_part(inputs)
        if points.shape[1:] != self.frame.shape[1:]:
            raise ValueError("The examples differ in shape. Pad or resize them to one shape.")
        real = probing.real_positions(self._model, inputs) if self._padding else None
        if shortcut := self._shortcut:
            centres = shortcut.start(points).contiguous(memory_format=shortcut.layout)[:, None]
            model, vertices = shortcut.rest, (centres + shortcut.moves).flatten(0, 1)
        else:
            model, n_steps = self._model, len(self._steps)
            vertices = probing.mapped(lambda t: t.repeat_interleave(n_steps, dim=0), inputs)
            moving_part(vertices).unflatten(0, (-1, n_steps)).add_(self._steps_at(points, real))
        calls: list[str] = []
        rows: list[Tensor] = []

        def see(found: Nonlinearity) -> None:
            if not found.bends:
                self.uncounted.add(found.call.function)
                return
            is_first_step = found.input is vertices and not calls and not others
            calls.append(found.label)
            if found.label in self.axes:
                z = found.input.movedim(self.axes[found.label], 0)
                z, mask = z.unflatten(0, (len(points), len(self._steps), -1)), None
                if extremes and shortcut and is_first_step:  # Two vertices stand for all.
                    z = (centres + shortcut.reach)[:, :, None]
                if self._padding and real is not None:
                    mask = self._padding.real_entries(found.label, z[:, 0], real)
                rows.append(summary(found, z if mask is None else z.where(mask[:, None], 0), mask))

        with nonlinearities.watching(self._model, see) as others:
            probing.call(model, vertices)
        self.uncounted |= others & nonlinearities.WITHOUT_BENDS
        if calls != self._calls:
            raise ValueError("The model calls other layers for other inputs. Pass one fixed path.")
        return torch.stack(rows, dim=1)

    def _steps_at(self, points: Tensor, real: Tensor | None) -> Tensor:
        """Each example gets the directions that it would have without its padding."""
        if (entries := real_entries(points, real)) is None:
            return self._steps
        if self._drawn_steps is None:
            return self._steps * entries[:, None]
        steps = points.new_zeros(len(points), *self._steps.shape)
        for own, mask, size in zip(steps, entries, entries.flatten(1).sum(1).tolist(), strict=True):
            if size:
                own[:, mask] = self._drawn_steps(size)
        return steps

    def _draw_steps(self, size: int) -> Tensor:
        """An example with fewer entries than there are directions gets some of them twice."""
        frame = random_frame(min(len(self.frame), size), size, self._seed).to(self.frame.dtype)
        rows = [row % size for row in range(len(self.frame))]
        return self._steps_along(frame[rows].to(self.frame.device))

    def _steps_along(self, frame: Tensor) -> Tensor:
        centre = [torch.zeros_like(frame[:1])] if self._centre else []
        return self._radius * torch.cat([frame, -frame, *centre])


def usual_radius(model: nn.Module, x: object, *, at: str | None = None) -> float:
    """A tenth of the typical distance between the examples: a radius to start from."""
    drawn = probing.Batch(probing.sample(x, _READ_SIZE, model=model).inputs, None)
    with probing.borrowed(model) as model:
        model, moved = probing.at_layer(model, drawn, at)
        points = moving_part(inputs := next(moved).inputs)
    if (entries := real_entries(points, probing.real_positions(model, inputs))) is not None:
        points = probing.filled(points.where(entries, torch.nan))
    if not (spread := float(points.flatten(1).float().var(0, correction=0).sum())) > 0:
        raise ValueError("The examples are all alike or not finite, so give a radius yourself.")
    return 0.1 * (2 * spread) ** 0.5


def random_frame(count: int, size: int, seed: int = 0) -> Tensor:
    """`count` orthonormal rows of `size` entries. A seed's longer frames extend its shorter."""
    if checks.whole("directions", count) > checks.whole("size", size):
        raise ValueError(f"{size} inputs have no {count} orthogonal directions. Ask for fewer.")
    source = generator(seed, "frame")
    draws = torch.stack([gaussian(source, size) for _ in range(count)])
    return torch.linalg.qr(draws.double().T).Q.T


def as_frame(directions: ArrayLike, points: Tensor, seed: int) -> Tensor:
    """(direction, *input). One frame serves every point, and for one seed every checkpoint."""
    size = points[0].numel()
    if isinstance(directions, Real):
        count = checks.whole("directions", directions)
        frame = random_frame(min(count, size) if count == DEFAULT_DIRECTIONS else count, size, seed)
    else:
        frame = probing.as_tensor(directions, "directions").detach()
        if frame.ndim < 2 or not len(frame) or frame[0].numel() != size:
            raise ValueError(f"A frame must have shape (P, {size}), not {tuple(frame.shape)}.")
    return frame.to(points.dtype).to(points.device).reshape(-1, *points.shape[1:])


def moving_part(inputs: object) -> Tensor:
    """The tensor among the inputs in whose space the neighbourhood lies."""
    if isinstance(inputs, dict) and probing.MOVED in inputs:
        return inputs[probing.MOVED]
    floats = [tensor for tensor in probing.tensors_in(inputs) if tensor.is_floating_point()]
    if len(floats) != 1 or floats[0].ndim < 2:
        raise TypeError(
            "This moves one floating-point input of shape (example, ...), and the data has "
            f"{[tuple(tensor.shape) for tensor in floats] or 'none'}. Make pixels floats, "
            "and give masks as integers. For tokens, name the embedding layer in `at`."
        )
    return floats[0]


def real_entries(points: Tensor, real: Tensor | None) -> Tensor | None:
    """Which entries of the moving input are not padding. None if it has no positions."""
    if real is None or points.ndim != 3 or real.shape[1] not in points.shape[1:]:
        return None
    along = real[..., None] if points.shape[1] == real.shape[1] else real[:, None]
    return along.to(points.device).expand_as(points)


def plain_points(x: object, model: nn.Module | None = None) -> Tensor:
    """All the examples as one tensor, for the instruments that take no other input beside it."""
    parts = [batch.inputs for batch in probing.batches(x, _READ_SIZE, model)]
    if not isinstance(parts[0], Tensor):
        raise TypeError("Each input must be one tensor here. Wrap the model to supply the others.")
    return torch.cat([moving_part(part).detach() for part in parts])


class _Shortcut:
    """A model's affine start takes the steps once, as `moves`, and then only the examples."""

    def __init__(self, model: nn.Module, sample: Tensor, steps: Tensor) -> None:
        self.start, self.rest = nonlinearities.split_affine(model, keep_end=False)
        self.layout = torch.contiguous_format
        with suppress(RuntimeError):  # Only images have this layout, and `view` may not take it.
            self.rest(self.start(sample[[0, -1]]).clone(memory_format=torch.channels_last))
            self.layout = torch.channels_last  # Convolutions and pools are faster in it.
        # Scaled to 1 and back, so that a small step is not lost in the rounding of the bias.
        scale = steps.abs().max().clamp_min(torch.finfo(steps.dtype).tiny)
        moves = scale * nonlinearities.linear_part(self.start, steps / scale)
        self.moves = moves.contiguous(memory_format=self.layout)
        reach = torch.stack([moves.amin(0), moves.amax(0)])
        self.reach = reach.contiguous(memory_format=self.layout)


def _gathered(parts: Iterator[Tensor]) -> Tensor:
    """Like cat. Small tensors kept in a list would pin the heap between the large, passing ones."""
    whole = next(parts)
    filled = len(whole)
    for part in parts:
        if filled + len(part) > len(whole):
            whole = torch.cat([whole, whole, part])
        whole[filled : filled + len(part)] = part
        filled += len(part)
    return whole[:filled]
