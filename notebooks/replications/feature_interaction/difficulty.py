"""What an example's features say about how typical and how hard it is (Fig. 1 and O.2)."""

from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr
from matplotlib.axes import Axes

from analysis import features, plotting
from analysis.features import plots
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim, pair
from replications.feature_interaction.base import base_cost, if_fitted, numbers_only, study
from replications.feature_interaction.measures import (
    beyond_controls,
    densities,
    draw_measures,
    rho,
    summaries,
)
from replications.feature_interaction.tensors import (
    SOURCES,
    components,
    of_classifiers,
    pictures_at,
    tensor_of,
    usable_k,
)


def of_numeric_classifiers(p: Setting) -> None:
    numbers_only(p)
    usable_k(p)


@study.experiment(needs=of_numeric_classifiers, cost=base_cost)
def examples(p: Setting, seed: int) -> xr.Dataset:
    """Are the examples with many features the unusual ones?

    The paper shows that the images of a class with the fewest features look alike, and that those
    with the most are varied. To put a number on this, we measure how unusual an example is by its
    distance to the mean of its class, and take the rank correlation ρ with its number of features.
    """
    test, tensor = components(p, seed)[1], tensor_of(p, seed)
    x = test.x.flatten(1)
    means = torch.stack([x[test.y == y].mean(0) for y in range(len(p.data.classes))])
    correlation = rho((x - means[test.y]).norm(dim=1), tensor.n_features)
    return xr.Dataset(
        {"distance_correlation": correlation, "train_accuracy": tensor.train_accuracy}
    )


def extremes(p: Setting, tensor: xr.Dataset) -> xr.DataArray:
    """The rows of up to eight examples with the fewest and the most features, in ten classes."""
    y, counts = tensor.label.values, tensor.n_features.values
    present, sizes = (part[:10] for part in np.unique(y, return_counts=True))
    orders = [np.flatnonzero(y == c)[counts[y == c].argsort(kind="stable")] for c in present]
    n = min(8, *sizes)
    fewest, most = [order[:n] for order in orders], [order[::-1][:n] for order in orders]
    coords = {"features": ["fewest", "most"], "class": [p.data.classes[c] for c in present]}
    return xr.DataArray([fewest, most], coords, ["features", "class", "place"])


@examples.finish
def examples_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    first, found = tensor_of(p, p.first_seed), components(p, p.first_seed)[0]
    widest = first.n_models.sortby(-first.n_models).feature[:10]
    tops = xr.concat([features.top_examples(first, f, found) for f in widest.values], widest)
    top = pictures_at(p, tops.rename(place="position"))
    return result.assign(extreme=pictures_at(p, extremes(p, first)), top=top)


@examples.claims
def examples_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "Examples with many features are less typical of their class"
    control = "ρ(distance to the class's mean, features), against 0"
    claim = claims.greater(statement, result.distance_correlation, 0, control)
    yield if_fitted(p, claim.paper("Fig. 1", "shown by example"), result)


@examples.figure
def examples_figure(result: xr.Dataset, p: Setting) -> None:
    """Above: each class's examples with the fewest and the most features in the first repeat, and
    the correlation in every repeat. Below: the examples at both ends of the most shared
    features."""
    *mosaics, right = plotting.panels(3, size=(10, 4.2), width_ratios=[3, 3, 1])
    for ax, end in zip(mosaics, ["fewest", "most"], strict=True):
        plots.plot_images(result.extreme.sel(features=end), ax=ax).set_title(f"{end} features")
    correlation = result.distance_correlation.expand_dims(examples=["all"])
    plotting.dots(correlation, "examples", ax=right)
    right.axhline(0, label="no correlation", **plotting.REFERENCE)
    right.set(ylabel="ρ(distance to the class's mean, features)")
    for ax, end in zip(plotting.panels(2, size=(8, 4)), result.end.values, strict=True):
        plots.plot_images(result.top.sel(end=end).rename(position="place"), ax=ax).set_title(end)


@study.experiment(source=SOURCES, needs=of_classifiers, cost=lambda p: [*base_cost(p), 2])
def confidence(p: Setting, seed: int, source: str) -> xr.Dataset:
    """Do the examples that every model gets right hold fewer features, and fewer rare ones?

    The paper says so (O.2). An example's confidence is the share of trained members that get it
    right. A feature is rare if it is in the less frequent half, and its density is its share of all
    occurrences. The controls keep the same confidences, but take the features from untrained
    members or from noise.
    """
    return summaries(p, seed, source).drop_dims("rank")


@confidence.finish
def confidence_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    first = tensor_of(p, p.first_seed)
    return result.assign(
        share_right=first.confidence,
        n_features=first.n_features,
        density=densities(first, first.confidence),
    )


@confidence.claims
def confidence_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    trained = result.sel(source="trained")
    statement = "Confident examples hold fewer features"
    control = "ρ(confidence, features), against 0"
    claim = claims.less(statement, trained.count_correlation, 0, control)
    yield if_fitted(p, claim.paper("O.2, Fig. 3a"), trained)
    yield from beyond_controls(claims.less, statement, result.count_correlation)

    statement = "Unconfident examples hold more rare features"
    tails = pair(trained.rare_density, answers=["some wrong", "all right"])
    claim = claims.greater(statement, *tails, "the tail's density, where some err against none")
    claim = claim.given(
        trained.rare_density.notnull(),
        "It needs examples that all members get right, and others. Change n_test or members.",
    )
    yield if_fitted(p, claim.paper("O.2, Fig. 2c"), trained)
    yield from beyond_controls(claims.less, statement, result.rare_correlation)


def draw_joint_density(result: xr.Dataset, members: int, ax: Axes) -> None:
    most = result.n_features.max().item() + 1
    levels = (np.arange(members + 2) - 0.5) / members
    step = most // 30 + 1
    bins = levels, np.arange(-0.5, most + step, step)
    *_, mesh = ax.hist2d(result.share_right, result.n_features, bins, norm="log")
    ax.figure.colorbar(mesh, ax=ax, label="examples")
    ax.set(xlabel="confidence", ylabel="features in an example")


@confidence.figure
def confidence_figure(result: xr.Dataset, p: Setting) -> None:
    """Above: how many features an example holds, and what share of them is rare, by its confidence,
    each with its rank correlation. Below: the paper's two views in the first repeat, and the tail's
    share of all occurrences in every repeat."""
    axes = plotting.panels(4, size=(11, 3.2))
    plotting.curves(result.mean_features, "confidence", "source", ax=axes[0])
    plotting.curves(result.mean_rare_share, "confidence", "source", ax=axes[2])
    axes[0].set_ylabel("features in an example")
    axes[2].set_ylabel("share of them that is rare")
    draw_measures(result, "source", ["count_correlation", "rare_correlation"], axes[1::2])

    left, middle, right = plotting.panels(3, size=(11, 3.2), width_ratios=[3, 3, 2])
    plots.plot_arms(result.rare_density.sel(source="trained"), "answers", ax=right)
    right.set_ylabel("the tail's share of occurrences")
    if "density" in result:
        draw_joint_density(result, p.members, left)
        plotting.curves(result.density, "rank", "answers", ax=middle, linewidth=0.7, alpha=0.8)
        middle.set(xlabel="feature, commonest first", ylabel="share of occurrences", yscale="log")
