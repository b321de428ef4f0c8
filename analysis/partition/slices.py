"""The exact regions of a piecewise-linear network on a square in its input space."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import probing
from analysis.partition import decisions
from analysis.partition.cutting import fit_planes
from analysis.partition.planes import as_basis, model_of_plane
from analysis.partition.polygons import BORDER, Polygons
from analysis.partition.tracing import Tracer
from analysis.progress import progress
from analysis.runtime import chunk_elements, float64_device, require_memory, to_numpy


def slice_partition(
    model: nn.Module,
    origin: Any,
    u: Any,
    v: Any,
    *,
    predictions: bool = False,
    maps: bool = False,
    max_regions: int = 1_000_000,
    at: str | None = None,
) -> xr.Dataset:
    """The regions of one activation pattern on origin + s u + t v, for s and t in [−1, 1].

    Gives vertices(region, vertex, axis), anticlockwise and padded with NaN, and area(region).
    edge_layer(region, vertex) says which layer made the edge to the next vertex, as a position
    along `layer`; it is −1 on the square's border. Works in float64, and checks that the model is
    affine inside the regions.

    With `predictions`, regions are also cut at the decision boundary, which becomes the last
    `layer`. This adds prediction(region); cell(region), the uncut region that each is a piece of;
    and boundary(segment, end, axis). With `maps`, the output in a region is
    slope(region, axis, output) · (s, t) + intercept(region, output). For a token model, `at` names
    the layer in whose output space the square lies.
    """
    model = model_of_plane(model, origin, at)
    device = float64_device(probing.placement(probing.unwrap(model))[0])
    with probing.borrowed(model, precision=torch.float64, device=device) as model:
        basis = as_basis(origin, u, v, device)
        tracer = Tracer(model, basis[:1], basis[1:], max_regions)
        regions = Polygons.join(progress(tracer.regions(), "slice"))
        extras: dict[str, tuple[Any, Tensor]] = {}
        if predictions:
            regions = decisions.cut(tracer, regions)
            classes = decisions.classes(tracer, regions.centres)
            segments = decisions.boundary(tracer, regions, classes)
            extras["prediction"], extras["cell"] = ("region", classes), ("region", regions.sources)
            extras["boundary"] = ("segment", "end", "axis"), segments
        if maps:
            planes = _affine_maps(tracer, regions)
            extras["slope"] = ("region", "axis", "output"), planes[:, :2]
            extras["intercept"] = ("region", "output"), planes[:, 2]
    padding = ~regions.real
    variables = {
        "vertices": (
            ("region", "vertex", "axis"),
            regions.vertices.masked_fill(padding[..., None], torch.nan),
        ),
        "area": ("region", regions.areas),
        "edge_layer": (
            ("region", "vertex"),
            regions.makers.float().masked_fill(padding, torch.nan),
        ),
    } | extras
    layers = np.array(
        [*probing.own_names(tracer.layers, at), *["decision"] * bool(predictions)], str
    )
    # Numbered, so that slices of different sizes can be joined.
    sizes = {"region": len(regions), "vertex": padding.shape[1]}
    sizes |= {"segment": len(segments)} if predictions else {}
    result = xr.Dataset(
        {name: (dimensions, to_numpy(values)) for name, (dimensions, values) in variables.items()},
        {"axis": ["s", "t"], "layer": layers} | {name: np.arange(n) for name, n in sizes.items()},
        {"predictions": bool(predictions), "maps": bool(maps)},
    )
    result.variables["edge_layer"].attrs["border"] = BORDER
    return result


def _affine_maps(tracer: Tracer, regions: Polygons) -> Tensor:
    """(region, 3, output): the planes through the model's outputs at the vertices."""
    n_outputs = tracer.output(regions[:1].centres).shape[1]
    require_memory(
        8 * (2 * 3 * len(regions) * n_outputs + 8 * chunk_elements(regions.counts.device)),
        regions.counts.device,
        f"Keeping the maps of {len(regions):,} regions to {n_outputs:,} outputs",
        "Leave out maps, or return fewer outputs.",
    )
    planes = []
    for part in regions.chunks(tracer.chunk):
        each = torch.arange(len(part), device=part.counts.device)
        planes.append(fit_planes(part.vertices, each, tracer.at_vertices(part)))
    return torch.cat(planes)
