"""The combinatorial models played out by chance, as a check on their closed forms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from analysis import checks
from analysis.features.combinatorial import two_type_grid
from analysis.features.grids import Grid, zeta_table
from analysis.features.spectra import checked_spectra
from analysis.progress import progress
from analysis.runtime import derive_seed

Draw = Callable[[np.random.Generator, int], np.ndarray]  # Gives flags (draw, feature).

_CHUNK = 2**21  # Flags at a time.


def simulate_feature_model(
    *, classes: int = 2, shift: float = 0.0, draws: int = 100_000, seed: int = 0, **parameters: Any
) -> xr.Dataset:
    """Draw an example and two models of `feature_model`, `draws` times, for single values.

    Gives `accuracy`, `agreement` and `gap`, each with a standard error such as `gap_error`.
    """
    needed = {"p_d", "t_d", "t_r", "n_d", "n_r", "zeta"}
    if wrong := sorted((parameters.keys() - {"capacity", "c_d", "c_r"}) ^ needed):
        raise TypeError(f"{wrong} are missing or unknown. Give the arguments of feature_model.")
    grid = _single(two_type_grid(**parameters, classes=classes, shift=shift))

    def subsets(random: np.random.Generator, n: int, size: str) -> list[np.ndarray]:
        ranks = {kind: np.tile(np.arange(int(grid[f"t_{kind}"])), (n, 1)) for kind in "dr"}
        return [random.permuted(ranks[kind] < grid[f"{size}_{kind}"], axis=1) for kind in "dr"]

    def examples(random: np.random.Generator, n: int) -> np.ndarray:
        (dominant, rare), is_dominant = subsets(random, n, "n"), random.random((n, 1)) < grid["p_d"]
        return np.hstack([dominant & is_dominant, rare & ~is_dominant])

    def models(random: np.random.Generator, n: int) -> np.ndarray:
        return np.hstack(subsets(random, n, "c"))

    return _play(examples, models, int(grid["t_d"] + grid["t_r"]), grid, draws, seed)


def simulate_spectrum_model(
    alpha: Any,
    beta: Any,
    *,
    zeta: Any,
    classes: int = 2,
    shift: float = 0.0,
    draws: int = 100_000,
    seed: int = 0,
) -> xr.Dataset:
    """The same for `spectrum_model`."""

    def independently(chances: np.ndarray) -> Draw:
        return lambda random, n: random.random((n, len(chances))) < chances

    examples, models = map(independently, checked_spectra(alpha, beta))
    grid = _single(Grid(classes=classes, shift=shift, zeta=zeta))
    return _play(examples, models, len(alpha), grid, draws, seed)


def _single(grid: Grid) -> Grid:
    if grid["classes"].ndim:
        raise ValueError("The simulator takes single values. Call it for each point of a grid.")
    return grid


def _play(
    examples: Draw, models: Draw, n_features: int, grid: Grid, draws: int, seed: int
) -> xr.Dataset:
    random, classes = np.random.default_rng(derive_seed(seed, "simulation")), int(grid["classes"])
    size, chance = max(1, _CHUNK // max(n_features, 1)), 1 / classes
    zeta = grid.zeta_of or (lambda k: grid["zeta"].item())
    sums = np.zeros((2, 3))
    for start in progress(range(0, checks.whole("draws", draws, least=2), size), "simulating"):
        n = min(size, draws - start)
        example = examples(random, n) & (random.random((n, 1)) >= grid["shift"])
        pair = np.stack([models(random, n), models(random, n)])
        hit, shared = (pair & example).any(2), pair.all(0).sum(1)
        guess = random.integers(classes, size=(2, n))
        # Copying at this rate keeps each guess uniform, and makes the two agree at the rate ζ.
        agree = np.append(chance, zeta_table(zeta, shared.max(), chance))[shared]
        copies = ~hit.any(0) & (random.random(n) < (agree - chance) / (1 - chance))
        guess[1, copies] = guess[0, copies]
        answer = np.where(hit, 0, guess)  # The example is of class 0.
        right, alike = (answer == 0).mean(0), answer[0] == answer[1]
        outcomes = np.stack([right, alike, alike - right])
        sums += [outcomes.sum(1), np.square(outcomes).sum(1)]
    means, squares = sums / draws
    errors = np.sqrt(np.maximum(squares - means**2, 0) / (draws - 1))
    result: dict[str, float] = {}
    for name, mean, error in zip(["accuracy", "agreement", "gap"], means, errors, strict=True):
        result |= {name: mean, f"{name}_error": error}
    return xr.Dataset(result, attrs={"draws": draws, "seed": seed})
