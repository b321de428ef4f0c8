"""The exact regions of a piecewise-linear network on a square in its input space."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition import nonlinearities, tracing
from analysis.partition.neighbourhoods import as_frame, plain_points
from analysis.partition.nonlinearities import Nonlinearity, straddling
from analysis.partition.polygons import BORDER, Polygons, fit_planes
from analysis.partition.tracing import Tracer
from analysis.progress import progress
from analysis.runtime import chunk_elements, float64_device, require_memory, to_float64, to_numpy


def plane_through(examples: Any, *, margin: float = 1.25) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """origin, u and v of a square around three examples, and their (s, t) in it.

    The half-width is `margin` times the distance from their centroid to the farthest.
    """
    points = to_float64(probing.as_tensor(examples, "examples").detach())
    if len(points) != 3 or points[0].numel() < 2:
        raise ValueError(
            "A plane goes through three examples of two or more entries, not through an array of "
            f"shape {tuple(points.shape)}. Stack them along the first axis."
        )
    origin = points.mean(0)
    offsets = (points - origin).flatten(1)
    axes, triangle = torch.linalg.qr(offsets[:2].T)
    if triangle.diagonal().abs().min() <= 1e-9 * triangle.abs().max():
        raise ValueError("The three examples lie on one line. Choose three different ones.")
    half_width = checks.real("margin", margin) * offsets.norm(dim=1).max()
    u, v = (half_width * axes.T).reshape(2, *origin.shape)
    return origin, u, v, offsets @ axes / half_width


def model_of_plane(model: nn.Module, origin: Any, at: str | None) -> nn.Module:
    """The model, or with `at` the rest of a token model, for points (position, unit)."""
    if at is None:
        return model
    return probing.from_layer(model, at, probing.as_tensor(origin).shape[:-1] or (1,))


def as_basis(origin: Any, u: Any, v: Any, device: torch.device) -> Tensor:
    """The three, checked and stacked in float64."""
    parts = [probing.as_tensor(part).detach().to(device).double() for part in (origin, u, v)]
    if len({part.numel() for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(f"origin, u and v must each have one example's shape, not {shapes}.")
    basis = torch.stack([part.reshape(parts[0].shape) for part in parts])
    if not basis.isfinite().all() or torch.linalg.matrix_rank(basis[1:].reshape(2, -1)) < 2:
        raise ValueError(
            "To span a plane, all three must be finite, and u and v non-zero and not parallel."
        )
    return basis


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
            regions = tracing.cut(tracer, regions)
            classes = tracing.classes(tracer, regions.centres)
            segments = tracing.boundary(tracer, regions, classes)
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
