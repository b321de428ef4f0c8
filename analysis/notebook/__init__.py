"""What every notebook needs around its protocols: parameters, sweeps, claims and the result."""

from analysis.notebook import claims, rules
from analysis.notebook.study import Study
from analysis.notebook.sweeps import sweep

__all__ = ["Study", "claims", "rules", "sweep"]
