"""A result's score is its accuracy, or for a regression R², and its variables are named so."""

from typing import Any

import xarray as xr

from analysis.notebook.experiments import require


def kind(result: Any) -> str:
    """The ending of its name, in a Dataset or for what `training.evaluate` returns."""
    return "r2" if any(str(name).endswith("r2") for name in result) else "accuracy"


def of(result: xr.Dataset, part: str = "") -> xr.DataArray:
    """As in of(result, "test"), which is `test_accuracy` or `test_r2`."""
    return result[f"{part}_{kind(result)}".lstrip("_")]


def word(result: Any) -> str:
    return kind(result).replace("r2", "R²")


def needs_classes(p: Any) -> None:
    require(p.data.classes, "It needs classes, and this is a regression.")
