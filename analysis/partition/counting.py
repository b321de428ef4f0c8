"""Exact counts around points, against which local complexity can be checked."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities
from analysis.partition.complexity import straddling
from analysis.partition.neighbourhoods import as_frame, plain_points
from analysis.partition.nonlinearities import Nonlinearity
from analysis.partition.planes import as_basis
from analysis.partition.polygons import Polygons
from analysis.partition.tracing import Tracer
from analysis.progress import progress
from analysis.runtime import float64_device, to_numpy

_AT_ONCE = 64


def count_regions(
    model: nn.Module,
    x: Any,
    *,
    radius: float,
    directions: Any = 2,
    seed: int = 0,
    max_regions: int = 1_000_000,
) -> xr.Dataset:
    """regions(example) and crossings(example, layer), exactly, in the diamond x ± r v₁, x ± r v₂.

    `directions` is a (2, D) frame; left out, it is the first two of `local_complexity` with the
    same seed. crossings counts every unit that switches anywhere in the diamond, so it is what
    local complexity with these two directions bounds from below. `max_regions` limits each 64
    examples together.
    """
    radius = checks.real("radius", radius)
    device = float64_device(probing.placement(probing.unwrap(model))[0])
    regions, crossings = [], []
    with probing.borrowed(model, precision=torch.float64, device=device) as model:
        points = plain_points(x, model)
        frame = radius * as_frame(directions, points[:1].to(device).double(), seed)
        if len(frame) != 2:
            raise ValueError(f"Exact counts lie in a plane. Give 2 directions, not {len(frame)}.")
        u, v = (frame[0] + frame[1]) / 2, (frame[1] - frame[0]) / 2
        spans = as_basis(points[0], u, v, device)[1:]
        for origins in progress(points.split(_AT_ONCE), "exact counts"):
            if not origins.isfinite().all():
                raise ValueError("Some examples hold NaN or infinity. Remove or fill them.")
            tracer = Tracer(model, origins.to(device).double(), spans, max_regions)
            cells = Polygons.join(tracer.regions())
            regions.append(cells.sources.bincount(minlength=len(origins)))
            crossings.append(_switching(tracer, cells))
    if not crossings[0]:
        raise ValueError("The model has no unit that switches, such as a ReLU. Pass one that has.")
    by_layer = [torch.cat([part[layer] for part in crossings]) for layer in crossings[0]]
    return xr.Dataset(
        {
            "regions": ("example", to_numpy(torch.cat(regions))),
            "crossings": (("example", "layer"), to_numpy(torch.stack(by_layer, dim=1))),
        },
        {"layer": np.array(list(crossings[0]), str)},
        {"radius": radius, "seed": seed},
    )


def _switching(tracer: Tracer, cells: Polygons) -> dict[str, Tensor]:
    """Units are affine in every cell, so their extremes in a square lie at the cells' vertices."""
    ranges: dict[str, tuple[Tensor, Tensor, tuple[float, ...]]] = {}

    def widen(found: Nonlinearity) -> None:
        if not found.bends or found.label not in tracer.axes:
            return
        z = probing.as_rows(found.input, tracer.axes[found.label], len(sources))
        if found.label not in ranges:
            low = z.new_full((len(tracer.squares), z.shape[1]), torch.inf)
            ranges[found.label] = low, -low, found.bends
        low, high, _ = ranges[found.label]
        low.scatter_reduce_(0, sources[:, None].expand_as(z), z, "amin")
        high.scatter_reduce_(0, sources[:, None].expand_as(z), z, "amax")

    for part in cells.chunks(tracer.chunk):
        points, sources, _ = part.corners()
        with nonlinearities.watching(tracer.model, widen):
            tracer.output(points, sources)
    return {layer: straddling(*found).sum(1) for layer, found in ranges.items()}
