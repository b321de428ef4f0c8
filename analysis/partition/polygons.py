"""Many convex polygons, held as padded tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BORDER = -1


@dataclass(frozen=True)
class Polygons:
    vertices: Tensor  # (polygon, vertex, 2), anticlockwise, padded by repeating the first.
    counts: Tensor  # Of each polygon's vertices.
    makers: Tensor  # (polygon, vertex): the cut that made the edge to the next vertex, or BORDER.
    sources: Tensor  # Which of the first polygons each was cut from.

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: Any) -> "Polygons":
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

    def corners(self) -> tuple[Tensor, Tensor]:
        """The real vertices in a list, and the source of each."""
        return self.vertices[self.real], self.sources.repeat_interleave(self.counts)

    def spread(self, values: Tensor) -> Tensor:
        """Values listed for the real vertices, as (polygon, vertex, ...) with the padding."""
        return values[padding_index(self.counts, self.vertices.shape[1])]


def padding_index(counts: Tensor, width: int) -> Tensor:
    """Positions (row, width) in a list of rows of these lengths. Short rows repeat their first."""
    slots = torch.arange(width, device=counts.device)
    return (counts.cumsum(0) - counts)[:, None] + slots * (slots < counts[:, None])
