"""Whether members with similar features make similar mistakes (O.4)."""

from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from analysis import plotting
from analysis.notebook import Setting, claims, require
from analysis.notebook.claims import Claim
from replications.feature_interaction.base import base_cost, ensembles_cost, if_fitted, study
from replications.feature_interaction.tensors import of_classifiers, tensor_of
from replications.feature_interaction.voting import RESNET18_ON_CIFAR10

OVERLAPS = {"shared_features": "shared features", "soft_overlap": "soft overlap"}
N_SHUFFLES = 199


def floors(counts: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each number of shared features, and the least of the errors(..., pair) that go with it."""
    levels = np.unique(counts)
    return levels, np.stack([errors[..., counts == level].min(-1) for level in levels], -1)


def with_each(values: ArrayLike, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Spearman's ρ of the values with the first row, and with the others."""
    real, *shuffled = np.corrcoef(rankdata(values), rankdata(rows, axis=1))[0, 1:]
    return real, np.array(shuffled)


def over_pairs(tensor: xr.Dataset, seed: int) -> xr.Dataset:
    n, shuffler = tensor.sizes["model"], np.random.default_rng(seed)
    upper = np.triu_indices(n, 1)
    orders = [np.arange(n), *(shuffler.permutation(n) for _ in range(N_SHUFFLES))]
    errors = np.array([tensor.identical_error.values[np.ix_(o, o)][upper] for o in orders])
    result = tensor[["accuracy", "train_accuracy"]].drop_attrs()
    for name in ["shared_error", "identical_error", *OVERLAPS]:
        result[name] = "couple", tensor[name].values[upper]
    for name in OVERLAPS:
        real, shuffled = with_each(result[name], errors)
        chance = (1 + np.sum(shuffled >= real)) / len(orders) if np.isfinite(real) else np.nan
        result[f"{name}_correlation"], result[f"{name}_p"] = real, chance
    real, shuffled = with_each(*floors(result.shared_features.values, errors))
    return result.assign(floor_correlation=real, shuffled_floor_correlation=np.nanmean(shuffled))


def of_pairs(p: Setting, result: xr.Dataset, claim: Claim) -> Claim:
    reason = "Two members make only one pair. Raise members."
    return if_fitted(p, claim, result).given(result.sizes["couple"] > 1, reason)


def errors_follow(p: Setting, result: xr.Dataset, whose: str) -> Iterable[Claim]:
    for name, words in OVERLAPS.items():
        statement = f"{whose}, identical mistakes rise with {words}"
        control = "ρ over pairs of members, against 0"
        claim = claims.greater(statement, result[f"{name}_correlation"], 0, control)
        yield of_pairs(p, result, claim)


def draw_pairs(result: xr.Dataset) -> None:
    first, axes = result.isel(repeat=0), plotting.panels(2, sharey=True)
    errors = first.get("identical_error", first.shared_error)
    for ax, name in zip(axes, OVERLAPS, strict=True):
        ax.scatter(first[name], errors, 12, alpha=0.6, color=plotting.COLOURS[0], label="a pair")
        title = f"ρ = {first[f'{name}_correlation']:.2f}, p = {first[f'{name}_p']:.3f}"
        ax.set(
            xlabel=OVERLAPS[name],
            ylabel=str(errors.name).replace("_error", " mistakes"),
            title=title,
        )
        ax.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    axes[0].plot(*floors(first.shared_features.values, errors.values), "k", lw=1, label="floor")


def draw_beside(ax: Axes, measure: str, arms: Mapping[str, xr.DataArray]) -> None:
    plotting.dots(xr.Dataset(arms).to_dataarray("arm"), "arm", ax=ax)
    ax.set(xlabel="measured for", ylabel=measure)
    if measure.startswith("ρ"):
        ax.axhline(0, label="no correlation", **plotting.REFERENCE)


def draw_correlations(result: xr.Dataset, ax: Axes) -> None:
    arms = {
        words.replace(" ", "\n"): result[f"{name}_correlation"] for name, words in OVERLAPS.items()
    }
    draw_beside(ax, "ρ with identical mistakes", arms)


@study.experiment(needs=of_classifiers, cost=base_cost)
def shared_errors(p: Setting, seed: int) -> xr.Dataset:
    """Do models with similar features make the same mistakes?

    For each pair of members we count the identical mistakes, where both name the same wrong class,
    as a share of their mistakes. The floor is the least such share among the pairs that have a
    given number of features in common, and the paper finds that it rises with that number (O.4).

    Pairs are not independent, so we find what chance would give by shuffling the members. Our soft
    overlap, the mean squared correlation between two members' components, needs no threshold.
    """
    return over_pairs(tensor_of(p, seed), seed)


def spreads(result: xr.Dataset) -> list[xr.DataArray]:
    """Of the identical mistakes, among pairs that share few features and among the others."""
    is_few = result.shared_features < result.shared_features.mean("couple")
    return [result.identical_error.where(side).std("couple", ddof=1) for side in (is_few, ~is_few)]


@shared_errors.finish
def shared_errors_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    """Add the share of identical mistakes between members whose errors have nothing in common."""
    return result.assign(independent_error=(1 - result.accuracy) / (len(p.data.classes) - 1))


@shared_errors.claims
def shared_errors_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    claim = claims.greater(
        "The floor of identical mistakes rises with shared features",
        result.floor_correlation,
        result.shuffled_floor_correlation,
        "its ρ, against shuffled members",
    )
    yield of_pairs(p, result, claim.paper("O.4, Fig. 3c", "almost monotonically"))

    statement = "Identical mistakes vary more among pairs that share few features"
    few, many = spreads(result)
    claim = claims.greater(statement, few, many, "deviation, below the mean number against above")
    yield of_pairs(p, result, claim.paper("O.4, Fig. 3c", "a much larger variance"))

    claim = claims.greater(
        "Every pair makes identical mistakes more often than by chance",
        result.identical_error.min("couple"),
        result.independent_error,
        "against independent errors",
    )
    published = 0.35 - (1 - RESNET18_ON_CIFAR10[45000]) / 9
    claim = claim.paper("O.4, Fig. 3c", "at least 35% of their mistakes", effect=published)
    yield of_pairs(p, result, claim)
    yield from errors_follow(p, result, "In one architecture")


@shared_errors.figure
def shared_errors_figure(result: xr.Dataset, p: Setting) -> None:
    """Above: each pair of members in the first repeat, with their errors in common against their
    overlap. Below: what the claims compare, in every repeat."""
    draw_pairs(result)
    if "identical_error" not in result:
        return
    axes = plotting.panels(4, size=(11, 2.9))
    floor = {"members": result.floor_correlation, "shuffled": result.shuffled_floor_correlation}
    draw_beside(axes[0], "ρ(floor, shared features)", floor)
    few, many = spreads(result)
    draw_beside(axes[1], "deviation among pairs", {"few\nshared": few, "many\nshared": many})
    least = {"lowest pair": result.identical_error.min("couple")}
    if "independent_error" in result:  # Older results lack it.
        least["chance"] = result.independent_error
    draw_beside(axes[2], "identical mistakes", least)
    draw_correlations(result, axes[3])


def redesignable(p: Setting) -> None:
    require(not p.is_fixed, "It changes the network's depth, and this one is given.")
    of_classifiers(p)


@study.experiment(needs=redesignable, cost=lambda p: [*base_cost(p), *ensembles_cost(p, 1.4), 1])
def mixed(p: Setting, seed: int) -> xr.Dataset:
    """Do mistakes follow shared features more closely when the architectures differ?

    The paper says so (O.4). The depths in `mixed_depths` stand in for its different architectures,
    and the control is the usual ensemble, which has one depth. The measures are those of
    `shared_errors`.
    """
    alike, found = (over_pairs(tensor_of(p, seed, source), seed) for source in ("trained", "mixed"))
    fit = np.minimum(alike.train_accuracy, found.train_accuracy)  # The premise is of both arms.
    return found.assign(one_depth_correlation=alike.shared_features_correlation, train_accuracy=fit)


@mixed.claims
def mixed_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    claim = claims.greater(
        "Identical mistakes follow shared features more closely across architectures",
        result.shared_features_correlation,
        result.one_depth_correlation,
        "ρ, mixed depths against one",
    )
    yield of_pairs(p, result, claim.paper("O.4"))
    yield from errors_follow(p, result, "Across depths")


@mixed.figure
def mixed_figure(result: xr.Dataset, p: Setting) -> None:
    """Above: each pair of members in the first repeat, with their errors in common against their
    overlap. Below: the correlations in every repeat."""
    draw_pairs(result)
    left, right = plotting.panels(2, size=(9.2, 2.9))
    depths = {"mixed depths": result.shared_features_correlation}
    if "one_depth_correlation" in result:
        depths["one depth"] = result.one_depth_correlation
    draw_beside(left, "ρ(mistakes, shared features)", depths)
    draw_correlations(result, right)
