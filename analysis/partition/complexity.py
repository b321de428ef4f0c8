"""Local complexity: how many units switch within a small neighbourhood of each point."""

from functools import reduce
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.neighbourhoods import DEFAULT_DIRECTIONS, Neighbourhoods
from analysis.partition.nonlinearities import Nonlinearity
from analysis.partition.planes import as_basis, model_of_plane
from analysis.runtime import CPU, to_numpy


def local_complexity(
    model: nn.Module,
    x: Any,
    *,
    radius: float,
    directions: Any = DEFAULT_DIRECTIONS,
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

    def count(found: Nonlinearity, z: Tensor) -> Tensor:
        if around.shortcut and found.label == around.shortcut.opening:
            low, high = around.shortcut.opening_range()
        else:
            low, high = _extremes(z)
        top = high.amax(0) - found.bends[0]
        highest[found.label] = top.maximum(highest.get(found.label, top))
        if (real := around.real_entries) is not None:
            holding = real.expand_as(z[:, 0]).flatten(1).sum(0)
            holders[found.label] = holders.get(found.label, 0) + holding
        return straddling(low, high, found.bends).sum(1)

    with probing.borrowed(model) as model:
        around = Neighbourhoods(
            *probing.at_layer(model, x, at), radius, directions, seed, bool(centre)
        )
        crossings = around.summarise(count, "local complexity", batch_size)
    if not all(top.isfinite().all() for top in highest.values()):
        raise ValueError("Some pre-activations are NaN or infinite. Check the inputs and weights.")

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
    model: nn.Module, origin: Any, u: Any, v: Any, *, resolution: int = 200, at: str | None = None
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


def _extremes(z: Tensor) -> tuple[Tensor, Tensor]:
    """Over the vertices. This is several times faster than comparing signs, in memory's order."""
    order = sorted(range(2, z.ndim), key=z.stride, reverse=True)
    stored, back = z.permute(0, 1, *order), [axis - 1 for axis in order]
    low, high = (
        extreme.movedim(list(range(1, z.ndim - 1)), back).flatten(1)
        for extreme in (stored.amin(1), stored.amax(1))
    )
    return low, high


def straddling(low: Tensor, high: Tensor, bends: tuple[float, ...]) -> Tensor:
    """Whether a unit whose input runs from `low` to `high` passes one of its bends."""
    return reduce(torch.logical_or, ((low <= bend) & (bend < high) for bend in bends))
