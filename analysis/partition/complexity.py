"""Local complexity: how many units switch within a small neighbourhood of each point."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from numbers import Real
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.affine import linear_part, split_affine
from analysis.partition.nonlinearities import Nonlinearity
from analysis.progress import progress
from analysis.runtime import chunk_elements, gaussian, generator, to_numpy

DEFAULT_DIRECTIONS = 25
_READ_SIZE = 256


def local_complexity(
    model: nn.Module,
    x: Any,
    *,
    radius: float,
    directions: Any = DEFAULT_DIRECTIONS,
    seed: int = 0,
    batch_size: int | None = None,
) -> xr.Dataset:
    """crossings(example, layer): the units with min z ≤ 0 < max z over the vertices x ± r v.

    A layer is one call of a nonlinearity, and z its input. `directions` is a (P, D) frame, or a
    number of random orthonormal ones; the default shrinks to D for smaller inputs. The count is
    exact in the first layer and a lower bound later. Dead units lower it too: dead(layer) counts
    those of units(layer) that are positive at no vertex of any example. The attribute
    `uncounted` lists the model's other common nonlinearities, such as tanh and max pooling.
    """
    radius = checks.real("radius", radius)
    with probing.borrowed(model) as model:
        stream = (batch.inputs for batch in probing.batches(x, _READ_SIZE))
        first = probing.placed(next(stream), model)
        frame = _frame(directions, _moving_part(first), seed)
        counter = _Counter(model, first, radius, frame)
        size = counter.chunk_size if batch_size is None else batch_size
        chunks = probing.batches(((inputs, None) for inputs in chain([first], stream)), size)
        counts = [counter.count(chunk.inputs) for chunk in progress(chunks, "local complexity")]
    highest = counter.highest.values()
    if not all(top.isfinite().all() for top in highest):
        raise ValueError("Some pre-activations are NaN or infinite. Check the inputs and weights.")
    return xr.Dataset(
        {
            "crossings": (("example", "layer"), to_numpy(torch.cat(counts))),
            "units": ("layer", [len(top) for top in highest]),
            "dead": ("layer", [int((top <= 0).sum()) for top in highest]),
        },
        {"layer": list(counter.axes)},
        {
            "radius": radius,
            "directions": len(frame),
            "seed": seed,
            "uncounted": sorted(counter.uncounted),
        },
    )


class _Counter:
    """Reduces each pre-activation as it appears, so that only counts are kept."""

    def __init__(self, model: nn.Module, sample: Any, radius: float, frame: Tensor) -> None:
        record = partial(nonlinearities.inputs_by_label, model, pools=False)
        self.model, self.shape, self.n_vertices = model, frame.shape[1:], 2 * len(frame)
        self.axes = probing.example_axes(record, sample)
        if not self.axes:
            known = ", ".join(sorted(nonlinearities.PIECEWISE_LINEAR | nonlinearities.SMOOTH))
            raise ValueError(
                "The model has no nonlinearity that bends at a known point, so there is nothing "
                f"to count (tanh and sigmoid have none). These are recognised: {known}."
            )
        pair = record(probing.mapped(lambda tensor: tensor[[0, -1]], sample))
        widest = max(pair[label].numel() // 2 for label in self.axes)
        self.chunk_size = max(1, chunk_elements(frame.device) // (self.n_vertices * widest))
        self.highest: dict[str, Tensor] = {}
        self.uncounted: set[str] = set()
        self.at_vertices = _vertex_pass(model, sample, radius, frame)

    def count(self, inputs: Any) -> Tensor:
        """(example, layer) for one chunk."""
        inputs = probing.placed(inputs, self.model)
        points, counts = _moving_part(inputs), {}
        if points.shape[1:] != self.shape:
            raise ValueError("The examples differ in shape. Pad or resize them to one shape.")

        def see(found: Nonlinearity) -> None:
            if not found.bends:
                self.uncounted.add(found.call.function)
            elif found.label in self.axes:
                z = found.input.movedim(self.axes[found.label], 0)
                z = z.reshape(len(points), self.n_vertices, -1)
                low, high = z.amin(1), z.amax(1)  # Several times faster than comparing signs.
                crossed = ((low <= bend) & (bend < high) for bend in found.bends)
                counts[found.label] = reduce(torch.logical_or, crossed).sum(1)
                top = high.amax(0) - found.bends[0]
                self.highest[found.label] = top.maximum(self.highest.get(found.label, top))

        with nonlinearities.watching(self.model, see) as others:
            self.at_vertices(inputs)
        self.uncounted |= others & nonlinearities.WITHOUT_BENDS
        if list(counts) != list(self.axes):
            raise ValueError("The model calls other layers for other inputs. Pass one fixed path.")
        return torch.stack(list(counts.values()), dim=1)


def _vertex_pass(
    model: nn.Module, sample: Any, radius: float, frame: Tensor
) -> Callable[[Any], object]:
    """A function that runs the model on the 2P vertices around each example in turn."""
    if isinstance(sample, Tensor):
        start, rest = split_affine(model)
        steps = radius * linear_part(start, torch.cat([frame, -frame]))
        return lambda points: rest((start(points)[:, None] + steps).flatten(0, 1))
    steps = radius * torch.cat([frame, -frame])

    def at_vertices(inputs: Any) -> object:
        repeated = probing.mapped(lambda t: t.repeat_interleave(len(steps), dim=0), inputs)
        _moving_part(repeated).unflatten(0, (-1, len(steps))).add_(steps)
        return probing.call(model, repeated)

    return at_vertices


def _moving_part(inputs: Any) -> Tensor:
    """The tensor among the inputs in whose space the neighbourhood lies."""
    floats = [tensor for tensor in probing.tensors_in(inputs) if tensor.is_floating_point()]
    if len(floats) != 1 or floats[0].ndim < 2:
        raise TypeError(
            "Local complexity moves one floating-point input of shape (example, ...), and the data "
            f"has {[tuple(tensor.shape) for tensor in floats] or 'none'}. Make pixels floats, "
            "give masks as integers, and pass embeddings in place of tokens."
        )
    return floats[0]


def _frame(directions: Any, points: Tensor, seed: int) -> Tensor:
    """(direction, *input). One frame serves every point, and for one seed every checkpoint."""
    size = points[0].numel()
    if isinstance(directions, Real):
        count = checks.whole("directions", directions)
        if count > size and count != DEFAULT_DIRECTIONS:
            raise ValueError(f"{size} inputs have no {count} orthogonal directions. Ask for fewer.")
        draws = gaussian(generator(seed, "frame"), min(count, size), size)
        frame = torch.linalg.qr(draws.double().T).Q.T
    else:
        frame = probing.as_tensor(directions, "directions").detach()
        if frame.ndim < 2 or not len(frame) or frame[0].numel() != size:
            raise ValueError(f"A frame must have shape (P, {size}), not {tuple(frame.shape)}.")
    return frame.to(points.dtype).to(points.device).reshape(-1, *points.shape[1:])
