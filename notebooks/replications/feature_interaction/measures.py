"""Our statistics for the observations O.1 to O.3, which the paper shows as plots.

The head is the commonest tenth of the features, and the tail the rarer half. An example's
confidence is the share of trained members that get it right. ρ is Spearman's rank correlation.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.stats import spearmanr

from analysis import plotting
from analysis.features import plots
from analysis.notebook import Setting
from analysis.notebook.claims import Claim, pair
from replications.feature_interaction.base import BAR, study
from replications.feature_interaction.tensors import components, tensor_of

LABELS = {
    "count_correlation": "ρ(confidence, features)",
    "rare_correlation": "ρ(confidence, rare share)",
    "frequency_correlation": "ρ(frequency, models)",
    "rate_correlation": "ρ(rate, models)",
    "top_tenth_share": "top tenth's share",
    "head_frequency": "mean frequency in the head",
    "tail_frequency": "mean frequency in the tail",
    "effective": "effective number of features",
}
LONG_TAIL = 0.2  # The top tenth's share of all occurrences must pass twice an even share.


def rho(a: ArrayLike, b: ArrayLike) -> float:
    return spearmanr(a, b, nan_policy="omit").statistic


def ranked(tensor: xr.Dataset) -> xr.DataArray:
    """The share of the examples that hold each feature, commonest first."""
    frequency = np.sort(tensor.frequency.values)[::-1] / tensor.sizes["example"]
    return xr.DataArray(frequency, {"rank": range(len(frequency))})


def observations(tensor: xr.Dataset, share_right: xr.DataArray | None = None) -> xr.Dataset:
    frequency = ranked(tensor).values
    head, tail = frequency[: max(1, len(frequency) // 10)], frequency[len(frequency) // 2 :]
    found = {
        "n_clusters": len(frequency),
        "top_tenth_share": head.sum() / frequency.sum(),
        "head_frequency": head.mean(),
        "tail_frequency": tail.mean(),
        "frequency_correlation": rho(tensor.frequency, tensor.n_models),
        "rate_correlation": rho(tensor.member_rate, tensor.n_models),
        "corr_threshold": tensor.corr_threshold,
        "data_threshold": tensor.data_threshold,
    }
    if share_right is not None:
        found["count_correlation"] = rho(share_right, tensor.n_features)
        found["rare_correlation"] = rho(share_right, tensor.rare_share)
    return xr.Dataset(found)


def densities(tensor: xr.Dataset, share_right: xr.DataArray) -> xr.DataArray:
    """Each feature's share of all occurrences, where every member is right and elsewhere."""
    held, is_sure = tensor.in_example.values, share_right.values == 1
    order = np.argsort(-tensor.frequency.values, kind="stable")
    counts = xr.DataArray(
        [held[rows].sum(0)[order] for rows in (is_sure, ~is_sure)],
        {"answers": ["all right", "some wrong"], "rank": range(len(order))},
    )
    return counts / counts.sum("rank")


@study.shared
def summaries(p: Setting, seed: int, source: str) -> xr.Dataset:
    trained, tensor = components(p, seed)[0], tensor_of(p, seed, source)
    share_right = trained.get("confidence")
    found = observations(tensor, share_right).assign(frequency=ranked(tensor))
    if share_right is None:  # A regression has no right answers.
        return found
    nearest_quarter = (4 * share_right).round() / 4
    means = tensor[["n_features", "rare_share"]].groupby(nearest_quarter).mean()
    tail = densities(tensor, share_right).isel(rank=slice(tensor.sizes["feature"] // 2, None))
    return found.assign(
        mean_features=means.n_features,
        mean_rare_share=means.rare_share,
        rare_density=tail.sum("rank", skipna=False),
        train_accuracy=trained.train_accuracy,
    )


def beyond_controls(
    compare: Callable[..., Claim],
    statement: str,
    values: xr.DataArray,
    sources: Sequence[str] = ("noise", "untrained"),
) -> Iterable[Claim]:
    for source in sources:
        yield compare(
            f"{statement}, beyond the {source} control",
            *pair(values, source=["trained", source]),
            f"{LABELS[str(values.name)]}, trained against {source}",
        )


def at_highest(values: xr.DataArray, dimension: str) -> xr.DataArray:
    """Each repeat's value where the other repeats peak. Its own maximum would be biased upwards."""
    of_others = values.sum("repeat") - values.fillna(0)
    return values.isel({dimension: of_others.argmax(dimension)})


def draw_bar_of(name: str, ax: Axes) -> None:
    """Name the measure, and mark the value that the claims hold it against."""
    ax.set_ylabel(LABELS[name])
    if name == "top_tenth_share":
        ax.axhline(LONG_TAIL, label="least share for a long tail", **BAR)
    if name.endswith("correlation"):
        ax.axhline(0, label="no correlation", **plotting.REFERENCE)


def draw_measures(
    result: xr.Dataset, dimension: str, names: Sequence[str], axes: Sequence[Axes]
) -> None:
    for ax, name in zip(axes, names, strict=True):
        draw_bar_of(name, plots.plot_arms(result[name], dimension, ax=ax))


def draw_frequencies(result: xr.Dataset, hue: str, ax: Axes) -> None:
    in_all_repeats = result.frequency.where(result.frequency.notnull().all("repeat"))
    plotting.curves(in_all_repeats, "rank", hue, ax=ax)
    ax.set(xlabel="feature, commonest first", ylabel="share of examples that hold it", yscale="log")
