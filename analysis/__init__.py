"""Five instruments for asking what a neural network architecture will learn, and why."""

# ruff: noqa: F401
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors.
    from analysis import (
        data,
        features,
        forecast,
        geometry,
        gradients,
        guidance,
        models,
        partition,
        tracking,
        training,
    )
    from analysis.comparison import compare
    from analysis.inspection import inspect
    from analysis.report.saved import reopen
    from analysis.results import load, save

_HOMES = {
    "compare": "comparison",
    "inspect": "inspection",
    "load": "results",
    "reopen": "report.saved",
    "save": "results",
}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps torch out of `analysis --help`.
    if name in _HOMES:
        return getattr(import_module(f"analysis.{_HOMES[name]}"), name)
    if name in __dir__():
        return import_module(f"analysis.{name}")
    raise AttributeError(f"module 'analysis' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *(module.name for module in iter_modules(__path__) if module.name[0] != "_")]
