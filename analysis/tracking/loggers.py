"""Hand a measurement's single numbers to any logger."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import xarray as xr

from analysis.tracking.readings import COMPARISONS

Log = Callable[[dict[str, float], int], Any]


def scalars_of(group: str, found: xr.Dataset) -> dict[str, float]:
    """As `group/variable`. Of the layers' similarities, that of the last two stands for all."""
    if "similarity" in found and found.similarity.ndim == 2:
        found = found.assign(last_similarity=found.similarity[-1, -1])
    single = {n: v.item() for n, v in found.items() if not v.ndim and v.dtype.kind in "biuf"}
    told = {n: v for n, v in single.items() if not (n in COMPARISONS and math.isnan(v))}
    return {f"{group}/{name}": float(value) for name, value in told.items()}


def as_functions(log: Any) -> list[Log]:
    given = [] if log is None else log if isinstance(log, list | tuple) else [log]
    return [*map(_as_function, given)]


def send(loggers: list[Log], scalars: dict[str, float], step: int, *, is_first: bool) -> None:
    """A logger that has worked before and then fails does not end the training."""
    for log in loggers:
        try:
            log(scalars.copy(), step)
        except Exception as error:
            if is_first:
                raise
            warnings.warn(f"Step {step} was not logged: {error!r}", stacklevel=4)


def _as_function(logger: Any) -> Log:
    def to_tensorboard(scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            logger.add_scalar(name, value, step)
        logger.flush()

    if hasattr(logger, "log_metrics"):
        return lambda scalars, step: logger.log_metrics(scalars, step=step)
    if hasattr(logger, "add_scalar"):
        return to_tensorboard
    if callable(logger):
        return logger
    raise TypeError(
        f"log is a {type(logger).__name__}. Give a function(scalars, step), a SummaryWriter or a "
        "Lightning logger."
    )
