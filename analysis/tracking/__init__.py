"""Run chosen instruments along your own training loop, or over its checkpoints."""

# ruff: noqa: F401
from analysis.tracking.readings import INSTRUMENTS
from analysis.tracking.tracker import Tracker, load_checkpoints, track_checkpoints
