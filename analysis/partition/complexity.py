"""Local complexity: how many units switch within a small neighbourhood of each point."""

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.neighbourhoods import DEFAULT_DIRECTIONS, Neighbourhoods
from analysis.partition.nonlinearities import Nonlinearity, straddling
from analysis.partition.slices import as_basis, model_of_plane
from analysis.runtime import CPU, to_numpy

_NOT_FINITE = "Some pre-activations are NaN or infinite. Check the inputs and weights."


def local_complexity(
    model: nn.Module,
    x: object,
    *,
    radius: float,
    directions: ArrayLike = DEFAULT_DIRECTIONS,
    centre: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    at: str | None = None,
) -> xr.Dataset:
    """crossings(example, layer): the units with min z ≤ 0 < max z over the vertices x ± r v.

    A layer is one call of a nonlinearity, and z its input. `directions` is a (P, D) frame, or a
    number of random orthonormal ones; the default shrinks to D for smaller inputs. `centre` adds x
    to the vertices. The count is exact in the first layer and a lower bound later. Dead units
    lower it too: dead(layer) counts those of units(layer) that are positive at no vertex of any
    example. The attribute `uncounted` lists other common nonlinearities, such as max pooling.
    With `at`, the neighbourhood lies in that layer's output space, and only later layers count.
    Padding is neither moved nor counted, and `units` and `dead` are then means over the examples.
    """
    highest: dict[str, Tensor] = {}
    holders: dict[str, Tensor] = {}  # For each unit of a padded layer, the examples that have it.

    def count(found: Nonlinearity, z: Tensor, real: Tensor | None) -> Tensor:
        low, high = _extremes(z)
        top = high.amax(0) - found.bends[0]
        highest[found.label] = top.maximum(highest.get(found.label, top))
        if real is not None:
            holding = real.expand_as(z[:, 0]).flatten(1).sum(0)
            holders[found.label] = holders.get(found.label, 0) + holding
        return straddling(low, high, found.bends).sum(1)

    with probing.borrowed(model) as model:
        around = Neighbourhoods(*probing.at_layer(model, x, at), radius, directions, seed, centre)
        crossings = around.summarise(count, "local complexity", batch_size, extremes=True)
    if not all(top.isfinite().all() for top in highest.values()):
        raise ValueError(_NOT_FINITE)

    def number(label: str, units: Tensor) -> float:
        if label not in holders:
            return int(units.sum())
        return int((holders[label] * units).sum()) / len(crossings)

    return xr.Dataset(
        {
            "crossings": (("example", "layer"), to_numpy(crossings)),
            "units": ("layer", [number(label, top.isfinite()) for label, top in highest.items()]),
            "dead": ("layer", [number(label, top <= 0) for label, top in highest.items()]),
        },
        {"layer": probing.own_names(list(highest), at)},
        {**around.settings, "centre": bool(centre), "uncounted": sorted(around.uncounted)}
        | ({} if at is None else {"at": at}),
    )


def complexity_map(
    model: nn.Module,
    origin: ArrayLike,
    u: ArrayLike,
    v: ArrayLike,
    *,
    resolution: int = 200,
    at: str | None = None,
) -> xr.Dataset:
    """crossings(s, t, layer) on a grid over the square of `slice_partition`, for any activation.

    Each pixel's neighbourhood is the diamond that touches its four sides, within the plane.
    """
    resolution = checks.whole("resolution", resolution, least=2)
    basis = as_basis(origin, u, v, CPU)
    model = model_of_plane(model, basis[0], at)
    ticks = (2 * torch.arange(resolution, device=CPU).double() + 1) / resolution - 1
    column = basis[0] + torch.tensordot(ticks, basis[2], dims=0)
    columns = (column + s * basis[1] for s in ticks)
    counted = local_complexity(model, columns, radius=1 / resolution, directions=basis[1:])
    crossings = counted.crossings.values.reshape(resolution, resolution, -1)
    grid = counted.assign(crossings=(("s", "t", "layer"), crossings))
    grid.attrs = {"resolution": resolution, "uncounted": counted.attrs["uncounted"]}
    layers = probing.own_names(grid.layer.values.tolist(), at)
    return grid.assign_coords(s=to_numpy(ticks), t=to_numpy(ticks), layer=layers)


def deformation(
    model: nn.Module,
    x: object,
    *,
    radius: float,
    directions: ArrayLike = DEFAULT_DIRECTIONS,
    seed: int = 0,
    batch_size: int | None = None,
    at: str | None = None,
) -> xr.Dataset:
    """The shape of the neighbourhood of `local_complexity` at the input of each nonlinearity.

    All vertices but opposite ones are joined by straight edges. eccentricity(example, layer) is
    the mean over vertices of the longest shortest path, and diameter the largest; both are 2√2 r
    at the input (Humayun et al. 2024). They also grow when a layer only rescales, so we add
    `bending`: the scatter of the midpoints of opposite vertices over half the distance between
    those, both as root mean squares. It is 0 where the network is affine.
    """
    with probing.borrowed(model) as model:
        model, x = probing.at_layer(model, x, at)
        around = Neighbourhoods(model, x, radius, directions, seed, centre=False)
        if len(around.frame) < 2:
            raise ValueError("One direction gives no edges to measure. Ask for at least 2.")
        shapes = around.summarise(_shape, "deformation", batch_size)
    if not shapes.isfinite().all():
        raise ValueError(_NOT_FINITE)
    measures = zip(["eccentricity", "diameter", "bending"], shapes.unbind(2), strict=True)
    return xr.Dataset(
        {name: (("example", "layer"), to_numpy(values)) for name, values in measures},
        {"layer": probing.own_names(list(around.axes), at)},
        around.settings,
    )


def _extremes(z: Tensor) -> tuple[Tensor, Tensor]:
    """Over the vertices. This is several times faster than comparing signs, in memory's order."""
    order = sorted(range(2, z.ndim), key=z.stride, reverse=True)
    stored, back = z.permute(0, 1, *order), [0, *(1 + order.index(a) for a in range(2, z.ndim))]
    return stored.amin(1).permute(back).flatten(1), stored.amax(1).permute(back).flatten(1)


def _shape(found: Nonlinearity, z: Tensor, real: Tensor | None) -> Tensor:
    z = z.flatten(2)
    z = z - z.mean(1, keepdim=True)  # A small neighbourhood far from 0 would be lost in rounding.
    n_vertices = z.shape[1]
    itself = torch.eye(n_vertices, dtype=torch.bool, device=z.device)
    opposite = itself.roll(n_vertices // 2, 1)
    edges = torch.cdist(z, z).masked_fill(itself | opposite, torch.inf)
    # No path beats a straight edge, so only opposite vertices need a detour, of one stop.
    across = (edges + edges.roll(n_vertices // 2, 1)).amin(2)
    eccentricity = edges.masked_fill(itself | opposite, 0).amax(2).maximum(across)
    plus, minus = z.flatten(1).chunk(2, dim=1)
    span = (plus - minus).norm(dim=1).clamp_min(torch.finfo(z.dtype).tiny)
    bending = (plus + minus).norm(dim=1) / span
    return torch.stack([eccentricity.mean(1), eccentricity.amax(1), bending], dim=1)


def phases(curve: xr.DataArray, dim: str = "step") -> xr.Dataset:
    """The values at the `start`, `trough`, `peak` and `end`, with `trough_step` and `peak_step`.

    The trough and peak are the ends of the largest rise from an earlier step to a later one. Also
    gives the sizes `first_descent`, `ascent` and `second_descent`. Noise alone makes all three
    positive, so compare them between runs; to test that a phase exists, fix its steps beforehand.
    A curve that never rises has its trough and peak at the start, and one with NaN gives NaN.
    """
    if not isinstance(curve, xr.DataArray) or dim not in curve.dims:
        raise ValueError(f"phases takes a DataArray along {dim!r}. Select a variable, or set dim.")
    curve = curve.assign_coords({dim: curve[dim]}).sortby(dim).astype(float)
    known = curve.notnull().all(dim)
    filled = curve.where(known, 0)
    lowest_so_far = filled.copy(data=np.minimum.accumulate(filled.values, filled.get_axis_num(dim)))
    peak_step = (filled - lowest_so_far).idxmax(dim)
    trough_step = filled.where(filled[dim] <= peak_step).idxmin(dim)
    start, trough, peak, end = (
        filled.sel({dim: step}).drop_vars(dim)
        for step in (curve[dim][0], trough_step, peak_step, curve[dim][-1])
    )
    values = {"start": start, "trough": trough, "peak": peak, "end": end}
    steps = {"trough_step": trough_step, "peak_step": peak_step}
    sizes = {"first_descent": start - trough, "ascent": peak - trough, "second_descent": peak - end}
    return xr.Dataset(values | steps | sizes).where(known)
