"""Run a protocol at every point of a grid and label what comes back."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import xarray as xr

from analysis.progress import progress
from analysis.results import stack

Protocol = Callable[..., Mapping[Any, Any]]


def sweep(protocol: Protocol, /, **dimensions: Iterable[Any]) -> xr.Dataset:
    """Call protocol(**point) for each combination of values, and join along the named dimensions.

    The protocol returns a Dataset, or a mapping of numbers and DataArrays.
    """
    grid = {name: [v] if isinstance(v, str) else list(v) for name, v in dimensions.items()}
    for name, values in grid.items():
        if not values or len(set(values)) < len(values):
            raise ValueError(f"{name} must have one or more different values, not {values}.")
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    results = []
    for point in progress(points, getattr(protocol, "__name__", "sweep")):
        try:
            results.append(protocol(**point))
        except Exception as error:
            error.add_note(f"At the sweep's point {point}.")
            raise
    return _joined(iter(results), list(grid.items()))


def _joined(results: Iterator[Any], grid: list[tuple[str, list[Any]]]) -> xr.Dataset:
    if not grid:
        result = next(results)
        return result if isinstance(result, xr.Dataset) else xr.Dataset(result)
    (name, values), *inner = grid
    return stack(name, {value: _joined(results, inner) for value in values})
