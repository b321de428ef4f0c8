"""The exact regions of a piecewise-linear network on a square in its input space.

Inside a region of the layers before it, a layer's input is affine, so its values at the region's
vertices say where each unit switches. The model is only ever run and watched, never rewritten.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.affine import linear_part, split_affine
from analysis.partition.nonlinearities import Nonlinearity
from analysis.partition.polygons import Polygons, subdivide
from analysis.progress import progress
from analysis.runtime import (
    CPU,
    chunk_elements,
    float64_device,
    gaussian,
    generator,
    to_float64,
    to_numpy,
)

_TIE = 1e-12  # Values this small, relative to their layer's, are rounding error.
_BENT = 1e-9  # An output this far from affine, relative to its size, is not.
_SPOT_CHECKS = 64
_AFFINE_FUNCTIONS = {
    *("linear", "conv1d", "conv2d", "conv3d", "batch_norm", "add", "sub", "neg", "mean", "sum"),
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d", "dropout", "dropout2d", "pad", "cat"),
    *("flatten", "unflatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "dim", "size", "len", "get", "getitem", "iadd"),
}
_ADVICE = "Use local_complexity on a grid of points instead, or pass the model's logits."


class TooManyRegionsError(ValueError):
    """A slice has more regions than its caller allowed."""


def slice_partition(
    model: nn.Module,
    origin: Any,
    u: Any,
    v: Any,
    *,
    predictions: bool = False,
    max_regions: int = 1_000_000,
) -> xr.Dataset:
    """The regions of one activation pattern on origin + s u + t v, for s and t in [−1, 1].

    Gives vertices(region, vertex, axis), anticlockwise and padded with NaN, and area(region).
    With `predictions`, regions are cut at the decision boundary too, and prediction(region) is the
    winning class. Works in float64, and checks that the model is affine inside the regions.
    """
    checks.whole("max_regions", max_regions)
    device = float64_device(probing.placement(probing.unwrap(model))[0])
    with probing.borrowed(model, precision=torch.float64, device=device) as model:
        plane = _Slice(model, _basis(origin, u, v, device), predictions, max_regions)
        regions = Polygons.join(progress(plane.regions(), "slice"))
        vertices = regions.vertices.where(regions.real[..., None], torch.nan)
        result = xr.Dataset(
            {
                "vertices": (("region", "vertex", "axis"), to_numpy(vertices)),
                "area": ("region", to_numpy(regions.areas)),
            },
            {"region": range(len(regions)), "vertex": range(vertices.shape[1]), "axis": ["s", "t"]},
            {"layers": list(plane.axes), "predictions": predictions},
        )
        if predictions:
            result["prediction"] = ("region", to_numpy(plane.classes(regions)))
    return result


def plane_through(examples: Any, *, margin: float = 1.25) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """origin, u and v of a square around three examples, and their (s, t) in it.

    The half-width is `margin` times the distance from their centroid to the farthest.
    """
    points = to_float64(probing.as_tensor(examples, "examples").detach())
    if len(points) != 3:
        raise ValueError(f"A plane goes through three examples, not {len(points)}.")
    origin = points.mean(0)
    offsets = (points - origin).flatten(1)
    axes, triangle = torch.linalg.qr(offsets[:2].T)
    if triangle.diagonal().abs().min() <= 1e-9 * triangle.abs().max():
        raise ValueError("The three examples lie on one line. Choose three different ones.")
    half_width = checks.real("margin", margin) * offsets.norm(dim=1).max()
    u, v = (half_width * axes.T).reshape(2, *origin.shape)
    return origin, u, v, offsets @ axes / half_width


def _basis(origin: Any, u: Any, v: Any, device: torch.device) -> Tensor:
    parts = [probing.as_tensor(part).detach().to(device).double() for part in (origin, u, v)]
    if len({part.numel() for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(f"origin, u and v must each have one example's shape, not {shapes}.")
    basis = torch.stack([part.reshape(parts[0].shape) for part in parts])
    if not basis.isfinite().all() or torch.linalg.matrix_rank(basis[1:].reshape(2, -1)) < 2:
        raise ValueError("u and v must be finite, non-zero and not parallel, to span a plane.")
    return basis


class _Reached(BaseException):
    """Ends a forward pass early. Not an Exception, which the model's own code might catch."""


class _Slice:
    def __init__(
        self, model: nn.Module, basis: Tensor, predictions: bool, max_regions: int
    ) -> None:
        self.model, self.predictions, self.max_regions = model, predictions, max_regions
        corners = basis.new_tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        self.square = Polygons(corners[None], torch.full((1,), 4, device=basis.device))
        inside = gaussian(generator(0, "scale"), 12, 2).to(basis).tanh()
        sample = torch.cat([corners, inside])
        inputs = basis[0] + torch.tensordot(sample, basis[1:], dims=1)
        self.unvouched = self._survey(inputs) - _AFFINE_FUNCTIONS
        record = partial(nonlinearities.inputs_by_label, model, pools=True)
        self.axes = probing.example_axes(record, inputs)
        start, self.rest = split_affine(model)
        self.origin, self.spans = start(basis[:1]), linear_part(start, basis[1:])

        self.stages: list[str | None] = [*self.axes, *[None] * predictions]
        values: dict[Any, Tensor] = record(inputs)
        values[None] = self._output(sample)
        self.scales = {stage: float(values[stage].abs().max()) for stage in [None, *self.axes]}
        widest = max(z.numel() for z in [self._inputs(sample), *values.values()]) // len(sample)
        self.chunk = max(1, 2 * chunk_elements(basis.device) // (4 * widest))

    def regions(self) -> Iterator[Polygons]:
        """The finished regions, a chunk at a time, depth first."""
        pending, total = [(0, self.square)], 1
        while pending:
            depth, polygons = pending.pop()
            if depth == len(self.stages):
                self._verify(polygons)
                yield polygons
                continue
            if len(polygons) > self.chunk:
                pending += [(depth, part) for part in self._chunks(polygons)]
                continue
            stage, total = self.stages[depth], total - len(polygons)
            rivals = polygons.spread(self._rivals(stage, polygons.vertices[polygons.real]))
            tolerance = _TIE * self.scales[stage]
            pieces = subdivide(polygons, rivals, tolerance, partial(self._check_size, total))
            total += len(pieces)
            pending.append((depth + 1, pieces))

    def classes(self, regions: Polygons) -> Tensor:
        winners = []
        for part in self._chunks(regions):
            centres = (part.vertices * part.real[..., None]).sum(1) / part.counts[:, None]
            scores = torch.nn.functional.pad(self._rivals(None, centres)[:, 0], (1, 0))
            winners.append(scores.argmax(1))
        return torch.cat(winners)

    def _chunks(self, polygons: Polygons) -> list[Polygons]:
        return [polygons[i : i + self.chunk] for i in range(0, len(polygons), self.chunk)]

    def _survey(self, inputs: Tensor) -> set[str]:
        """Refuse smooth activations, and return the names of the other functions in the model."""

        def refuse_smooth(found: Nonlinearity) -> None:
            if found.call.function in nonlinearities.SMOOTH:
                kind = type(found.call.module).__name__
                raise ValueError(
                    f"Layer {found.label!r} ({found.call.function} in {kind}) is smooth, so the "
                    f"model has no exact regions. {_ADVICE}"
                )

        try:
            with nonlinearities.watching(self.model, refuse_smooth) as others:
                self.model(inputs.clone())
        except RuntimeError as error:
            raise ValueError(
                f"The model does not run on float64 examples of shape {tuple(inputs.shape[1:])}: "
                f"{error}. Give origin without a batch axis, and keep constants in buffers."
            ) from error
        return others

    def _inputs(self, points: Tensor) -> Tensor:
        return torch.tensordot(points, self.spans, dims=1).add_(self.origin)

    def _output(self, points: Tensor) -> Tensor:
        return self.rest(self._inputs(points)).reshape(len(points), -1)

    def _rivals(self, stage: str | None, points: Tensor) -> Tensor:
        """(point, unit, rival) for a nonlinearity, or with None for the choice of class."""
        if stage is None:
            scores = self._output(points)[:, None]
            return scores if scores.shape[2] == 1 else scores[..., 1:] - scores[..., :1]
        caught = []

        def catch(found: Nonlinearity) -> None:
            if found.label == stage:
                caught.append(found)
                raise _Reached

        with suppress(_Reached), nonlinearities.watching(self.model, catch):
            self._output(points)
        if not caught:
            raise ValueError(f"The model skips {stage!r} for some inputs. Pass one fixed path.")
        if caught[0].bends:
            z = probing.as_rows(caught[0].input, self.axes[stage], len(points))
            rivals = torch.cat([z - bend for bend in caught[0].bends], dim=1)[..., None]
        else:
            windows = nonlinearities.pool_windows(caught[0]).movedim(self.axes[stage], 0)
            windows = windows.reshape(len(points), -1, windows.shape[-1])
            rivals = windows[..., 1:] - windows[..., :1]
        # Units in their own order can be parallel lines, which would take a round of cuts each.
        order = torch.randperm(rivals.shape[1], generator=generator(0, "units"), device=CPU)
        return rivals[:, order.to(rivals.device)]

    def _check_size(self, elsewhere: int, here: int) -> None:
        if elsewhere + here > self.max_regions:
            raise TooManyRegionsError(
                f"The slice has more than {self.max_regions:,} regions. Shorten u and v, or raise "
                "max_regions."
            )

    def _verify(self, polygons: Polygons) -> None:
        """Compare the model at a point inside each region with the mix of its vertices' outputs.

        Where every function in the model is known to be affine, a sample of the regions will do.
        """
        stride = 1 if self.unvouched else max(1, len(polygons) // _SPOT_CHECKS)
        for part in self._chunks(polygons[::stride]):
            slots = torch.arange(part.real.shape[1], device=part.counts.device)
            weights = (part.real * (slots + 1.0).sqrt()).double()[..., None]  # Off any symmetry.
            weights /= weights.sum(1, keepdim=True)
            mixed = (weights * part.spread(self._output(part.vertices[part.real]))).sum(1)
            error = (self._output((weights * part.vertices).sum(1)) - mixed).abs().max()
            if not error <= _BENT * max(self.scales[None], float(mixed.abs().max())):
                suspects = ", ".join(sorted(self.unvouched)) or "a part that cannot be watched"
                raise ValueError(
                    "The model is not affine inside the regions of its recognised nonlinearities. "
                    f"The cause is among: {suspects}. {_ADVICE}"
                )
