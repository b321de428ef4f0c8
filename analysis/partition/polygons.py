"""Many convex polygons, held as padded tensors, and cut all at once where units switch.

Rows are picked with index_select throughout: at these sizes it is several times faster than [].
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from analysis.runtime import CPU, generator

BORDER = -1
_ROUNDING = 2.0**-49  # Vertices this close were computed twice.
_MIXERS = (1, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)


@dataclass(frozen=True)
class Polygons:
    vertices: Tensor  # (polygon, vertex, 2), anticlockwise, padded by repeating the first.
    counts: Tensor  # Of each polygon's vertices.
    makers: Tensor  # (polygon, vertex): the cut that made the edge to the next vertex, or BORDER.
    sources: Tensor  # Which of the first polygons each was cut from.

    def __len__(self) -> int:
        return len(self.counts)

    @staticmethod
    def squares(count: int, device: torch.device) -> "Polygons":
        """Copies of [−1, 1]²."""
        corners = [[-1, -1], [1, -1], [1, 1], [-1, 1]]
        return Polygons(
            torch.tensor(corners, dtype=torch.float64, device=device).expand(count, 4, 2),
            torch.full((count,), 4, device=device),
            torch.full((count, 4), BORDER, dtype=torch.int32, device=device),
            torch.arange(count, device=device),
        )

    @staticmethod
    def join(parts: Iterable["Polygons"]) -> "Polygons":
        parts = list(parts)
        counts = torch.cat([part.counts for part in parts])
        slots = torch.arange(int(counts.max()) if len(counts) else 1, device=counts.device)
        padded = [(part, slots * (slots < part.makers.shape[1])) for part in parts]
        return Polygons(
            torch.cat([part.vertices.index_select(1, index) for part, index in padded]),
            counts,
            torch.cat([part.makers.index_select(1, index) for part, index in padded]),
            torch.cat([part.sources for part in parts]),
        )

    @property
    def real(self) -> Tensor:
        """(polygon, vertex): false at the padding."""
        slots = torch.arange(self.vertices.shape[1], device=self.counts.device)
        return slots < self.counts[:, None]

    @property
    def areas(self) -> Tensor:
        s, t = (self.vertices - self.vertices[:, :1]).unbind(2)  # Local, for the sake of slivers.
        return (s * t.roll(-1, 1) - t * s.roll(-1, 1)).sum(1) / 2

    @property
    def centres(self) -> Tensor:
        return (self.vertices * self.real[..., None]).sum(1) / self.counts[:, None]

    def chunks(self, size: int, stride: int = 1) -> list["Polygons"]:
        rows = torch.arange(0, len(self), stride, device=self.counts.device)
        return [self.take(part) for part in rows.split(size)]

    def take(self, rows: Tensor) -> "Polygons":
        return Polygons(*(field.index_select(0, rows) for field in vars(self).values()))

    def corners(self) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct vertices, the source of each, and index(polygon, vertex) into them.

        About four polygons meet at a vertex, so this spares most of a network's work.
        """
        places = self.real.flatten().nonzero().squeeze(1)
        points = self.vertices.flatten(0, 1).index_select(0, places)
        sources = self.sources.repeat_interleave(self.counts)
        keys = torch.cat([(points / _ROUNDING).round().long(), sources[:, None]], dim=1)
        hashes = (keys * keys.new_tensor(_MIXERS)).sum(1)
        distinct, index = hashes.unique(return_inverse=True)
        each = torch.arange(len(index), device=index.device)
        chosen = torch.full_like(distinct, len(index)).scatter_reduce_(0, index, each, "amin")
        if not torch.equal(keys.index_select(0, chosen).index_select(0, index), keys):
            chosen = index = each  # Two vertices share a hash.
        index = index[_padding_index(self.counts, self.vertices.shape[1])]
        return points.index_select(0, chosen), sources.index_select(0, chosen), index


def _padding_index(counts: Tensor, width: int) -> Tensor:
    """Positions (row, width) in a list of rows of these lengths. Short rows repeat their first."""
    slots = torch.arange(width, device=counts.device)
    return (counts.cumsum(0) - counts)[:, None] + slots * (slots < counts[:, None])


def subdivide(
    polygons: Polygons, rivals: Tensor, index: Tensor, tolerance: float, maker: int, room: int
) -> Polygons:
    """Cut until every unit has one winner in each polygon, or the pieces outnumber `room`.

    A unit is a maximum of 0 and one or more rivals, each affine inside a polygon: a ReLU has one.
    They are given as (point, unit, rival) at the polygons' `corners`, with their `index`. Leads
    within `tolerance` tie. The new edges are marked with `maker`.
    """
    owner, planes = _contests(polygons, rivals, index, tolerance)
    finished = []
    while len(owner) and len(polygons) <= room:
        n_pending = torch.bincount(owner, minlength=len(polygons))
        busy = _where(n_pending > 0)
        finished.append(polygons.take(_where(n_pending == 0)))
        room -= len(finished[-1])
        # Each polygon is cut by its first unit, and its pieces inherit the others.
        first = n_pending.cumsum(0) - n_pending
        cuts = planes.index_select(0, first.index_select(0, busy))
        polygons, parent = _split(polygons, busy, cuts, tolerance, maker)
        inherited = n_pending.index_select(0, parent) - 1
        owner = torch.repeat_interleave(inherited)
        offsets = first.index_select(0, parent) + 1 + inherited - inherited.cumsum(0)
        rows = offsets.index_select(0, owner) + torch.arange(len(owner), device=owner.device)
        owner, planes = _still_open(polygons, owner, planes.index_select(0, rows), tolerance)
    return Polygons.join([*finished, polygons])


def fit_planes(vertices: Tensor, owner: Tensor, values: Tensor) -> Tensor:
    """The planes through values (n, vertex, rival) over the polygons `owner`.

    Slopes are taken along and across each polygon, which stays accurate for slivers.
    """
    rows = torch.arange(len(vertices), device=owner.device)
    local = vertices - vertices[:, :1]
    length, far = local[..., 0].hypot(local[..., 1]).max(1)
    along = local[rows, far] / length[:, None]
    across = torch.stack([-along[:, 1], along[:, 0]], dim=1)
    wide = (local[..., 0] * across[:, :1] + local[..., 1] * across[:, 1:]).abs().max(1).indices
    shift, width = ((local[rows, wide] * axis).sum(1)[owner, None] for axis in (along, across))

    pairs, rise = torch.arange(len(owner), device=owner.device), values - values[:, :1]
    slope_along = rise[pairs, far[owner]] / length[owner, None]
    slope_across = (rise[pairs, wide[owner]] - slope_along * shift) / width
    slope_across = slope_across.nan_to_num(0, 0, 0)
    slopes = along[owner, :, None] * slope_along[:, None]
    slopes += across[owner, :, None] * slope_across[:, None]
    level = values[:, 0] - (slopes * vertices[owner, 0, :, None]).sum(1)
    return torch.cat([slopes, level[:, None]], dim=1)


def _contests(
    polygons: Polygons, rivals: Tensor, index: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """A polygon's number, in rising order, and a unit's planes, wherever that unit switches."""
    leads = _leaders(rivals, tolerance).index_select(1, index.T.flatten())
    contested = leads.unflatten(1, index.T.shape).amin(1).amax(0) == 0  # (polygon, unit)
    # Units in their own order can be parallel lines, which would take a round of cuts each.
    rank = torch.randperm(rivals.shape[1], generator=generator(0, "units"), device=CPU)
    owner, unit = contested.nonzero().unbind(1)
    unit = unit[(owner * len(rank) + rank.to(unit.device)[unit]).argsort()]
    values = rivals[index.index_select(0, owner), unit[:, None]]
    return _still_open(polygons, owner, fit_planes(polygons.vertices, owner, values), tolerance)


def _still_open(
    polygons: Polygons, owner: Tensor, planes: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    heights = _heights(polygons.vertices.index_select(0, owner), planes)
    rows = _where(_leaders(heights, tolerance).amin(2).amax(0) == 0)
    return owner.index_select(0, rows), planes.index_select(0, rows)


def _leaders(rivals: Tensor, tolerance: float) -> Tensor:
    """(candidate, ...) from (..., rival): 1 where a candidate leads or ties. The first is 0."""
    if rivals.shape[-1] == 1:
        leads = torch.stack([rivals[..., 0] <= tolerance, rivals[..., 0] >= -tolerance])
    else:
        candidates = pad(rivals, (1, 0)).movedim(-1, 0).contiguous()
        leads = candidates >= candidates.amax(0) - tolerance
    return leads.view(torch.uint8)  # Reducing bytes is far faster than reducing booleans.


def _heights(vertices: Tensor, planes: Tensor) -> Tensor:
    """(n, vertex, rival) from planes (n, 3, rival), which hold a, b, c of a s + b t + c."""
    slope_s, slope_t, level = planes[:, :, None].unbind(1)
    return level.addcmul(vertices[..., :1], slope_s).addcmul_(vertices[..., 1:], slope_t)


def _split(
    polygons: Polygons, rows: Tensor, planes: Tensor, tolerance: float, maker: int
) -> tuple[Polygons, Tensor]:
    """For each candidate the piece where it wins, and the row that each piece came from."""
    candidates = pad(planes, (1, 0)).permute(2, 0, 1)  # (candidate, row, 3)
    n, parent = len(candidates), torch.cat([rows] * len(candidates))
    pieces, live = polygons.take(parent), torch.arange(len(parent), device=rows.device)
    for offset in range(1, n):
        difference = (candidates - candidates.roll(-offset, 0)).reshape(-1, 3, 1)
        lead = _heights(pieces.vertices, difference.index_select(0, live)).squeeze(2)
        lead = torch.nn.functional.hardshrink(lead, tolerance)
        if n > 2:  # Of two candidates, both win somewhere.
            # Where two tie throughout, the earlier one takes the piece.
            earlier = live < (n - offset) * len(rows)
            alive = _where((lead.amax(1) > 0) | ((lead.amin(1) == 0) & earlier))
            pieces, lead, live = pieces.take(alive), lead[alive], live[alive]
        pieces = _clip(pieces, lead, maker)
    return pieces, parent.index_select(0, live)


def _clip(polygons: Polygons, height: Tensor, maker: int) -> Polygons:
    """The part of each polygon where an affine height, given at its vertices, is at least 0."""
    next_height = height.roll(-1, 1)
    crossed = height.sign() * next_height < 0
    kept = torch.cat([(height >= 0) & polygons.real, crossed], dim=1)
    counts = kept.sum(1)
    slots = _padding_index(counts, int(counts.max()) if len(counts) else 1)
    # Each new vertex lies on an old edge: at its start, or where the height crosses 0.
    place = _where(kept.view(len(kept), 2, height.shape[1]).mT.flatten())
    edge, at_crossing = place >> 1, (place & 1).bool()
    sides = [polygons.vertices, polygons.vertices.roll(-1, 1), height, next_height, polygons.makers]
    start, end, here, there, makers = (side.flatten(0, 1).index_select(0, edge) for side in sides)
    points = start.lerp(end, torch.where(at_crossing, here / (here - there), 0)[:, None])
    makers = makers.masked_fill((there < 0) & (at_crossing | (here == 0)), maker)
    points, makers = (
        values.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        for values in (points, makers)
    )
    return Polygons(points, counts, makers, polygons.sources)


def _where(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)
