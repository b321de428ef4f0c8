"""Run chosen instruments along your own training loop, or over its checkpoints."""

from analysis.tracking.readings import INSTRUMENTS
from analysis.tracking.tracker import Tracker, load_checkpoints, track_checkpoints

__all__ = ["INSTRUMENTS", "Tracker", "load_checkpoints", "track_checkpoints"]
