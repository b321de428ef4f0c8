"""The closed forms' parameters: broadcast over a grid, and refused by name where impossible."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xarray as xr

_ROUNDING = 1e-12


class Grid(dict[str, np.ndarray]):
    """Each parameter as an array of one shape. A function ζ is kept aside as `zeta_of`."""

    def __init__(self, **arguments: Any) -> None:
        self.zeta_of: Callable[[int], float] | None = None
        if callable(arguments["zeta"]):
            self.zeta_of = arguments.pop("zeta")
        self._labelled = _labelled(arguments)
        self._settings = {name: float(v) for name, v in arguments.items() if np.ndim(v) == 0}
        super().__init__({name: array.values for name, array in self._labelled.items()})
        self.require_whole("classes", least=2)
        self.require_share("shift")
        if "zeta" in self:
            inside = (self["zeta"] >= 1 / self["classes"] - _ROUNDING) & (self["zeta"] <= 1)
            self.require("zeta", inside, "between 1 / classes and 1")

    def require(self, name: str, valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            raise ValueError(f"{name} must be {rule}, not {self[name][~valid].flat[0]:g}.")

    def require_whole(self, name: str, least: int = 0) -> None:
        values = self[name]
        whole = np.isfinite(values) & (values == values.round()) & (values >= least)
        self.require(name, whole, f"a whole number of at least {least}")

    def require_share(self, name: str) -> None:
        self.require(name, (self[name] >= 0) & (self[name] <= 1), "between 0 and 1")

    def result(self, accuracy: np.ndarray, agreement: np.ndarray) -> xr.Dataset:
        values = {"accuracy": accuracy, "agreement": agreement, "gap": agreement - accuracy}
        return xr.Dataset(
            {name: (self._labelled["classes"].dims, value) for name, value in values.items()},
            {name: c for array in self._labelled.values() for name, c in array.coords.items()},
            self._settings,
        )


def zeta_table(zeta: Callable[[int], float], most: Any, chance: Any) -> np.ndarray:
    """ζ(1), ..., ζ(most). `most` and `chance` may differ over a grid."""
    table = np.array([float(zeta(k)) for k in range(1, int(np.max(most)) + 1)])
    for k, value in enumerate(table, 1):
        if not value <= 1 + _ROUNDING or np.any((value < chance - _ROUNDING) & (k <= most)):
            raise ValueError(f"zeta({k}) is {value:g}, but must lie between 1 / classes and 1.")
    return table


def _labelled(arguments: dict[str, Any]) -> dict[str, xr.DataArray]:
    """DataArrays broadcast by name, and plain arrays among themselves as in NumPy."""
    arrays = {n: v.astype(float) for n, v in arguments.items() if isinstance(v, xr.DataArray)}
    plain = {
        name: np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value, float)
        for name, value in arguments.items()
        if name not in arrays
    }
    varied = [name for name, value in plain.items() if value.ndim]
    shape = np.broadcast_shapes(*(value.shape for value in plain.values()))
    for name, value in plain.items():
        if not value.ndim:
            arrays[name] = xr.DataArray(value)
        elif len(varied) == len(shape) == 1:
            arrays[name] = xr.DataArray(value, {name: value})
        else:
            arrays[name] = xr.DataArray(np.broadcast_to(value, shape))
    return dict(zip(arrays, xr.broadcast(*xr.align(*arrays.values(), join="exact")), strict=True))
