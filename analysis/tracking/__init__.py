"""Run chosen instruments along your own training loop, or over its checkpoints."""

from analysis.tracking.checkpoints import load_checkpoints, track_checkpoints
from analysis.tracking.readings import INSTRUMENTS
from analysis.tracking.tracker import Tracker

__all__ = ["INSTRUMENTS", "Tracker", "load_checkpoints", "track_checkpoints"]
