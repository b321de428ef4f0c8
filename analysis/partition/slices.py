"""The exact regions of a piecewise-linear network on a square in its input space."""

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.neighbourhoods import as_frame, plain_points
from analysis.partition.nonlinearities import Nonlinearity, straddling
from analysis.partition.polygons import BORDER, Polygons, fit_planes
from analysis.partition.tracing import Tracer
from analysis.progress import progress
from analysis.runtime import chunk_elements, float64_device, require_memory, to_float64, to_numpy

_AT_ONCE = 64


def plane_through(
    examples: ArrayLike, *, margin: float = 1.25
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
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


def model_of_plane(model: nn.Module, origin: ArrayLike, at: str | None) -> nn.Module:
    """The model, or with `at` the rest of a token model, for points (position, unit)."""
    if at is None:
        return model
    return probing.from_layer(model, at, probing.as_tensor(origin).shape[:-1] or (1,))


def as_basis(origin: ArrayLike, u: ArrayLike, v: ArrayLike, device: torch.device) -> Tensor:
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
    origin: ArrayLike,
    u: ArrayLike,
    v: ArrayLike,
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
        found: dict[str, tuple[tuple[str, ...], Tensor]] = {}
        layers = probing.own_names(tracer.layers, at)
        if predictions:
            regions = tracer.cut_by_class(regions)
            classes = tracer.classes(regions.centres)
            found["prediction"] = ("region",), classes
            found["cell"] = ("region",), regions.sources
            found["boundary"] = ("segment", "end", "axis"), tracer.boundary(regions, classes)
            layers.append("decision")
        if maps:
            planes = _affine_maps(tracer, regions)
            found["slope"] = ("region", "axis", "output"), planes[:, :2]
            found["intercept"] = ("region", "output"), planes[:, 2]
    vertices = regions.vertices.where(regions.real[..., None], torch.nan)
    shapes = {
        "vertices": (("region", "vertex", "axis"), vertices),
        "area": (("region",), regions.areas),
        "edge_layer": (("region", "vertex"), regions.makers.float().where(regions.real, torch.nan)),
    }
    result = xr.Dataset(
        {name: (dims, to_numpy(values)) for name, (dims, values) in (shapes | found).items()},
        {"axis": ["s", "t"], "layer": np.array(layers, str)},
        {"predictions": bool(predictions), "maps": bool(maps)},
    )
    result.variables["edge_layer"].attrs["border"] = BORDER
    # Numbered, so that slices of different sizes can be joined.
    ragged = [name for name in ("region", "vertex", "segment") if name in result.dims]
    return result.assign_coords({name: np.arange(result.sizes[name]) for name in ragged})


def _affine_maps(tracer: Tracer, regions: Polygons) -> Tensor:
    """(region, 3, output): the planes through the model's outputs at the vertices."""
    require_memory(
        8 * (2 * 3 * len(regions) * tracer.n_outputs + 8 * chunk_elements(regions.counts.device)),
        regions.counts.device,
        f"Keeping the maps of {len(regions):,} regions to {tracer.n_outputs:,} outputs",
        "Leave out maps, or return fewer outputs.",
    )
    planes = []
    for part in regions.chunks(tracer.chunk):
        each = torch.arange(len(part), device=part.counts.device)
        planes.append(fit_planes(part.vertices, each, tracer.at_vertices(part)))
    return torch.cat(planes)


def count_regions(
    model: nn.Module,
    x: object,
    *,
    radius: float,
    directions: ArrayLike = 2,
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
    with probing.borrowed(model, precision=torch.float64, device=device) as model:
        points = plain_points(x, model)
        frame = radius * as_frame(directions, points[:1].to(device).double(), seed)
        if len(frame) != 2:
            raise ValueError(f"Exact counts lie in a plane. Give 2 directions, not {len(frame)}.")
        u, v = (frame[0] + frame[1]) / 2, (frame[1] - frame[0]) / 2
        spans = as_basis(points[0], u, v, device)[1:]
        parts = []
        for origins in progress(points.split(_AT_ONCE), "exact counts"):
            if not origins.isfinite().all():
                raise ValueError("Some examples hold NaN or infinity. Remove or fill them.")
            tracer = Tracer(model, origins.to(device).double(), spans, max_regions)
            parts.append(_counts(tracer, len(origins)))
    return xr.concat(parts, "example").assign_attrs(radius=radius, seed=seed)


def _counts(tracer: Tracer, n_squares: int) -> xr.Dataset:
    """A unit is affine in each region of the earlier layers, so its extremes lie at vertices."""
    ranges: dict[str, tuple[Tensor, Tensor, tuple[float, ...]]] = {}

    def widen(found: Nonlinearity, z: Tensor, sources: Tensor) -> None:
        if found.label not in ranges:
            low = z.new_full((n_squares, z.shape[1]), torch.inf)
            ranges[found.label] = low, -low, found.bends
        low, high, _ = ranges[found.label]
        low.scatter_reduce_(0, sources[:, None].expand_as(z), z, "amin")
        high.scatter_reduce_(0, sources[:, None].expand_as(z), z, "amax")

    regions = Polygons.join(tracer.regions(widen)).sources.bincount(minlength=n_squares)
    if not ranges:
        raise ValueError("The model has no unit that switches, such as a ReLU. Pass one that has.")
    crossings = torch.stack([straddling(*found).sum(1) for found in ranges.values()], dim=1)
    return xr.Dataset(
        {
            "regions": ("example", to_numpy(regions)),
            "crossings": (("example", "layer"), to_numpy(crossings)),
        },
        {"layer": list(ranges)},
    )
