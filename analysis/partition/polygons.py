"""Many convex polygons, held as padded tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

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

    def __getitem__(self, rows: slice) -> "Polygons":
        return Polygons(*(field[rows] for field in vars(self).values()))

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

    def chunks(self, size: int) -> list["Polygons"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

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
        chosen = torch.empty_like(distinct).scatter_reduce_(
            0, index, each, "amin", include_self=False
        )
        if not torch.equal(keys.index_select(0, chosen).index_select(0, index), keys):
            chosen = index = each  # Two vertices share a hash.
        index = index[padding_index(self.counts, self.vertices.shape[1])]
        return points.index_select(0, chosen), sources.index_select(0, chosen), index


def padding_index(counts: Tensor, width: int) -> Tensor:
    """Positions (row, width) in a list of rows of these lengths. Short rows repeat their first."""
    slots = torch.arange(width, device=counts.device)
    return (counts.cumsum(0) - counts)[:, None] + slots * (slots < counts[:, None])
