"""Cut many convex polygons at once by the switching lines of many units."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from analysis.partition.polygons import Polygons, padding_index


def subdivide(
    polygons: Polygons,
    rivals: Tensor,
    tolerance: float,
    maker: int,
    check_size: Callable[[int], None],
) -> Polygons:
    """Cut until every unit has one winner in each polygon, and mark the new edges with `maker`.

    A unit is a maximum of 0 and one or more rivals, each affine inside a polygon: a ReLU has one.
    `rivals` holds their values as (polygon, vertex, unit, rival). Leads within `tolerance` tie.
    """
    owner, unit = _contested(rivals, tolerance).nonzero().unbind(1)  # Sorted by polygon.
    planes = fit_planes(polygons.vertices, owner, rivals[owner, :, unit])
    finished, n_finished = [], 0
    while True:
        n_pending = torch.bincount(owner, minlength=len(polygons))
        busy = n_pending > 0
        finished.append(polygons[~busy])
        n_finished += len(finished[-1])
        check_size(n_finished + int(busy.sum()))
        if not len(owner):
            return Polygons.join(finished)
        # Each polygon is cut by its first unit, and its pieces inherit the others.
        first = (n_pending.cumsum(0) - n_pending)[busy]
        polygons, parent = _split(polygons[busy], planes[first], tolerance, maker)
        inherited = (n_pending[busy] - 1)[parent]
        owner = torch.repeat_interleave(inherited)
        offsets = first[parent] + 1 - (inherited.cumsum(0) - inherited)
        planes = planes[offsets[owner] + torch.arange(len(owner), device=owner.device)]
        keep = _contested(_heights(polygons.vertices[owner], planes), tolerance)
        owner, planes = owner[keep], planes[keep]


def _contested(rivals: Tensor, tolerance: float) -> Tensor:
    """Whether no candidate leads at every vertex, for values (polygon, vertex, ..., rival)."""
    if rivals.shape[-1] == 1:
        return ((rivals.amin(1) < -tolerance) & (rivals.amax(1) > tolerance)).squeeze(-1)
    candidates = pad(rivals, (1, 0))
    return (candidates.amax(-1, keepdim=True) - candidates).amax(1).amin(-1) > tolerance


def _heights(vertices: Tensor, planes: Tensor) -> Tensor:
    """(n, vertex, rival) from planes (n, 3, rival), which hold a, b, c of a s + b t + c."""
    slope_s, slope_t, level = planes[:, :, None].unbind(1)
    return level.addcmul(vertices[..., :1], slope_s).addcmul_(vertices[..., 1:], slope_t)


def fit_planes(vertices: Tensor, owner: Tensor, values: Tensor) -> Tensor:
    """The planes through values (n, vertex, rival) over the polygons `owner`.

    Slopes are taken along and across each polygon, which stays accurate for slivers.
    """
    rows = torch.arange(len(vertices), device=owner.device)
    local = vertices - vertices[:, :1]
    length, far = local.norm(dim=2).max(1)
    along = local[rows, far] / length[:, None]
    across = torch.stack([-along[:, 1], along[:, 0]], dim=1)
    wide = (local * across[:, None]).sum(2).abs().argmax(1)
    shift, width = ((local[rows, wide] * axis).sum(1)[owner, None] for axis in (along, across))

    pairs, rise = torch.arange(len(owner), device=owner.device), values - values[:, :1]
    slope_along = rise[pairs, far[owner]] / length[owner, None]
    slope_across = (rise[pairs, wide[owner]] - slope_along * shift) / width
    slope_across = slope_across.nan_to_num(0, 0, 0)
    slopes = along[owner, :, None] * slope_along[:, None]
    slopes += across[owner, :, None] * slope_across[:, None]
    level = values[:, 0] - (slopes * vertices[owner, 0, :, None]).sum(1)
    return torch.cat([slopes, level[:, None]], dim=1)


def _split(
    polygons: Polygons, planes: Tensor, tolerance: float, maker: int
) -> tuple[Polygons, Tensor]:
    """For each candidate the piece where it wins, and the polygon that each piece came from."""
    candidates = pad(planes, (1, 0))
    n = candidates.shape[2]
    parent = torch.arange(len(polygons), device=planes.device).repeat_interleave(n)
    winner = torch.arange(n, device=planes.device).repeat(len(polygons))
    pieces = polygons[parent]
    for offset in range(1, n):
        loser = (winner + offset) % n
        difference = candidates[parent, :, winner] - candidates[parent, :, loser]
        lead = _heights(pieces.vertices, difference[..., None]).squeeze(2)
        lead = lead * (lead.abs() > tolerance)
        # Where two candidates tie throughout, the earlier one takes the piece.
        alive = (lead.amax(1) > 0) | ((lead.amin(1) == 0) & (winner < loser))
        pieces, parent, winner = (
            _clip(pieces[alive], lead[alive], maker),
            parent[alive],
            winner[alive],
        )
    return pieces, parent


def _clip(polygons: Polygons, height: Tensor, maker: int) -> Polygons:
    """The part of each polygon where an affine height, given at its vertices, is at least 0."""
    here, next_height = polygons.vertices, height.roll(-1, 1)
    crossing = here.lerp(here.roll(-1, 1), (height / (height - next_height))[..., None])
    points = torch.stack([here, crossing], dim=2).flatten(0, 2)
    leaving = next_height < 0
    new_edge = torch.stack([leaving & (height == 0), leaving], dim=2)
    makers = torch.where(new_edge, maker, polygons.makers[..., None]).flatten()
    crossed = height.sign() * next_height.sign() < 0
    kept = torch.stack([(height >= 0) & polygons.real, crossed], dim=2)
    counts = kept.sum((1, 2))
    slots = padding_index(counts, int(counts.max()) if len(counts) else 1)
    index = kept.flatten().nonzero().squeeze(1)[slots]
    return Polygons(points[index], counts, makers[index], polygons.sources)
