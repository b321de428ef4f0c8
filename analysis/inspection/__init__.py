"""What one trained model has learned, and where it will break. Nothing here trains."""

from analysis.inspection.feeding import LAYOUTS
from analysis.inspection.findings import findings
from analysis.inspection.inspecting import earliest, inspect, members, prepared, trained
from analysis.inspection.readings import READINGS, estimate, layers, shift

__all__ = [
    "LAYOUTS",
    "READINGS",
    "earliest",
    "estimate",
    "findings",
    "inspect",
    "layers",
    "members",
    "prepared",
    "shift",
    "trained",
]
