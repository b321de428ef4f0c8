"""Memorising random labels, on noise that varies where the model looks or where it does not."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import geometry, plotting, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import g_of, study, synthetic_shape
from replications.geometry_bias.comparisons import blindness, both_models
from replications.geometry_bias.runs import accuracy, cost_of_runs, trained, trained_g

study.parameter(
    "n_memorised",
    128,
    "Examples with random labels, and examples of each tracked run.",
    kinds.whole(2),
)
study.parameter(
    "memorising_epochs", 120, "Passes over the randomly labelled examples.", kinds.Whole
)
study.parameter(
    "memorising_batch", 32, "The batch size on the randomly labelled examples.", kinds.whole(2)
)


def random_labels(p: Setting, covariance: str, seed: int) -> tuple[Split, Setting]:
    """The examples, and the parameters with the budget for memorising them."""
    shape, n = synthetic_shape(p), p.n_memorised
    result = g_of(p, p.model, shape, seed)
    values = (result.eigenvalue / result.eigenvalue[0]).values
    variances = values if covariance == "G" else values[::-1]
    x = geometry.gaussian_inputs(shape, n, variances=variances, axes=result.eigenvector, seed=seed)
    return Split(x, torch.arange(n) % 2), memorising(p)


def memorising(p: Setting) -> Setting:
    total = p.memorising_epochs * math.ceil(p.n_memorised / p.memorising_batch)
    return p.but(steps=total, batch_size=p.memorising_batch)


@study.experiment(
    model=both_models,
    covariance=["G", "flip G"],
    cost=lambda p: cost_of_runs(memorising(p), 3, both_models(p)),
)
def memorisation(p: Setting, seed: int, model: str, covariance: str) -> xr.Dataset:
    """Can the network even memorise data that varies only where it does not look?

    This is the paper's Figure 3. The labels are random. The inputs are Gaussian noise whose
    covariance is G, or else flip G, which has the same directions with the eigenvalues reversed.
    Both are scaled to a top eigenvalue of 1. We follow the training accuracy, the distance of the
    weights from their start as a share of their first norm, and the velocity of the geometry. That
    is 1 minus the correlation between the network's G at one checkpoint and at the next, on probes
    that stay fixed.

    The paper's Conjecture 2 says that the geometry changes only within the top directions of GSG,
    where S is the data's second moment: only where the architecture looks and the data varies. Our
    measure of this is the contained share, which is the part of the squared change in G that lies
    in the top quarter of a matrix's directions. By chance it is a quarter. On data from flip G, the
    top directions of GSG and of S are far apart.
    """
    train, p = random_labels(p, covariance, seed)
    path: list[Tensor] = []

    def measure(network: nn.Module) -> dict[str, Any]:
        path.append(nn.utils.parameters_to_vector(network.parameters()).detach())
        distance = (path[-1] - path[0]).norm() / path[0].norm()
        g = trained_g(network, train.x.shape[1:], batch_norm=p.batch_norm, seed=seed)
        return {"accuracy": accuracy(network, train), "distance": distance.item(), "G": g}

    moments = training.checkpoints(p.steps, 13)
    history = trained(p, model, train, seed, measure=measure, at=moments)[1]
    change, s = geometry.accumulated_delta(history.G).values, geometry.data_matrix(train)
    gsg = geometry.gsg_features(g_of(p, model, train.x.shape[1:], seed).G, s)
    tops = [found.eigenvector[: len(s) // 4] for found in (gsg, geometry.spectrum(s))]
    shares = [geometry.variance_shares(change @ change, top).sum() for top in tops]
    contained = xr.DataArray(shares, {"candidate": ["GSG", "S"]})
    return history.assign(velocity=geometry.velocity(history.G), contained=contained).drop_vars("G")


@memorisation.claims
def memorisation_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    end, premise = result.isel(step=-1), (p.n_memorised, "memorising_epochs")
    fits, against = pair(end.accuracy, covariance=["G", "flip G"]), "flip G against G"
    model, control, gap = blindness(
        p, "Memorising data from flip G", *fits, f"training accuracy, {against}", *premise
    )
    yield from (model.paper("Fig. 3"), control.paper("Fig. 3a"), gap)

    def moves_less(what: str, values: xr.DataArray, measure: str) -> Claim:
        return claims.less(
            f"On data from flip G the model's {what} less",
            *pair(values.sel(model=p.model), covariance=["flip G", "G"]),
            f"{measure}, {against}",
            log=True,
        )

    yield moves_less("weights move", end.distance, "final distance").reviewer("A reply on Fig. 3")
    yield moves_less("geometry moves", result.velocity.sum("step"), "summed velocity").paper(
        "Fig. 3", "very little change"
    )
    contained = result.contained.sel(model=p.model)
    yield (
        claims.greater(
            "On data from G, most of the geometry's change lies within the top of GSG",
            contained.sel(covariance="G", candidate="GSG"),
            0.5,
            "share in the top quarter of directions, against a half",
        )
        .between(-0.5, 0.5)
        .paper("Conjecture 2")
    )
    yield claims.greater(
        "On data from flip G, more of the change lies within the top of GSG than of S",
        *pair(contained.sel(covariance="flip G"), candidate=["GSG", "S"]),
        "share in the top quarter of directions, GSG against S",
    ).between(-1, 1)


@memorisation.figure
def memorisation_figure(result: xr.Dataset, p: Setting) -> None:
    """While random labels are memorised: the fit, how far the weights move, how fast the geometry
    changes, and how much of that change lies in the top quarter of a matrix's directions."""
    titles = {
        "accuracy": "training accuracy",
        "distance": "distance of the weights",
        "velocity": "velocity of the geometry",
    }
    across = 4 if "contained" in result else 3  # Results of version 0.1 lack it.
    size = (10.5, 2.7 * result.model.size)
    axes = iter(plotting.panels(across * result.model.size, across=across, size=size))
    for name in result.model.values:
        own = result.sel(model=name)
        for variable, title in titles.items():
            ax = plotting.curves(own[variable], "step", "covariance", ax=next(axes))
            ax.set(title=name, ylabel=title)
        if "contained" in result:
            ax = plotting.dots(own.contained, "candidate", "covariance", ax=next(axes))
            ax.axhline(0.25, label="chance", **plotting.REFERENCE)
            ax.set(
                title=name, xlabel="top quarter of", ylabel="share of the change", ylim=(0, 1.05)
            )


REGIMES = {"usual": (1, 1), "10× data": (10, 1), "10× data and batch": (10, 10)}


@study.experiment(
    regime=[*REGIMES], covariance=["G", "flip G"], cost=lambda p: cost_of_runs(memorising(p), 32)
)
def data_size(p: Setting, seed: int, regime: str, covariance: str) -> dict[str, float]:
    """Does more data close the gap in memorising?

    The authors' replies to the reviews (Figures 12 and 13) say that the gap in `memorisation` fades
    with ten times the data at a fixed batch size, and so ten times the steps. They say that it
    returns if the batch grows, so that an epoch keeps its number of steps. A gap is only measured
    where the model fits 80% of the data from G.
    """
    more, larger = REGIMES[regime]
    p = p.but(n_memorised=more * p.n_memorised, memorising_batch=larger * p.memorising_batch)
    train, p = random_labels(p, covariance, seed)
    return {"accuracy": accuracy(trained(p, p.model, train, seed)[0], train)}


@data_size.claims
def data_size_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    gap = np.subtract(*pair(result.accuracy, covariance=["G", "flip G"]))
    fits = result.accuracy.sel(covariance="G") >= 0.8
    reason = "The model did not fit the data from G. Raise memorising_epochs."
    for compare, statement, regimes in [
        (claims.less, "With more data at a fixed batch size, the memorisation gap fades", [1, 0]),
        (claims.greater, "The gap returns when the batch grows with the data", [2, 1]),
    ]:
        arm, control = result.regime.values[regimes]
        measure = f"gap between G and flip G, {arm} against {control}"
        claim = compare(statement, *pair(gap, regime=[arm, control]), measure)
        yield claim.given(fits.isel(regime=regimes), reason).reviewer("Figs. 12, 13")


@data_size.figure
def data_size_figure(result: xr.Dataset, p: Setting) -> None:
    """How much of the random labels the model memorises, on inputs from G and from flip G."""
    plotting.dots(result.accuracy, "regime", "covariance").set_ylabel("training accuracy")
