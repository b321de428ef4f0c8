"""Where does a network put its nonlinearity, and when? After Humayun et al. (2023, 2024)."""

from analysis.partition.complexity import local_complexity
from analysis.partition.slices import TooManyRegionsError, plane_through, slice_partition

__all__ = ["TooManyRegionsError", "local_complexity", "plane_through", "slice_partition"]
