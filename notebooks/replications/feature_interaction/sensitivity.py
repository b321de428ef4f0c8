"""Whether the observations depend on the thresholds, and two explorers of the tensor."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from analysis import features, plotting
from analysis.features import plots
from analysis.notebook import Setting, claims, kinds, require, widgets
from analysis.notebook.claims import Claim
from replications.feature_interaction.base import base_cost, if_fitted, study
from replications.feature_interaction.measures import LABELS, LONG_TAIL, draw_bar_of, observations
from replications.feature_interaction.tensors import of_classifiers, tensor_of, usable_k

study.parameter(
    "corr_percentiles",
    [90, 95, 99, 99.5],
    "Compared in the experiment thresholds.",
    kinds.several(kinds.real(0, 100)),
)
study.parameter(
    "data_percentiles", [80, 90, 95, 99], "Compared there too.", kinds.several(kinds.real(0, 100))
)


SIGNS = {"count_correlation": -1, "rare_correlation": -1, "frequency_correlation": 1}


def fewer_components(p: Setting) -> list[int]:
    """With too few, a high percentile would fall on their correlations with themselves."""
    most, above = usable_k(p), 100 - p.corr_percentiles[-1]
    counts = sorted({max(1, most // 5), max(1, 2 * most // 5), most})
    return [count for count in counts if p.members * count * above > 100] or [most]


@study.experiment(
    k=fewer_components,
    corr_percentile=lambda p: p.corr_percentiles,
    data_percentile=lambda p: p.data_percentiles,
    needs=of_classifiers,
    cost=lambda p: [*base_cost(p), 0.3 * len(p.corr_percentiles) * len(p.data_percentiles)],
)
def thresholds(p: Setting, seed: int, k: int, **percentiles: float) -> xr.Dataset:
    """Do the observations survive other thresholds?

    Two thresholds make the features: how strongly components must correlate to be one feature, and
    how high a score must be for an example to hold it. The authors tell their reviewers that the
    choice does not matter. Each claim takes the least favourable cell of a grid over
    `corr_percentiles` and `data_percentiles`. We also try fewer components.
    """
    with p.naming(corr_percentile="corr_percentiles"):
        tensor = tensor_of(p.but(**percentiles), seed, k=k)
    return observations(tensor, tensor.confidence).assign(train_accuracy=tensor.train_accuracy)


def keeps_sign(name: str, cells: xr.Dataset, where: str) -> Claim:
    statement, by_repeat = f"{LABELS[name]} keeps its sign {where}", cells[name].groupby("repeat")
    if SIGNS[name] > 0:
        return claims.greater(statement, by_repeat.min(...), 0, "worst cell")
    return claims.less(statement, by_repeat.max(...), 0, "worst cell")


@thresholds.claims
def thresholds_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    usual = result.isel(k=-1)
    worst = usual.top_tenth_share.min(["corr_percentile", "data_percentile"])
    control = f"top tenth's share in the worst cell, against {LONG_TAIL}"
    tail = claims.greater("The long tail stays at all thresholds", worst, LONG_TAIL, control)
    for claim in [tail, *(keeps_sign(name, usual, "at all thresholds") for name in SIGNS)]:
        yield if_fitted(p, claim.reviewer("A reply"), result)

    nearest = result.sel(p.pick("corr_percentile", "data_percentile"), method="nearest")
    claim = keeps_sign("count_correlation", nearest, "with fewer components")
    yield claim.given(result.sizes["k"] > 1, "Fewer would be too few. Raise k or members.")


@thresholds.figure
def thresholds_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """The measures behind O.1 to O.3 at both percentiles, with a row for each number of components.
    The table is at the largest k and a data percentile near 90."""
    names, counts = ["top_tenth_share", *SIGNS], result.k.values[::-1]
    size = 11, 0.6 + 2.5 * len(counts)
    axes = plotting.panels(len(counts) * len(names), across=len(names), size=size, sharey="col")
    for ax, (count, name) in zip(axes, product(counts, names), strict=True):
        values = result[name].sel(k=count)
        plotting.curves(values, "data_percentile", "corr_percentile", ax=ax, marker=".")
        draw_bar_of(name, ax)
        ax.set_title(f"k = {count}")
        ax.tick_params(labelleft=True)
    usual = result.isel(k=-1, drop=True).sel(data_percentile=90, method="nearest", drop=True)
    table = usual[["n_clusters", *names]].mean("repeat").to_pandas().round(2)
    yield table.rename(columns=LABELS | {"n_clusters": "features"})


def explored(results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """The first repeat's components, on the few test examples that `interaction` keeps."""
    require("score" in results.get("interaction", ()), "Run interaction, and then this cell.")
    kept = results["interaction"][["score", "correlation"]]
    return kept.rename(explored="example").astype("float32")


@study.view
def other_thresholds(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """Who holds which feature, and how frequent the features are, at the chosen thresholds."""
    kept = explored(results)
    most = kept.sizes["component"]

    def draw(figure: Figure, k: int, **percentiles: float) -> None:
        tensor = features.tensor_of_components(kept, k=k, **percentiles)
        left, right = plotting.panels(2, figure)
        plots.plot_ownership(tensor, ax=left)
        title = f"correlation {tensor.corr_threshold:.2f}, score {tensor.data_threshold:.2f}"
        plots.plot_frequency(tensor, ax=right).set_title(f"thresholds: {title}")

    yield widgets.Explorer(
        draw,
        (10, 3.6),
        k=(sorted({max(1, most * fifths // 5) for fifths in range(1, 6)}), most),
        corr_percentile=(sorted({*p.corr_percentiles, p.corr_percentile}), p.corr_percentile),
        data_percentile=(sorted({*p.data_percentiles, p.data_percentile}), p.data_percentile),
    )


@study.view
def one_feature(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """The examples at both ends of one feature, and its place among each member's components."""
    kept, tensor = explored(results), results["interaction"]
    n_members, n_components = tensor.cluster.shape

    def draw(figure: Figure, rank: int) -> None:
        feature = tensor.n_models.sortby(-tensor.n_models).feature[rank - 1].item()
        left, right = plotting.panels(2, figure, width_ratios=[3, 2])
        shown = tensor.picture.isel(explored=features.top_examples(tensor, feature, kept))
        plots.plot_images(shown.astype("float32"), ax=left)
        share = tensor.in_example.sel(feature=feature).mean()
        left.set(title=f"feature {feature}, in {share:.0%} of the examples", ylabel="")

        holders, places = np.nonzero(tensor.cluster.values == feature)
        right.scatter(holders, places + 1, 20)
        right.set(xlabel="member", ylabel="as its component number")
        right.set(xlim=(-1, n_members), ylim=(n_components + 2, -1))
        right.set_title(f"held by {len({*holders})} of {n_members} members")
        right.locator_params(integer=True)

    yield widgets.Explorer(draw, (10, 3), rank=range(1, tensor.sizes["feature"] + 1))
