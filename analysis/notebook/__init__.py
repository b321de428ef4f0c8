"""What every notebook needs around its protocols: parameters, experiments, claims and widgets."""

from analysis.notebook.definitions import Replication
from analysis.notebook.experiments import require, skipping, sweep
from analysis.notebook.live import begin
from analysis.notebook.parameters import Basic, Common
from analysis.notebook.saving import shipped
from analysis.notebook.setting import Setting
from analysis.notebook.widgets import Playground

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
