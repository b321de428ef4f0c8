"""Run a model on the vertices x ± r v around each example, and reduce each layer as it appears."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.nonlinearities import Nonlinearity, Shortcut, ends_affine
from analysis.probing import Reached
from analysis.progress import progress
from analysis.runtime import chunk_elements, gaussian, generator, keep_heap

DEFAULT_DIRECTIONS = 25
_READ_SIZE = 256

# From a nonlinearity and its input as (example, vertex, *unit), to a row for each example.
Summary = Callable[[Nonlinearity, Tensor], Tensor]


class Neighbourhoods:
    """The vertices are x + r v for each direction, then x − r v for each, then x if `centre`."""

    def __init__(
        self, model: nn.Module, x: Any, radius: float, directions: Any, seed: int, centre: bool
    ) -> None:
        radius = checks.real("radius", radius)
        stream = (batch.inputs for batch in probing.batches(x, _READ_SIZE, model))
        first = probing.placed(next(stream), model)
        self.model, self.stream = model, chain([first], stream)
        frame = as_frame(directions, moving_part(first), seed)
        self._drawn = (radius, len(frame), seed, centre) if isinstance(directions, Real) else None
        self.steps = _steps(frame, radius, centre)
        self._steps_by_size: dict[int, Tensor] = {}
        self.settings = {"radius": radius, "directions": len(frame), "seed": seed}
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
        self.chunk_size = max(1, 2 * chunk_elements(frame.device) // (len(self.steps) * widest))
        self.calls = list(pair)  # These include any that ignore the input, and have no axis.
        self.stop = self.calls[-1] if ends_affine(model, self.calls[-1]) else None
        self.shortcut = Shortcut(model, first, self.steps) if isinstance(first, Tensor) else None
        self.positions = None
        self.real_entries: Tensor | None = None  # Of the input that `summary` is now given.
        if (real := probing.real_positions(model, first)) is not None:

            def by_example(two: Any) -> dict[str, Tensor]:
                seen = record(two)
                return {
                    label: probing.by_example(seen[label], a, 2) for label, a in self.axes.items()
                }

            self.positions = probing.Positions(by_example, model, first, real)

    def summarise(self, summary: Summary, description: str, batch_size: int | None) -> Tensor:
        """(example, layer, ...), reading the data once."""
        keep_heap()
        size = self.chunk_size if batch_size is None else batch_size
        chunks = probing.batches((probing.Batch(inputs, None) for inputs in self.stream), size)
        return _gathered(self._rows(c.inputs, summary) for c in progress(chunks, description))

    def _rows(self, inputs: Any, summary: Summary) -> Tensor:
        inputs = probing.placed(inputs, self.model)
        points, calls, rows = moving_part(inputs), [], []
        if points.shape[1:] != self.steps.shape[1:]:
            raise ValueError("The examples differ in shape. Pad or resize them to one shape.")
        real = probing.real_positions(self.model, inputs) if self.positions else None

        def see(found: Nonlinearity) -> None:
            if not found.bends:
                self.uncounted.add(found.call.function)
                return
            calls.append(found.label)
            if found.label in self.axes:
                z = found.input.movedim(self.axes[found.label], 0)
                z = z.unflatten(0, (len(points), len(self.steps), -1))
                if self.positions and real is not None:
                    mask = self.real_entries = self.positions.real_entries(
                        found.label, z[:, 0], real
                    )
                    z = z if mask is None else z.where(mask[:, None], 0)
                rows.append(summary(found, z))
            if found.label == self.stop:
                raise Reached

        with nonlinearities.watching(self.model, see) as others, suppress(Reached):
            if self.shortcut:
                self.shortcut.run(inputs)
            else:
                _call_on_vertices(self.model, inputs, self._steps_at(points, real))
        self.uncounted |= others & nonlinearities.WITHOUT_BENDS
        if calls != self.calls:
            raise ValueError("The model calls other layers for other inputs. Pass one fixed path.")
        return torch.stack(rows, dim=1)

    def _steps_at(self, points: Tensor, real: Tensor | None) -> Tensor:
        """Each example gets the directions that it would have without its padding."""
        if (entries := real_entries(points, real)) is None:
            return self.steps[None]
        if self._drawn is None:
            return self.steps * entries[:, None]
        radius, count, seed, centre = self._drawn
        steps = points.new_zeros(len(points), *self.steps.shape)
        for own, mask, size in zip(steps, entries, entries.flatten(1).sum(1).tolist(), strict=True):
            if size and size not in self._steps_by_size:
                frame = random_frame(min(count, size), size, seed)
                frame = frame[torch.arange(count, device=frame.device) % size]
                self._steps_by_size[size] = _steps(
                    frame.to(points.dtype).to(points.device), radius, centre
                )
            if size:
                own[:, mask] = self._steps_by_size[size]
        return steps


def real_entries(points: Tensor, real: Tensor | None) -> Tensor | None:
    """Which entries of the moving input are not padding. None if it has no positions."""
    if real is None or points.ndim != 3 or real.shape[1] not in points.shape[1:]:
        return None
    along = real[..., None] if points.shape[1] == real.shape[1] else real[:, None]
    return along.to(points.device).expand_as(points)


def _steps(frame: Tensor, radius: float, centre: bool) -> Tensor:
    return radius * torch.cat([frame, -frame, *[0 * frame[:1]] * centre])


def usual_radius(model: nn.Module, x: Any, *, at: str | None = None) -> float:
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


def as_frame(directions: Any, points: Tensor, seed: int) -> Tensor:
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


def moving_part(inputs: Any) -> Tensor:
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


def plain_points(x: Any, model: nn.Module | None = None) -> Tensor:
    """All the examples as one tensor, for the instruments that take no other input beside it."""
    parts = [batch.inputs for batch in probing.batches(x, _READ_SIZE, model)]
    if not isinstance(parts[0], Tensor):
        raise TypeError("Each input must be one tensor here. Wrap the model to supply the others.")
    return torch.cat([moving_part(part).detach() for part in parts])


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


def _call_on_vertices(model: nn.Module, inputs: Any, steps: Tensor) -> None:
    repeated = probing.mapped(lambda t: t.repeat_interleave(steps.shape[1], dim=0), inputs)
    moving_part(repeated).unflatten(0, (-1, steps.shape[1])).add_(steps)
    probing.call(model, repeated)
