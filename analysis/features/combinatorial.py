"""The combinatorial model of feature learning in closed form.

With two classes and no shift these are the paper's two propositions (§5.1). The rest is ours.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from analysis.features.grids import Grid, zeta_table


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
    sizes = {"t_d": t_d, "t_r": t_r, "n_d": n_d, "n_r": n_r, "c_d": c_d, "c_r": c_r}
    grid = two_type_grid(
        p_d=p_d, **sizes, capacity=capacity, zeta=zeta, classes=classes, shift=shift
    )
    return grid.result(*_expectations(grid, grid.zeta_of))


def two_type_grid(*, capacity: Any = None, c_d: Any = None, c_r: Any = None, **others: Any) -> Grid:
    """The checked parameters of `feature_model`, always with c_d and c_r."""
    if [capacity is None] * 2 != [c_d is not None, c_r is not None]:
        raise ValueError(
            "Give either capacity (over all classes), or both c_d and c_r (per class)."
        )
    held = {"c_d": c_d, "c_r": c_r} if capacity is None else {"capacity": capacity}
    order = ["p_d", "t_d", "t_r", "n_d", "n_r", "classes", *held, "shift", "zeta"]  # Of the axes.
    grid = Grid(**{name: (others | held)[name] for name in order})
    grid.require_share("p_d")
    for name in ["t_d", "t_r", "n_d", "n_r", *held]:
        grid.require_whole(name)
    source = ""
    if "capacity" in grid:
        grid.require("capacity", grid["capacity"] % grid["classes"] == 0, "a multiple of classes")
        per_class = grid["capacity"] / grid["classes"]
        grid["c_d"] = np.floor(grid["p_d"] * per_class + 0.5 + 1e-9)  # Halves round up.
        grid["c_r"] = per_class - grid["c_d"]
        source = " (lower capacity, which sets it)"
    for kind in "dr":
        total = f"t_{kind}"
        grid.require(f"n_{kind}", grid[f"n_{kind}"] <= grid[total], f"at most {total}")
        grid.require(f"c_{kind}", grid[f"c_{kind}"] <= grid[total], f"at most {total}{source}")
    return grid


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
    table = np.append(0, zeta_table(zeta, types[0][1] + types[1][1], chance))
    total = np.add.outer(np.arange(dominant.shape[-1]), np.arange(rare.shape[-1]))
    mean = ((dominant @ table[np.minimum(total, len(table) - 1)]) * rare).sum(-1)
    return mean - chance * (1 - dominant[..., 0] * rare[..., 0])


def _log_binomial(n: Any, k: Any) -> np.ndarray:
    from scipy.special import gammaln

    possible = (k >= 0) & (k <= n)
    n, k = n * possible, k * possible
    return np.where(possible, gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1), -np.inf)


def _overlap(shared: Any, t: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The chance that two random c-subsets of t have `shared` elements in common."""
    t = np.maximum(t, c)  # Where t < c no model can miss, and the value is not used.
    return np.exp(_log_binomial(c, shared) + _log_binomial(t - c, c - shared) - _log_binomial(t, c))
