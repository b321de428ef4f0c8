"""The eigenvalues and directions of G."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import xarray as xr
from matplotlib.figure import Figure

from analysis import geometry, plotting
from analysis.geometry import plots
from analysis.notebook import Setting, claims, require, widgets
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import g_cost, g_of, inputs, study
from replications.geometry_bias.comparisons import both_models


@study.experiment(model=both_models, cost=lambda p: [g_cost(p, name) for name in both_models(p)])
def spectrum(p: Setting, seed: int, model: str) -> xr.Dataset:
    """Which input directions does the architecture respond to most?

    We estimate G, the average of g gᵀ over fresh networks, where g is the gradient of one output
    with respect to the input. Its eigenvectors are the directions, and each eigenvalue is the mean
    squared response along its direction. Beside each we record the share of the real inputs'
    variance that lies along it. An architecture suits a dataset when it looks where the data
    varies.

    The participation ratio, (tr G)² / ‖G‖², is our count of the directions over which G is in
    effect spread. It equals the number of inputs when none is favoured. It is taken between the
    estimates from two halves of the networks, so that noise does not lower it.

    In the result, `split_half` is the correlation between those two. If it is well below 1, raise
    `n_models`. Sampling noise tilts even a flat spectrum: it takes the smallest eigenvalues down to
    `tail_shrinkage` of their value or below.
    """
    result = g_of(p, model, inputs(p).shape, seed)
    s = geometry.data_matrix(inputs(p).train.sample(5000, seed))
    share = geometry.variance_shares(s, result.eigenvector)
    return result.drop_vars(["G", "eigenvector"]).assign(data_share=share)


@spectrum.finish
def spectrum_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    """Only the first repeat's directions are kept, as each set is D x D."""
    first = [g_of(p, name, inputs(p).shape, p.first_seed).eigenvector for name in both_models(p)]
    return result.assign(eigenvector=xr.concat(first, "model").astype("float32"))


@spectrum.claims
def spectrum_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    names, against = [p.model, p.control_model], f"{p.model} against {p.control_model}"
    yield claims.less(
        "The model favours fewer directions than the control",
        *pair(result.debiased_participation_ratio, model=names),
        f"participation ratio, {against}",
        log=True,
    ).paper("Sec. 3.2", "G is near I in an MLP, and structured in the other models")
    top = result.data_share.head(direction=1 + math.prod(p.data.shape) // 10)
    yield claims.greater(
        "The model's top directions hold more of the data's variance",
        *pair(top.sum("direction"), model=names),
        f"share in the top tenth of directions, {against}",
    )


@spectrum.figure
def spectrum_figure(result: xr.Dataset, p: Setting) -> Iterator[Any]:
    """The eigenvalues of G, the number of directions over which it is spread, and the data's
    variance along them. Below are some of the first repeat's directions, from the most felt to the
    least."""
    left, middle, right = plotting.panels(3, size=(10, 3.2), width_ratios=[2, 1, 2])
    plots.plot_spectrum(result.eigenvalue, "model", ax=left)
    middle.axhline(result.direction.size, label="no favoured direction", **plotting.REFERENCE)
    ratio = result.debiased_participation_ratio.expand_dims(place=[""])
    plotting.dots(ratio, "place", "model", ax=middle)
    middle.set(xlabel="", xticks=[], ylabel="participation ratio", ylim=(0, None))
    plotting.curves(result.data_share.cumsum("direction"), "direction", "model", ax=right)
    right.set_ylabel("data's variance up to here")
    plots.plot_directions(result.eigenvector, result.input_shape, "model")
    halves = result.split_half.mean("repeat").to_series()
    agreement = " and ".join(f"{value:.2f} for {name}" for name, value in halves.items())
    yield (
        f"Estimates of G from two halves of the networks have a correlation of {agreement}. "
        "Raising n_models brings it closer to 1, and makes single directions less noisy."
    )


@study.view
def along_the_spectrum(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """The eigenvalues, and the first repeat's direction at the dotted line."""
    require("spectrum" in results, "Run spectrum, and then this cell.")
    found = results["spectrum"]

    def draw(figure: Figure, model: str, direction: int) -> None:
        chosen = found.sel(model=model)
        left, right = plotting.panels(2, figure, width_ratios=[3, 2])
        plots.plot_spectrum(chosen.eigenvalue, ax=left)
        left.axvline(direction, label="the direction shown", **plotting.REFERENCE)
        plots.plot_direction(chosen.eigenvector[direction], found.input_shape, ax=right)
        right.set_title(f"direction {direction} of {plotting.literal(model)}")

    yield widgets.Explorer(draw, model=found.model.values, direction=found.direction)
