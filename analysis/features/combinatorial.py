"""The combinatorial model of feature learning, in closed form and played out by chance.

With two classes and no shift, `feature_model` is the paper's two propositions (§5.1). The rest is
ours, and so are the models with a whole spectrum of features in place of two types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from analysis import checks
from analysis.progress import progress
from analysis.runtime import derive_seed

Count = np.ndarray | int
Zeta = Callable[[int], float]
Draw = Callable[[np.random.Generator, int], np.ndarray]  # Gives flags (draw, feature).

_ROUNDING = 1e-12
_NEGLIGIBLE = 1e-18  # ζ is not asked about overlaps that are less likely than this.
_CHUNK = 2**21  # Flags that are simulated at a time.


class Grid(dict[str, np.ndarray]):
    """Each parameter as an array of one shape. A function ζ is kept aside as `zeta_of`."""

    def __init__(self, **arguments: Any) -> None:
        self.zeta_of: Zeta | None = arguments.pop("zeta") if callable(arguments["zeta"]) else None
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


def _zeta_table(zeta: Zeta, most: Count, chance: np.ndarray | float) -> np.ndarray:
    """ζ(1), ..., ζ(most). `most` and `chance` may differ over a grid."""
    table = np.array([float(zeta(k)) for k in range(1, int(np.max(most)) + 1)])
    for k, value in enumerate(table, 1):
        if not value <= 1 + _ROUNDING or np.any((value < chance - _ROUNDING) & (k <= most)):
            raise ValueError(f"zeta({k}) is {value:g}, but must lie between 1 / classes and 1.")
    return table


def _labelled(arguments: dict[str, Any]) -> dict[str, xr.DataArray]:
    """DataArrays broadcast by name, and plain arrays among themselves as in NumPy."""
    arrays = {n: v.astype(float) for n, v in arguments.items() if isinstance(v, xr.DataArray)}
    plain = {n: np.asarray(v, float) for n, v in arguments.items() if n not in arrays}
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
    sizes = {"p_d": p_d, "t_d": t_d, "t_r": t_r, "n_d": n_d, "n_r": n_r, "c_d": c_d, "c_r": c_r}
    grid = _two_type_grid(**sizes, capacity=capacity, zeta=zeta, classes=classes, shift=shift)
    chance, seen = 1 / grid["classes"], 1 - grid["shift"]
    # The share of each kind of example, and its numbers of dominant and rare features.
    kinds: list[tuple[np.ndarray, Count, Count]] = [
        (seen * grid["p_d"], grid["n_d"], 0),
        (seen * (1 - grid["p_d"]), 0, grid["n_r"]),
        (grid["shift"], 0, 0),
    ]
    accuracy, agreement = chance, chance
    for share, n_dominant, n_rare in kinds:
        miss = _overlap(0, grid["t_d"], grid["c_d"], n_dominant)
        miss = miss * _overlap(0, grid["t_r"], grid["c_r"], n_rare)
        above_chance = _excess(grid, grid["t_d"] - n_dominant, grid["t_r"] - n_rare)
        accuracy = accuracy + share * (1 - miss) * (1 - chance)
        agreement = agreement + share * ((1 - miss) ** 2 * (1 - chance) + miss**2 * above_chance)
    return grid.result(accuracy, agreement)


def _two_type_grid(**given: Any) -> Grid:
    """The checked parameters of `feature_model`, always with c_d and c_r."""
    held = [name for name in ("capacity", "c_d", "c_r") if given.get(name) is not None]
    if held not in (["capacity"], ["c_d", "c_r"]):
        raise ValueError(
            "Give either capacity (over all classes), or both c_d and c_r (per class)."
        )
    order = ["p_d", "t_d", "t_r", "n_d", "n_r", "classes", *held, "shift", "zeta"]  # Of the axes.
    grid = Grid(**{name: given[name] for name in order})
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


def _excess(grid: Grid, t_d: np.ndarray, t_r: np.ndarray) -> np.ndarray:
    """The mean of ζ(k) − chance, for two models that draw from t_d and t_r features and share k."""
    chance, types = 1 / grid["classes"], [(t_d, grid["c_d"]), (t_r, grid["c_r"])]
    share_any = 1 - np.prod([_overlap(0, t, c, c) for t, c in types], axis=0)
    if grid.zeta_of is None:
        return (grid["zeta"] - chance) * share_any
    dominant, rare = (
        _overlap(np.arange(c.max() + 1), t[..., None], c[..., None], c[..., None]) for t, c in types
    )
    table = np.append(0, _zeta_table(grid.zeta_of, grid["c_d"] + grid["c_r"], chance))
    total = np.add.outer(np.arange(dominant.shape[-1]), np.arange(rare.shape[-1]))
    mean = ((dominant @ table[np.minimum(total, len(table) - 1)]) * rare).sum(-1)
    return mean - chance * share_any


def _overlap(shared: Count, t: np.ndarray, a: np.ndarray, b: Count) -> np.ndarray:
    """The chance that random subsets of a and b out of t have `shared` elements in common."""
    t = np.maximum(t, a)  # Where t < a no model can miss, and the value is not used.
    return np.exp(_log_binomial(b, shared) + _log_binomial(t - b, a - shared) - _log_binomial(t, a))


def _log_binomial(n: Count, k: Count) -> np.ndarray:
    from scipy.special import gammaln

    possible = (k >= 0) & (k <= n)
    n, k = n * possible, k * possible
    return np.where(possible, gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1), -np.inf)


def spectrum_model(
    alpha: ArrayLike, beta: ArrayLike, *, zeta: Any, classes: Any = 2, shift: Any = 0.0
) -> xr.Dataset:
    """The expected `accuracy`, `agreement` and `gap` when features occur independently.

    Feature j of a class is in an example with probability alpha[j], and in a model with beta[j].
    The other arguments are those of `feature_model`, and broadcast.
    """
    chances = _checked_spectra(alpha, beta)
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


def _checked_spectra(alpha: ArrayLike, beta: ArrayLike) -> list[np.ndarray]:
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
        seen, unseen = (_expected(a, beta, zeta, 1 / point["classes"]) for a in (alpha, 0 * alpha))
        values[:, *index] = (1 - point["shift"]) * seen + point["shift"] * unseen
    return grid.result(*values)


def _expected(alpha: np.ndarray, beta: np.ndarray, zeta: Zeta | float, chance: float) -> np.ndarray:
    miss = np.prod(1 - alpha * beta)
    # For each feature, the chance that it serves neither model, without and with both holding it.
    apart, shared = alpha * (1 - beta) ** 2 + (1 - alpha) * (1 - beta**2), (1 - alpha) * beta**2
    both_miss = np.prod(apart + shared)
    if callable(zeta):
        overlaps = np.ones(1)  # The chance that both miss and share k features.
        for factor in zip(apart, shared, strict=True):
            overlaps = np.convolve(overlaps, factor)
            overlaps = overlaps[: 1 + np.flatnonzero(overlaps > _NEGLIGIBLE).max(initial=0)]
        above_chance = overlaps[1:] @ (_zeta_table(zeta, len(overlaps) - 1, chance) - chance)
    else:
        above_chance = (both_miss - np.prod(apart)) * (zeta - chance)
    both_hit = 1 - 2 * miss + both_miss
    return np.array([1 - miss * (1 - chance), chance + both_hit * (1 - chance) + above_chance])


def simulate_feature_model(
    *, classes: int = 2, shift: float = 0.0, draws: int = 100_000, seed: int = 0, **parameters: Any
) -> xr.Dataset:
    """Draw an example and two models of `feature_model`, `draws` times, for single values.

    Gives `accuracy`, `agreement` and `gap`, each with a standard error such as `gap_error`.
    """
    needed = {"p_d", "t_d", "t_r", "n_d", "n_r", "zeta"}
    if wrong := sorted((parameters.keys() - {"capacity", "c_d", "c_r"}) ^ needed):
        raise TypeError(f"{wrong} are missing or unknown. Give the arguments of feature_model.")
    grid = _single(_two_type_grid(**parameters, classes=classes, shift=shift))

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
    alpha: ArrayLike,
    beta: ArrayLike,
    *,
    zeta: Zeta | float,
    classes: int = 2,
    shift: float = 0.0,
    draws: int = 100_000,
    seed: int = 0,
) -> xr.Dataset:
    """The same for `spectrum_model`."""

    def independently(chances: np.ndarray) -> Draw:
        return lambda random, n: random.random((n, len(chances))) < chances

    examples, models = map(independently, _checked_spectra(alpha, beta))
    grid = _single(Grid(classes=classes, shift=shift, zeta=zeta))
    return _play(examples, models, np.size(alpha), grid, draws, seed)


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
        agree = np.append(chance, _zeta_table(zeta, shared.max(), chance))[shared]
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
