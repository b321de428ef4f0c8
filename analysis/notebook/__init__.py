"""What every notebook needs around its protocols: parameters, experiments, claims and widgets."""

from analysis.notebook.experiments import require, skipping, sweep
from analysis.notebook.live import Replication, begin
from analysis.notebook.parameters import Basic, Common
from analysis.notebook.playground import Playground
from analysis.notebook.saving import shipped
from analysis.notebook.setting import Setting

__all__ = [
    "Basic",
    "Common",
    "Playground",
    "Replication",
    "Setting",
    "begin",
    "require",
    "shipped",
    "skipping",
    "sweep",
]
