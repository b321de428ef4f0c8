"""What every notebook needs around its protocols: parameters, experiments, claims and widgets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.notebook.evidence import shipped as shipped
    from analysis.notebook.experiments import require as require
    from analysis.notebook.experiments import skipping as skipping
    from analysis.notebook.playground import Playground as Playground
    from analysis.notebook.replication import Replication as Replication
    from analysis.notebook.setting import Setting as Setting
    from analysis.notebook.sweeps import sweep as sweep

# Imported on first use, since `analysis list` and a merge of finished results do without torch.
_HOMES = {
    "Basic": "notebook.parameters",
    "Common": "notebook.parameters",
    "Playground": "notebook.playground",
    "Replication": "notebook.replication",
    "Setting": "notebook.setting",
    "begin": "notebook.live",
    "require": "notebook.experiments",
    "shipped": "notebook.evidence",
    "skipping": "notebook.experiments",
    "sweep": "notebook.sweeps",
}
__all__ = [*_HOMES, "claims", "scores"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"analysis.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"analysis.notebook.{name}")
    raise AttributeError(f"module 'analysis.notebook' has no attribute {name!r}")
