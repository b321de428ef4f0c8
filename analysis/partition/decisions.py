"""The exact decision boundary on a slice."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from analysis import probing
from analysis.partition.cutting import subdivide
from analysis.partition.polygons import BORDER, Polygons
from analysis.partition.tracing import TIE, Tracer

_ACROSS = 1e-8  # A step over an edge: far above rounding, and far below what a picture shows.


def class_scores(output: Tensor) -> Tensor:
    """(example, class). A lone output is the score of class 1 against class 0."""
    scores = output.reshape(len(output), -1)
    return pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def classifier(model: nn.Module, inputs: Any, labels: Any, task: Any) -> probing.Task:
    """The task of a borrowed model, which must be to name one class for each example."""
    output = probing.run(model, inputs)
    found = probing.infer_task(model, inputs, output, labels, task)
    if found.kind != "classes" or found.logits(output).ndim != 2:
        kind = "several labels" if found.kind == "classes" else found.kind
        raise ValueError(f"This needs one class for each example, and the task is {kind}.")
    return found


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
