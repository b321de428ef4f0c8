"""Follow squares through a piecewise-linear network, and cut them wherever a unit switches.

Inside a region of the layers before it, a layer's input is affine, so its values at the region's
vertices say where each unit switches. The model is only ever run and watched, never rewritten.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.nonlinearities import Nonlinearity, linear_part, split_affine
from analysis.partition.polygons import BORDER, Polygons, subdivide
from analysis.probing import Reached
from analysis.runtime import chunk_elements, gaussian, generator, keep_heap

TIE = 1e-12  # Values this small, relative to their layer's, are rounding error.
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


class TooManyRegionsError(ValueError):
    """A slice has more regions than its caller allowed."""


class NotPiecewiseLinearError(ValueError):
    """A model has no exact regions, or none that we can find."""


class Tracer:
    """A borrowed float64 model on the squares origin + s u + t v, one for each of the origins."""

    def __init__(self, model: nn.Module, origins: Tensor, spans: Tensor, max_regions: int) -> None:
        self.model, self.max_regions = model, checks.whole("max_regions", max_regions)
        self.squares = Polygons.squares(len(origins), origins.device)
        inside = gaussian(generator(0, "scale"), 12, 2).to(spans).tanh()
        sample = torch.cat([self.squares.vertices[0], inside])
        sources = torch.arange(len(sample), device=origins.device) % len(origins)
        inputs = origins[sources] + torch.tensordot(sample, spans, dims=1)
        self.unvouched = self._survey(inputs) - _AFFINE_FUNCTIONS
        record = partial(nonlinearities.inputs_by_label, model, pools=True)
        self.axes = probing.example_axes(record, inputs)
        self.layers = list(self.axes)
        start, self.rest = split_affine(model)
        self.origins, self.spans = start(origins), linear_part(start, spans)

        received, output = record(inputs), self.output(sample, sources)
        self.scales = [float(received[layer].abs().max()) for layer in self.layers]
        self.output_scale = float(output.abs().max())
        widest = max(z.numel() for z in [output, *received.values()]) // len(sample)
        widest = max(widest, self.origins[0].numel())
        self.chunk = max(1, chunk_elements(origins.device) // (2 * widest))

    def regions(self) -> Iterator[Polygons]:
        """The finished regions, a chunk at a time, depth first. Layer i marks its edges with i."""
        keep_heap()
        pending, total = [(0, self.squares)], len(self.squares)
        while pending:
            depth, polygons = pending.pop()
            if depth == len(self.layers):
                self._verify(polygons)
                yield polygons
            elif len(polygons) > self.chunk:
                pending += [(depth, part) for part in polygons.chunks(self.chunk)]
            else:
                total -= len(polygons)
                rivals = partial(self._rivals, self.layers[depth])
                tolerance, check = TIE * self.scales[depth], partial(self.check_size, total)
                pieces = subdivide(polygons, rivals, tolerance, depth, check)
                total += len(pieces)
                pending.append((depth + 1, pieces))

    def output(self, points: Tensor, sources: Tensor | None = None) -> Tensor:
        """(point, output) at places (s, t). With several squares, `sources` says in which."""
        several = sources is not None and len(self.origins) > 1
        inputs = torch.tensordot(points, self.spans, dims=1)
        inputs += self.origins[sources] if several else self.origins
        return self.rest(inputs).reshape(len(points), -1)

    def at_vertices(self, polygons: Polygons) -> Tensor:
        """(polygon, vertex, output)."""
        points, sources, index = polygons.corners()
        return self.output(points, sources)[index]

    def check_size(self, elsewhere: int, here: int) -> None:
        if elsewhere + here > self.max_regions:
            raise TooManyRegionsError(
                f"There are more than {self.max_regions:,} regions. Ask for a smaller piece of the "
                "plane, raise max_regions, or use complexity_map."
            )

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
            with nonlinearities.watching(self.model, refuse_smooth) as others:
                self.model(inputs.clone())
        except RuntimeError as error:
            raise ValueError(
                f"The model does not run on float64 examples of shape {tuple(inputs.shape[1:])}: "
                f"{error}. Give origin without a batch axis, and keep constants in buffers."
            ) from error
        return others

    def _rivals(self, layer: str, points: Tensor, sources: Tensor) -> Tensor:
        """(point, unit, rival) for one nonlinearity."""
        caught = []

        def catch(found: Nonlinearity) -> None:
            if found.label == layer:
                caught.append(found)
                raise Reached

        with suppress(Reached), nonlinearities.watching(self.model, catch):
            self.output(points, sources)
        if not caught:
            raise ValueError(f"The model skips {layer!r} for some inputs. Pass one fixed path.")
        if bends := caught[0].bends:
            z = probing.as_rows(caught[0].input, self.axes[layer], len(points))
            return (z if bends == (0,) else torch.cat([z - bend for bend in bends], 1))[..., None]
        windows = nonlinearities.pool_windows(caught[0]).movedim(self.axes[layer], 0)
        windows = windows.reshape(len(points), -1, windows.shape[-1])
        return windows[..., 1:] - windows[..., :1]

    def _verify(self, polygons: Polygons) -> None:
        """Compare the model at a point inside each region with the mix of its vertices' outputs.

        Where every function in the model is known to be affine, a sample of the regions will do.
        """
        stride = 1 if self.unvouched else max(1, len(polygons) // _SPOT_CHECKS)
        for part in polygons[::stride].chunks(self.chunk):
            slots = torch.arange(part.real.shape[1], device=part.counts.device)
            weights = (part.real * (slots + 1.0).sqrt()).double()[..., None]  # Off any symmetry.
            weights /= weights.sum(1, keepdim=True)
            mixed = (weights * self.at_vertices(part)).sum(1)
            error = self.output((weights * part.vertices).sum(1), part.sources) - mixed
            if not error.abs().max() <= _BENT * max(self.output_scale, float(mixed.abs().max())):
                suspects = ", ".join(sorted(self.unvouched)) or "a part that cannot be watched"
                raise NotPiecewiseLinearError(
                    "The model is not affine inside the regions of its recognised nonlinearities. "
                    f"The cause is among: {suspects}. If it ends in a softmax, pass the model "
                    f"without. {_ADVICE}"
                )


def class_scores(output: Tensor) -> Tensor:
    """(example, class). A lone output is the score of class 1 against class 0."""
    scores = output.reshape(len(output), -1)
    return pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def cut(tracer: Tracer, cells: Polygons) -> Polygons:
    """The cells in pieces of one predicted class each, with its cell as each piece's source."""

    def rivals(points: Tensor, sources: Tensor) -> Tensor:
        scores = class_scores(tracer.output(points))[:, None]
        return scores[..., 1:] - scores[..., :1]

    numbered = replace(cells, sources=torch.arange(len(cells), device=cells.counts.device))
    pieces, total = [], len(cells)
    for part in numbered.chunks(tracer.chunk):
        total -= len(part)
        tolerance, check = TIE * tracer.output_scale, partial(tracer.check_size, total)
        pieces.append(subdivide(part, rivals, tolerance, len(tracer.layers), check))
        total += len(pieces[-1])
    return Polygons.join(pieces)


def classes(tracer: Tracer, points: Tensor) -> Tensor:
    parts = points.split(4 * tracer.chunk)
    return torch.cat([class_scores(tracer.output(part)).argmax(1) for part in parts])


def boundary(tracer: Tracer, regions: Polygons, predicted: Tensor) -> Tensor:
    """(segment, end, axis): once each, the edges that have another class on their far side.

    The edges that `cut` made would not do, since the boundary can run along a unit's own edge.
    """
    segments = [regions.vertices.new_empty(0, 2, 2)]
    for part, own in zip(regions.chunks(tracer.chunk), predicted.split(tracer.chunk), strict=True):
        inner = part.real & (part.makers != BORDER)
        edges = torch.stack([part.vertices, part.vertices.roll(-1, 1)], dim=2)[inner]
        own = own[:, None].expand_as(inner)[inner]
        if not len(edges):
            continue
        best, second = class_scores(tracer.output(edges.mean(1))).topk(2).values.unbind(1)
        tied = best - second <= 100 * TIE * tracer.output_scale
        edges, own = edges[tied], own[tied]
        if len(edges):
            s, t = (edges[:, 1] - edges[:, 0]).unbind(1)
            beyond = edges.mean(1) + _ACROSS * normalize(torch.stack([t, -s], dim=1), eps=1e-300)
            segments.append(edges[own < classes(tracer, beyond)])
    return torch.cat(segments)
