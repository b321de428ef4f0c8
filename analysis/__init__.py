"""Five instruments for asking what a neural network architecture will learn, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from analysis.inspection import inspect
    from analysis.report.saved import reopen
    from analysis.results import load, save

__all__ = [
    "data",
    "features",
    "forecast",
    "geometry",
    "gradients",
    "guidance",
    "inspect",
    "load",
    "models",
    "partition",
    "reopen",
    "save",
    "tracking",
    "training",
]


def __getattr__(name: str) -> Any:
    # Importing on first use keeps torch out of `analysis --help`.
    if name in ("load", "save"):
        return getattr(import_module("analysis.results"), name)
    if name == "inspect":
        return import_module("analysis.inspection").inspect
    if name == "reopen":
        return import_module("analysis.report.saved").reopen
    if name in __all__:
        return import_module(f"analysis.{name}")
    raise AttributeError(f"module 'analysis' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
