"""The combinatorial model with a whole spectrum of features in place of two types. It is ours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from analysis import checks
from analysis.features.grids import Grid, zeta_table

_NEGLIGIBLE = 1e-18  # ζ is not asked about overlaps that are less likely than this.


def spectrum_model(
    alpha: Any, beta: Any, *, zeta: Any, classes: Any = 2, shift: Any = 0.0
) -> xr.Dataset:
    """The expected `accuracy`, `agreement` and `gap` when features occur independently.

    Feature j of a class is in an example with probability alpha[j], and in a model with beta[j].
    The other arguments are those of `feature_model`, and broadcast.
    """
    chances = checked_spectra(alpha, beta)
    return _over(Grid(classes=classes, shift=shift, zeta=zeta), lambda point: chances)


def zipf_model(
    *, t: Any, n: Any, c: Any, exponent: Any, zeta: Any, classes: Any = 2, shift: Any = 0.0
) -> xr.Dataset:
    """`spectrum_model` on Zipf spectra of t features per class. All arguments broadcast.

    On average an example holds n of them and a model c. Set sizes are random, so exponent 0 is not
    the two-type model.
    """
    grid = Grid(t=t, n=n, c=c, exponent=exponent, classes=classes, shift=shift, zeta=zeta)
    grid.require_whole("t", least=1)
    for name in ("n", "c"):
        grid.require(name, (grid[name] >= 0) & (grid[name] <= grid["t"]), "between 0 and t")

    def spectra(point: dict[str, float]) -> list[np.ndarray]:
        return [zipf_spectrum(int(point["t"]), point[name], point["exponent"]) for name in "nc"]

    return _over(grid, spectra)


def zipf_spectrum(t: int, total: float, exponent: float) -> np.ndarray:
    """min(1, λ / j^exponent) for j = 1, ..., t, with λ such that they sum to `total`."""
    from scipy.optimize import brentq

    checks.real("total", total, 0, checks.whole("t", t), closed=True)
    decay = checks.real("exponent", exponent, closed=True) * np.log(np.arange(1, t + 1))
    if total in (0, t):
        return np.full(t, total / t)

    def spectrum(log_scale: float) -> np.ndarray:
        return np.exp(np.minimum(log_scale - decay, 0))

    ends = np.log(total / t) - 1, decay[-1]
    return spectrum(brentq(lambda s: spectrum(s).sum() - total, *ends, xtol=1e-14))


def checked_spectra(alpha: Any, beta: Any) -> list[np.ndarray]:
    spectra = [np.asarray(chances, float) for chances in (alpha, beta)]
    if spectra[0].ndim != 1 or spectra[0].shape != spectra[1].shape:
        shapes = [chances.shape for chances in spectra]
        raise ValueError(f"alpha and beta need one entry for each feature, not shapes {shapes}.")
    for name, chances in zip(["alpha", "beta"], spectra, strict=True):
        if not ((chances >= 0) & (chances <= 1)).all():
            raise ValueError(f"{name} holds probabilities, so each must be between 0 and 1.")
    return spectra


def _over(grid: Grid, spectra: Callable[[dict[str, float]], list[np.ndarray]]) -> xr.Dataset:
    values = np.empty((2, *grid["classes"].shape))
    for index in np.ndindex(grid["classes"].shape):
        point = {name: array[index].item() for name, array in grid.items()}
        (alpha, beta), zeta = spectra(point), grid.zeta_of or point["zeta"]
        # An example of unseen features is one that holds none of these.
        seen, unseen = (
            _expectations(a, beta, zeta, 1 / point["classes"]) for a in (alpha, 0 * alpha)
        )
        values[:, *index] = (1 - point["shift"]) * seen + point["shift"] * unseen
    return grid.result(*values)


def _expectations(alpha: np.ndarray, beta: np.ndarray, zeta: Any, chance: float) -> np.ndarray:
    miss = np.prod(1 - alpha * beta)
    # For each feature, the chance that it serves neither model, without and with both holding it.
    apart, shared = alpha * (1 - beta) ** 2 + (1 - alpha) * (1 - beta**2), (1 - alpha) * beta**2
    both_miss = np.prod(apart + shared)
    if callable(zeta):
        overlaps = np.ones(1)  # The chance that both miss and share k features.
        for factor in zip(apart, shared, strict=True):
            overlaps = np.convolve(overlaps, factor)
            overlaps = overlaps[: 1 + np.flatnonzero(overlaps > _NEGLIGIBLE).max(initial=0)]
        above_chance = overlaps[1:] @ (zeta_table(zeta, len(overlaps) - 1, chance) - chance)
    else:
        above_chance = (both_miss - np.prod(apart)) * (zeta - chance)
    both_hit = 1 - 2 * miss + both_miss
    return np.array([1 - miss * (1 - chance), chance + both_hit * (1 - chance) + above_chance])
