"""A result's score is its accuracy, or for a regression R², and its variables are named so."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.stats import binomtest

from analysis.notebook import claims
from analysis.notebook.experiments import require


def kind(result: Any) -> str:
    """The ending of its name, in a Dataset or for what `training.evaluate` returns."""
    return "r2" if any(str(name).endswith("r2") for name in result) else "accuracy"


def of(result: xr.Dataset, part: str = "") -> xr.DataArray:
    """As in of(result, "test"), which is `test_accuracy` or `test_r2`."""
    return result[f"{part}_{kind(result)}".lstrip("_")]


def word(result: Any) -> str:
    return kind(result).replace("r2", "R²")


def interval(values: xr.DataArray, examples: int | None = None) -> tuple[float, float]:
    """The 95% interval of a score's mean over the repeats, within the range that a score can have.

    Repeats can agree exactly on a few `examples`, so an accuracy's also covers the binomial one.
    """
    is_r2 = kind([values.name]) == "r2"
    mean = claims.greater("", values, 0, "").between(-np.inf if is_r2 else 0, 1)
    if is_r2 or not examples or np.isnan(mean.low):
        return mean.low, mean.high
    exact = binomtest(round(mean.effect * examples), examples).proportion_ci()
    return min(mean.low, exact.low), max(mean.high, exact.high)


def needs_classes(p: Any) -> None:
    require(p.data.classes, "It needs classes, and this is a regression.")
