"""What shapes G: the architecture, its normalisation, its pooling, and the probes."""

import math
from collections.abc import Iterable

import numpy as np
import xarray as xr

from analysis import models, plotting
from analysis.geometry import plots
from analysis.notebook import Setting, claims, kinds, require, skipping
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import (
    g_of,
    last_index,
    measure_g,
    n_parameters,
    redesignable,
    study,
    synthetic_shape,
)

study.parameter(
    "survey",
    ["mlp", "lenet", "resnet", "resnet9", "resnet18", "small_vit", "vit"],
    "The architectures to compare.",
    kinds.many(kinds.choice(models.ZOO)),
)
study.parameter(
    "survey_models",
    64,
    "The fewest initialisations of each. Small architectures get more.",
    kinds.whole(2),
)


def surveyable(p: Setting) -> None:
    redesignable(p)
    with skipping():
        for name in p.survey:
            models.check(name, p.data.shape)


def n_surveyed(p: Setting, name: str) -> int:
    return min(p.n_models, max(p.survey_models, 3 * 10**7 // n_parameters(p, name)))


@study.experiment(
    architecture=lambda p: p.survey,
    normalisation=["none", "eval", "train"],
    needs=surveyable,
    cost=lambda p: [p.work(name, 8, 3 * n_surveyed(p, name)) for name in p.survey],
)
def architectures(p: Setting, seed: int, architecture: str, normalisation: str) -> xr.Dataset:
    """Which architectures have favourite directions, and does normalisation change them?

    Each architecture of the `survey` is measured without normalisation, and with it in both modes.
    In `eval` mode a fresh batch norm does nothing. In `train` mode it rescales the probes by their
    own statistics. Layer norm has one mode only.

    With normalisation, G depends on the variance of each patch of the input (the paper's Corollary
    A.4), so the paper leaves normalisation out on real data.
    """
    p = p.but(normalised=normalisation != "none", batch_norm=normalisation.replace("none", "eval"))
    count = n_surveyed(p, architecture)
    probes = max(8, math.ceil(4 * (last_index(p) + 1) / count))
    result = measure_g(p.but(n_models=count), architecture, synthetic_shape(p), seed, probes)
    if result.split_half < 0.5:
        cure = "survey_models" if count < p.n_models else "n_models, which caps survey_models"
        p.note(f"The G of {architecture} is mostly noise: split_half is below 0.5. Raise {cure}.")
    return result.drop_dims(["row", "col", "direction"]).assign(n_models=count)


@architectures.claims
def architectures_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    ratio = result.debiased_participation_ratio
    if p.model not in p.survey:
        p.note(f"This measures the architectures in survey, and {p.model} is not among them.")
    for name in p.survey:
        is_dense = name in ("mlp", "deep_fcn")
        compare = claims.greater if is_dense else claims.less
        finding = "no favoured directions" if is_dense else "favoured directions"
        claim = compare(
            f"Without normalisation, {name} has {finding}",
            ratio.sel(architecture=name, normalisation="none"),
            0.9 * (last_index(p) + 1),
            "participation ratio against 0.9 D",
            log=True,
        )
        is_theirs = name in ("mlp", "lenet", "resnet18", "vit")
        yield claim.paper("Secs. 3.1, 3.2") if is_theirs else claim
    for name in [name for name in p.survey if "net" in name or name == "cnn"]:
        yield claims.greater(
            f"Batch statistics spread the G of {name} over more directions",
            *pair(ratio.sel(architecture=name), normalisation=["train", "none"]),
            "participation ratio, batch norm in train mode against none",
            log=True,
        )


@architectures.figure
def architectures_figure(result: xr.Dataset, p: Setting) -> None:
    """Over how many directions each architecture spreads its G. Lower means a stronger bias."""
    ax = plotting.wide_panel(10)
    ax.axhline(np.prod(result.input_shape), label="no favoured direction", **plotting.REFERENCE)
    plotting.dots(result.debiased_participation_ratio, "architecture", "normalisation", ax=ax)
    ax.set(ylabel="participation ratio of G", ylim=(0, None))


def poolable(p: Setting) -> None:
    redesignable(p)
    require(not models.is_own(p.model), f"The pooling of {p.model} cannot be changed from here.")


@study.experiment(
    pooling=["average", "max"],
    sigma=[0.001, 1.0],
    needs=poolable,
    cost=lambda p: [p.work(p.model, 8, 4 * p.n_models)],
)
def pooling_(p: Setting, seed: int, pooling: str, sigma: float) -> xr.Dataset:
    """How do the kind of pooling and the size of the probes change G?

    G is not a property of the layer sizes alone. Average pooling smooths the gradient, and max
    pooling routes it to single pixels. The probes, which are the random inputs at which the
    gradient is taken, matter too: tiny ones all fall in one linear region of the network, and large
    ones do not.
    """
    result = g_of(p.but(pooling=pooling, sigma=sigma), p.model, synthetic_shape(p), seed)
    return result.drop_dims(["row", "col", "input"])


@pooling_.claims
def pooling_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    ratio = result.debiased_participation_ratio
    yield claims.greater(
        "Max pooling spreads G over more directions",
        *pair(ratio.sel(sigma=0.001), pooling=["max", "average"]),
        "participation ratio, max against average pooling",
        log=True,
    )
    yield claims.greater(
        "Large probes spread G over more directions",
        *pair(ratio.sel(pooling="average"), sigma=[1.0, 0.001]),
        "participation ratio, σ of 1 against 0.001",
        log=True,
    )


@pooling_.figure
def pooling_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's spectrum under each pooling, and over how many directions G is spread."""
    left, right = plotting.panels(2)
    plots.plot_spectrum(result.eigenvalue.sel(sigma=0.001), "pooling", ax=left)
    left.set_title("σ = 0.001")
    plotting.dots(result.debiased_participation_ratio, "sigma", "pooling", ax=right)
    right.set(xlabel="σ of the probes", ylabel="participation ratio")
