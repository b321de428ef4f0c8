"""Where does a network put its nonlinearity, and when? After Humayun et al. (2023, 2024)."""

from analysis.partition.complexity import complexity_map, deformation, local_complexity, phases
from analysis.partition.decisions import band_ratio, boundary_points, boundary_ratio, pgd_accuracy
from analysis.partition.neighbourhoods import random_frame, usual_radius
from analysis.partition.slices import count_regions, plane_through, slice_partition
from analysis.partition.tracing import NotPiecewiseLinearError, TooManyRegionsError

__all__ = [
    "NotPiecewiseLinearError",
    "TooManyRegionsError",
    "band_ratio",
    "boundary_points",
    "boundary_ratio",
    "complexity_map",
    "count_regions",
    "deformation",
    "local_complexity",
    "pgd_accuracy",
    "phases",
    "plane_through",
    "random_frame",
    "slice_partition",
    "usual_radius",
]
