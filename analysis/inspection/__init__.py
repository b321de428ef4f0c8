"""What one trained model has learned, and where it will break. Nothing here trains."""

from analysis.inspection.findings import findings
from analysis.inspection.layers import layers
from analysis.inspection.loading import trained
from analysis.inspection.preparing import prepared
from analysis.inspection.readers import LAYOUTS
from analysis.inspection.scores import estimate, shift
from analysis.inspection.whole import READINGS, earliest, inspect, members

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
