"""Which input directions can an architecture learn from? After Movahedi et al. (ICLR 2025)."""

from analysis.geometry.average import average_geometry
from analysis.geometry.evolution import geometry_evolution
from analysis.geometry.matrices import correlation, participation_ratio
from analysis.geometry.tasks import donut
from analysis.geometry.top import top_directions

__all__ = [
    "average_geometry",
    "correlation",
    "donut",
    "geometry_evolution",
    "participation_ratio",
    "top_directions",
]
