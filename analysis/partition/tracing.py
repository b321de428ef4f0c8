"""Follow squares through a piecewise-linear network, and cut them wherever a unit switches.

Inside a region of the layers before it, a layer's input is affine, so its values at the region's
vertices say where each unit switches. The model is only ever run and watched, never rewritten.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.nonlinearities import Nonlinearity
from analysis.partition.polygons import BORDER, Polygons, subdivide
from analysis.runtime import chunk_elements, gaussian, generator, keep_heap

_TIE = 1e-12  # Values this small, relative to their layer's, are rounding error.
_BENT = 1e-9  # An output this far from affine, relative to its size, is not.
_ACROSS = 1e-8  # A step over an edge: far above rounding, and far below what a picture shows.
_SPOT_CHECKS = 64
_AFFINE_FUNCTIONS = {
    *("linear", "conv1d", "conv2d", "conv3d", "batch_norm", "add", "sub", "neg", "mean", "sum"),
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d", "dropout", "dropout2d", "pad", "cat"),
    *("flatten", "unflatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "dim", "size", "len", "get", "getitem", "iadd"),
}
_ADVICE = "Use complexity_map instead, which draws local_complexity over the same square."

# Gets a nonlinearity, its input as (point, unit) at some vertices, and the square of each point.
Watcher = Callable[[Nonlinearity, Tensor, Tensor], None]


class TooManyRegionsError(ValueError):
    """A slice has more regions than its caller allowed."""


class NotPiecewiseLinearError(ValueError):
    """A model has no exact regions, or none that we can find."""


class Tracer:
    """A borrowed float64 model on the squares origin + s u + t v, one for each of the origins."""

    def __init__(self, model: nn.Module, origins: Tensor, spans: Tensor, max_regions: int) -> None:
        self._model, self._max_regions = model, checks.whole("max_regions", max_regions)
        self._squares, self._count = Polygons.squares(len(origins), origins.device), len(origins)
        inside = gaussian(generator(0, "scale"), 12, 2).to(spans).tanh()
        sample = torch.cat([self._squares.vertices[0], inside])
        sources = torch.arange(len(sample), device=origins.device) % len(origins)
        inputs = origins[sources] + torch.tensordot(sample, spans, dims=1)
        self._unvouched = self._survey(inputs) - _AFFINE_FUNCTIONS
        record = partial(nonlinearities.inputs_by_label, model, pools=True)
        self._axes = probing.example_axes(record, inputs)
        self.layers = list(self._axes)
        start, self._rest = nonlinearities.split_affine(model)
        self._origins, self._spans = start(origins), nonlinearities.linear_part(start, spans)

        received, output = record(inputs), self._output(sample, sources)
        self._scales = [float(received[layer].abs().max()) for layer in self.layers]
        self._output_scale, self.n_outputs = float(output.abs().max()), output.shape[1]
        widest = max(z.numel() for z in [output, *received.values()]) // len(sample)
        widest = max(widest, self._origins[0].numel())
        self.chunk = max(1, chunk_elements(origins.device) // (2 * widest))

    def regions(self, see: Watcher | None = None) -> Iterator[Polygons]:
        """The finished regions, a chunk at a time, depth first. Layer i marks its edges with i."""
        keep_heap()
        pending = [(0, self._squares)]
        while pending:
            depth, polygons = pending.pop()
            if depth == len(self.layers):
                self._verify(polygons)
                yield polygons
            elif len(polygons) > self.chunk:
                pending += [(depth, part) for part in polygons.chunks(self.chunk)]
            else:
                points, sources, index = polygons.corners()
                rivals = self._rivals(self.layers[depth], points, sources, see)
                pieces = self._cut(polygons, rivals, index, self._scales[depth], depth)
                pending.append((depth + 1, pieces))

    def cut_by_class(self, cells: Polygons) -> Polygons:
        """The cells in pieces of one predicted class each, with its cell as each piece's source."""
        numbered = replace(cells, sources=torch.arange(len(cells), device=cells.counts.device))
        pieces = []
        for part in numbered.chunks(self.chunk):
            points, _, index = part.corners()
            scores = self._class_scores(points)[:, None]
            rivals = scores[..., 1:] - scores[..., :1]
            pieces.append(self._cut(part, rivals, index, self._output_scale, len(self.layers)))
        return Polygons.join(pieces)

    def classes(self, points: Tensor) -> Tensor:
        parts = points.split(4 * self.chunk)
        return torch.cat([self._class_scores(part).argmax(1) for part in parts])

    def boundary(self, regions: Polygons, predicted: Tensor) -> Tensor:
        """(segment, end, axis): once each, the edges that have another class on their far side.

        The edges from `cut_by_class` would not do, since the boundary can run along a unit's edge.
        """
        segments = [regions.vertices.new_empty(0, 2, 2)]
        for part, own in zip(regions.chunks(self.chunk), predicted.split(self.chunk), strict=True):
            inner = part.real & (part.makers != BORDER)
            edges = torch.stack([part.vertices, part.vertices.roll(-1, 1)], dim=2)[inner]
            own = own[:, None].expand_as(inner)[inner]
            if not len(edges):
                continue
            best, second = self._class_scores(edges.mean(1)).topk(2).values.unbind(1)
            tied = best - second <= 100 * _TIE * self._output_scale
            edges, own = edges[tied], own[tied]
            if len(edges):
                s, t = (edges[:, 1] - edges[:, 0]).unbind(1)
                outwards = normalize(torch.stack([t, -s], dim=1), eps=1e-300)
                segments.append(edges[own < self.classes(edges.mean(1) + _ACROSS * outwards)])
        return torch.cat(segments)

    def at_vertices(self, polygons: Polygons) -> Tensor:
        """(polygon, vertex, output)."""
        points, sources, index = polygons.corners()
        return self._output(points, sources)[index]

    def _output(self, points: Tensor, sources: Tensor | None = None) -> Tensor:
        """(point, output) at places (s, t). With several squares, `sources` says in which."""
        inputs = torch.tensordot(points, self._spans, dims=1)
        inputs += self._origins[sources] if len(self._origins) > 1 else self._origins
        return probing.main_tensor(self._rest(inputs)).reshape(len(points), -1)

    def _class_scores(self, points: Tensor) -> Tensor:
        """A lone output is the score of class 1 against class 0."""
        return pad(self._output(points), (1, 0)) if self.n_outputs == 1 else self._output(points)

    def _cut(
        self, polygons: Polygons, rivals: Tensor, index: Tensor, scale: float, maker: int
    ) -> Polygons:
        elsewhere = self._count - len(polygons)
        room = self._max_regions - elsewhere
        pieces = subdivide(polygons, rivals, index, _TIE * scale, maker, room)
        if len(pieces) > room:
            raise TooManyRegionsError(
                f"There are more than {self._max_regions:,} regions. Ask for a smaller piece of "
                "the plane, raise max_regions, or use complexity_map."
            )
        self._count = elsewhere + len(pieces)
        return pieces

    def _survey(self, inputs: Tensor) -> set[str]:
        """Refuse smooth activations, and return the names of the other functions in the model."""

        def refuse_smooth(found: Nonlinearity) -> None:
            if found.call.function in nonlinearities.SMOOTH:
                kind = type(found.call.module).__name__
                raise NotPiecewiseLinearError(
                    f"Layer {found.label!r} ({found.call.function} in {kind}) is smooth, so the "
                    f"model has no exact regions. {_ADVICE}"
                )

        try:
            with nonlinearities.watching(self._model, refuse_smooth) as others:
                self._model(inputs.clone())
        except RuntimeError as error:
            raise ValueError(
                f"The model does not run on float64 examples of shape {tuple(inputs.shape[1:])}: "
                f"{error}. Give origin without a batch axis, and keep constants in buffers."
            ) from error
        return others

    def _rivals(self, layer: str, points: Tensor, sources: Tensor, see: Watcher | None) -> Tensor:
        """(point, unit, rival) for one nonlinearity."""
        caught = []

        def catch(found: Nonlinearity) -> None:
            if found.label == layer:
                caught.append(found)
                raise probing.Reached

        with suppress(probing.Reached), nonlinearities.watching(self._model, catch):
            self._output(points, sources)
        if not caught:
            raise ValueError(f"The model skips {layer!r} for some inputs. Pass one fixed path.")
        if bends := caught[0].bends:
            z = probing.as_rows(caught[0].input, self._axes[layer], len(points))
            if see:
                see(caught[0], z, sources)
            return (z if bends == (0,) else torch.cat([z - bend for bend in bends], 1))[..., None]
        windows = nonlinearities.pool_windows(caught[0]).movedim(self._axes[layer], 0)
        windows = windows.reshape(len(points), -1, windows.shape[-1])
        return windows[..., 1:] - windows[..., :1]

    def _verify(self, polygons: Polygons) -> None:
        """Compare the model at a point inside each region with the mix of its vertices' outputs.

        Where every function in the model is known to be affine, a sample of the regions will do.
        """
        stride = 1 if self._unvouched else max(1, len(polygons) // _SPOT_CHECKS)
        for part in polygons.chunks(self.chunk, stride):
            slots = torch.arange(part.real.shape[1], device=part.counts.device)
            weights = (part.real * (slots + 1.0).sqrt()).double()[..., None]  # Off any symmetry.
            weights /= weights.sum(1, keepdim=True)
            mixed = (weights * self.at_vertices(part)).sum(1)
            error = self._output((weights * part.vertices).sum(1), part.sources) - mixed
            if not error.abs().max() <= _BENT * mixed.abs().max().clamp_min(self._output_scale):
                suspects = ", ".join(sorted(self._unvouched)) or "a part that cannot be watched"
                raise NotPiecewiseLinearError(
                    "The model is not affine inside the regions of its recognised nonlinearities. "
                    f"The cause is among: {suspects}. If it ends in a softmax, pass the model "
                    f"without. {_ADVICE}"
                )
