"""What every notebook needs around its protocols: parameters, experiments, claims and widgets."""

from importlib import import_module
from typing import Any

# Imported on first use, since `analysis list` and a merge of finished results do without torch.
_HOMES = {
    "Basic": "notebook.parameters",
    "Common": "notebook.parameters",
    "begin": "notebook.live",
    "require": "notebook.experiments",
    "skipping": "notebook.experiments",
    "sweep": "notebook.sweeps",
    "Study": "legacy.study",
}
__all__ = [*_HOMES, "claims", "rules", "scores"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"analysis.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"analysis.notebook.{name}")
    raise AttributeError(f"module 'analysis.notebook' has no attribute {name!r}")
