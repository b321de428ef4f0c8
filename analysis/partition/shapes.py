"""How a neighbourhood is stretched and bent on its way through a network."""

from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import probing
from analysis.partition.neighbourhoods import DEFAULT_DIRECTIONS, Neighbourhoods
from analysis.runtime import to_numpy


def deformation(
    model: nn.Module,
    x: Any,
    *,
    radius: float,
    directions: Any = DEFAULT_DIRECTIONS,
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
        around = Neighbourhoods(
            *probing.at_layer(model, x, at), radius, directions, seed, centre=False
        )
        if len(around.steps) < 4:
            raise ValueError("One direction gives no edges to measure. Ask for at least 2.")
        shapes = around.summarise(lambda _, z: _shape(z.flatten(2)), "deformation", batch_size)
    if not shapes.isfinite().all():
        raise ValueError("Some pre-activations are NaN or infinite. Check the inputs and weights.")
    measures = zip(["eccentricity", "diameter", "bending"], shapes.unbind(2), strict=True)
    return xr.Dataset(
        {name: (("example", "layer"), to_numpy(values)) for name, values in measures},
        {"layer": probing.own_names(list(around.axes), at)},
        around.settings,
    )


def _shape(z: Tensor) -> Tensor:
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
