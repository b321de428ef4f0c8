"""What one trained model has learned, and where it will break. Nothing here trains."""

from analysis.inspection.export import suspects, write_suspects
from analysis.inspection.feeding import LAYOUTS
from analysis.inspection.findings import CHECKS, findings
from analysis.inspection.inspecting import earliest, inspect, members, prepared, trained
from analysis.inspection.readings import READINGS, estimate, layers, shift

__all__ = [
    "CHECKS",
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
    "suspects",
    "trained",
    "write_suspects",
]
