"""The combinatorial model of feature learning in closed form. The derivation is ours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy.special import gammaln

Grid = dict[str, np.ndarray]


def feature_model(
    *,
    p_d: Any,
    t_d: Any,
    t_r: Any,
    n_d: Any,
    n_r: Any,
    zeta: Any,
    capacity: Any = None,
    c_d: Any = None,
    c_r: Any = None,
    classes: Any = 2,
    shift: Any = 0.0,
) -> xr.Dataset:
    """The expected `accuracy`, `agreement` and their `gap`. Arrays and DataArrays broadcast.

    Each class owns t_d dominant and t_r rare features. An example holds n_d dominant ones with
    probability p_d, and otherwise n_r rare ones. A model holds c_d and c_r per class, or splits
    `capacity`, which is over all classes, in the ratio p_d to 1 − p_d. It is right if it holds any
    feature of the example, and otherwise guesses. Two guessing models that share k ≥ 1 features
    agree with probability `zeta`, a number or a function of k. A share `shift` of the examples
    holds only features that no model has.
    """
    if [capacity is None] * 2 != [c_d is not None, c_r is not None]:
        raise ValueError(
            "Give either capacity (over all classes), or both c_d and c_r (per class)."
        )
    arguments = {"p_d": p_d, "t_d": t_d, "t_r": t_r, "n_d": n_d, "n_r": n_r, "classes": classes}
    arguments |= {"c_d": c_d, "c_r": c_r} if capacity is None else {"capacity": capacity}
    arguments |= {"shift": shift} if callable(zeta) else {"shift": shift, "zeta": zeta}
    labelled = _labelled(arguments)
    grid = {name: array.values for name, array in labelled.items()}
    _check_and_complete(grid)
    accuracy, agreement = _expectations(grid, zeta if callable(zeta) else None)
    like = labelled["p_d"]
    values = {"accuracy": accuracy, "agreement": agreement, "gap": agreement - accuracy}
    return xr.Dataset(
        {name: (like.dims, value) for name, value in values.items()},
        {name: c for array in labelled.values() for name, c in array.coords.items()},
        {name: float(v) for name, v in arguments.items() if np.ndim(v) == 0},
    )


def _expectations(grid: Grid, zeta: Callable[[int], float] | None) -> tuple[np.ndarray, np.ndarray]:
    chance, seen = 1 / grid["classes"], 1 - grid["shift"]
    # The share of each kind of example, and its numbers of dominant and rare features.
    kinds: list[tuple[Any, Any, Any]] = [
        (seen * grid["p_d"], grid["n_d"], 0),
        (seen * (1 - grid["p_d"]), 0, grid["n_r"]),
        (grid["shift"], 0, 0),
    ]
    accuracy, agreement = chance.copy(), chance.copy()
    for share, n_d, n_r in kinds:
        # A model that misses draws all its features from those outside the example.
        dominant, rare = (grid["t_d"] - n_d, grid["c_d"]), (grid["t_r"] - n_r, grid["c_r"])
        miss = np.exp(
            _log_binomial(*dominant)
            + _log_binomial(*rare)
            - _log_binomial(grid["t_d"], grid["c_d"])
            - _log_binomial(grid["t_r"], grid["c_r"])
        )
        if zeta is None:
            above_chance = (grid["zeta"] - chance) * (
                1 - _overlap(0, *dominant) * _overlap(0, *rare)
            )
        else:
            above_chance = _mean_excess(zeta, chance, dominant, rare)
        accuracy = accuracy + share * (1 - miss) * (1 - chance)
        agreement = agreement + share * ((1 - miss) ** 2 * (1 - chance) + miss**2 * above_chance)
    return accuracy, agreement


def _mean_excess(
    zeta: Callable[[int], float], chance: np.ndarray, *types: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """The mean of ζ(k) − chance, where k sums the overlaps in dominant and in rare features."""
    dominant, rare = (
        _overlap(np.arange(c.max() + 1), t[..., None], c[..., None]) for t, c in types
    )
    most = types[0][1] + types[1][1]
    table = np.array([0, *(float(zeta(k)) for k in range(1, int(most.max()) + 1))])
    for k, value in enumerate(table[1:], 1):
        if not value <= 1 + 1e-12 or ((value < chance - 1e-12) & (k <= most)).any():
            raise ValueError(f"zeta({k}) is {value:g}, but must lie between 1 / classes and 1.")
    total = np.add.outer(np.arange(dominant.shape[-1]), np.arange(rare.shape[-1]))
    mean = ((dominant @ table[np.minimum(total, len(table) - 1)]) * rare).sum(-1)
    return mean - chance * (1 - dominant[..., 0] * rare[..., 0])


def _log_binomial(n: Any, k: Any) -> np.ndarray:
    possible = (k >= 0) & (k <= n)
    n, k = n * possible, k * possible
    return np.where(possible, gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1), -np.inf)


def _overlap(shared: Any, t: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The chance that two random c-subsets of t have `shared` elements in common."""
    t = np.maximum(t, c)  # Where t < c no model can miss, and the value is not used.
    return np.exp(_log_binomial(c, shared) + _log_binomial(t - c, c - shared) - _log_binomial(t, c))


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


def _check_and_complete(grid: Grid) -> None:
    def require(name: str, valid: np.ndarray, rule: str) -> None:
        if not valid.all():
            raise ValueError(f"{name} must be {rule}, not {grid[name][~valid].flat[0]:g}.")

    for name, values in grid.items():
        if name in ("p_d", "shift"):
            require(name, (values >= 0) & (values <= 1), "between 0 and 1")
        elif name != "zeta":
            least = 2 if name == "classes" else 0
            whole = np.isfinite(values) & (values == values.round()) & (values >= least)
            require(name, whole, f"a whole number of at least {least}")
    source = ""
    if "capacity" in grid:
        require("capacity", grid["capacity"] % grid["classes"] == 0, "a multiple of classes")
        per_class = grid["capacity"] / grid["classes"]
        grid["c_d"] = np.floor(grid["p_d"] * per_class + 0.5 + 1e-9)  # Halves round up.
        grid["c_r"] = per_class - grid["c_d"]
        source = " (lower capacity, which sets it)"
    for kind in "dr":
        require(f"n_{kind}", grid[f"n_{kind}"] <= grid[f"t_{kind}"], f"at most t_{kind}")
        require(f"c_{kind}", grid[f"c_{kind}"] <= grid[f"t_{kind}"], f"at most t_{kind}{source}")
    if "zeta" in grid:
        inside = (grid["zeta"] >= 1 / grid["classes"] - 1e-12) & (grid["zeta"] <= 1)
        require("zeta", inside, "between 1 / classes and 1")
