"""What every notebook needs around its protocols: parameters, sweeps, claims and the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from analysis.notebook import claims
from analysis.notebook.sweeps import sweep

if TYPE_CHECKING:
    from analysis.notebook import rules
    from analysis.notebook.study import Study

__all__ = ["Study", "claims", "rules", "sweep"]


def __getattr__(name: str) -> Any:
    # These two import torch, which a report of finished results does without.
    if name == "Study":
        return import_module("analysis.notebook.study").Study
    if name == "rules":
        return import_module("analysis.notebook.rules")
    raise AttributeError(f"module 'analysis.notebook' has no attribute {name!r}")
