"""Estimates of the accuracy on new inputs, for which there are no labels."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from scipy.stats import norm
from torch import Tensor, nn

from analysis import forecast, plotting, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, require, scores, skipping
from analysis.notebook.claims import Claim, pair
from replications.feature_interaction.base import (
    BAR,
    ensembles_cost,
    inputs,
    new_member,
    study,
    trained_on,
)
from replications.feature_interaction.corruptions import UNSEEN_SHIFTS

study.parameter(
    "forecast_members",
    5,
    "Models, or checkpoints of one run, behind each estimate in estimation.",
    kinds.whole(3),
)
study.parameter(
    "forecast_examples", 1500, "Labelled examples there, and as many new ones.", kinds.whole(2)
)


LARGEST_MEAN_ERROR, LEAST_TRUSTED = 0.07, 0.4


def calibrated_confidences(known: Tensor, y: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Each model's top probability on both sets, at the temperature that suits the labelled one."""
    temperatures = torch.logspace(-1, 1, 21)
    on_known, on_new = [], []
    for own, other in zip(known, new, strict=True):
        losses = torch.stack([training.cross_entropy(own / t, y) for t in temperatures])
        best = temperatures[losses.argmin()]
        on_known.append((own / best).softmax(1).amax(1))
        on_new.append((other / best).softmax(1).amax(1))
    return torch.stack(on_known), torch.stack(on_new)


def pairwise_agreement(logits: Tensor) -> np.ndarray:
    first, second = logits.argmax(2)[torch.combinations(torch.arange(len(logits))).T]
    return (first == second).double().mean(1).numpy()


def on_the_line(accuracies: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    """In probits, accuracy is taken to move along the same line as agreement does."""
    x, z, own = (norm.ppf(shares.clip(1e-4, 1 - 1e-4)) for shares in (before, after, accuracies))
    slope = np.cov(x, z)[0, 1] / (x.var(ddof=1) + 1e-12)
    return norm.cdf(z.mean() + slope * (own - x.mean())).mean()


def rival_estimates(known: Tensor, y: Tensor, new: Tensor) -> dict[str, float]:
    """From logits (model, example, class) on the labelled and on the new examples."""
    each = (known.argmax(2) == y).double().mean(1).numpy()
    before, after = pairwise_agreement(known), pairwise_agreement(new)
    on_known, on_new = calibrated_confidences(known, y, new)
    bars = torch.stack([own.quantile(1 - a) for own, a in zip(on_known, each, strict=True)])
    return {
        "agreement": after.mean(),
        "agreement less its gap": after.mean() - before.mean() + each.mean(),
        "confidence": on_new.mean().item(),
        "confidence less its gap": (on_new.mean() - on_known.mean()).item() + each.mean(),
        "ATC": (on_new > bars[:, None]).double().mean().item(),
        "agreement on the line": on_the_line(each, before, after),
    }


@study.shared
def forecasters(p: Setting, seed: int, source: str) -> list[nn.Module]:
    data = inputs(p)
    if source == "ensemble":
        return trained_on(p.but(members=p.forecast_members, subsets="shared"), data, seed)[0]
    copies = []

    def keep(network: nn.Module) -> dict[str, float]:
        copies.append(copy.deepcopy(network))
        return {}

    at = np.linspace(0.6 * p.steps, p.steps, p.forecast_members).round().astype(int).tolist()
    budget = p.pick("steps", "lr", "optimizer", "batch_size")
    network, train = new_member(p, data, seed, 0), data.train.sample(p.n_examples, seed)
    training.train(
        network,
        train,
        **budget,
        schedule="trapezoid",
        at=at,
        measure=keep,
        seed=seed,
        checkpoints=p,
    )
    return copies


def logits_of(networks: list[nn.Module], x: Split | Tensor) -> Tensor:
    logits = torch.stack([training.predict(network, x).cpu() for network in networks])
    require(logits.isfinite().all(), "A network diverged. Lower lr.")
    return logits


def of_images(p: Setting) -> None:
    scores.needs_classes(p)
    require(len(p.data.shape) == 3, "Its shifts are made for images.")


@study.experiment(
    source=["ensemble", "checkpoints"],
    kind=[*UNSEEN_SHIFTS],
    strength=[1, 2, 3],
    needs=of_images,
    cost=lambda p: [*ensembles_cost(p, 2 * p.forecast_members / p.members), 10],
)
def estimation(p: Setting, seed: int, source: str, kind: str, strength: int) -> xr.Dataset:
    """Can the accuracy on shifted inputs be estimated without their labels?

    Under a shift, models fall for the same few classes, so they agree and are wrong. Our
    `forecast.estimate_accuracy` first balances one model's votes to the usual class shares, and
    asks how often the others agree with those. The models are an ensemble on one training set, or
    the late checkpoints of one run.

    It was designed on noise, translation, contrast, blur, rotation, occlusion and brightness, so it
    is tested here on ten other kinds of shift, at three strengths. An estimate is trusted only if a
    two-sample test cannot tell the new inputs from the labelled ones, which here leaves only the
    faintest shifts. No estimate without labels can see a shift that swaps classes for each other,
    and this test has synthetic shifts of images alone.

    The rivals are the agreement, as it is and less its gap on the labelled examples; the mean
    confidence, as it is and less its gap (Guillory et al. 2021); the share of confidences above a
    threshold that suits the labelled examples (ATC, Garg et al. 2022); and agreement on the line
    (Baek et al. 2022, ALine-S). The confidences are calibrated by a temperature first.
    """
    networks = forecasters(p, seed, source)
    test = inputs(p).test.sample(2 * p.forecast_examples, seed)
    labelled, new = test[: len(test) // 2], test[len(test) // 2 :]

    corrupt, strengths = UNSEEN_SHIFTS[kind]
    low, high = test.x.amin((0, 2, 3), keepdim=True), test.x.amax((0, 2, 3), keepdim=True)
    x = corrupt((new.x - low) / (high - low + 1e-12), strengths[strength - 1]).clamp(0, 1)
    x = low + (high - low) * x

    known, moved = logits_of(networks, labelled), logits_of(networks, x)
    with skipping():
        ours = forecast.estimate_accuracy(networks, labelled, x, batch_size=1024, seed=seed)
    estimates = {"ours": ours.accuracy.item()} | rival_estimates(known, labelled.y, moved)
    return ours[["low", "high", "trusted"]].assign(
        estimate=xr.DataArray([*estimates.values()], {"estimator": [*estimates]}),
        accuracy=(moved.argmax(2) == new.y).double().mean().item(),
    )


@estimation.claims
def estimation_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    cases = ["kind", "strength"]
    for source in result.source.values.tolist():
        own = result.sel(source=source, drop=True)
        errors = abs(own.estimate - own.accuracy)
        ours, means = errors.sel(estimator="ours", drop=True), errors.mean(cases)
        statement = f"From the {source}, the error is under 7 points"
        yield claims.less(statement, ours.mean(cases), LARGEST_MEAN_ERROR, "mean error")

        rival = means.drop_sel(estimator="ours").mean("repeat").idxmin().item()
        yield claims.less(
            f"From the {source}, it beats the best rival",
            *pair(means, estimator=["ours", rival]),
            f"mean error, against {rival}",
        )

        trusted = own.trusted.mean(cases)
        statement = f"From the {source}, over 40% are trusted"
        yield claims.greater(statement, trusted, LEAST_TRUSTED, f"share, against {LEAST_TRUSTED}")

        statement = f"From the {source}, no trusted one is 10 points off"
        off = ours.where(own.trusted, 0)
        claim = claims.exact(statement, off, 0, "largest error in any repeat", tolerance=0.1)
        reason = "There is no trusted estimate. Raise repeats, or lower forecast_examples."
        yield replace(claim, origin="ours").given(trusted.any(), reason)


@estimation.figure
def estimation_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """Above: our estimate against the true accuracy under every shift, and the share of estimates
    that are trusted. Below: each method's mean error."""
    cases = ["kind", "strength"]
    ours, errors = result.estimate.sel(estimator="ours"), abs(result.estimate - result.accuracy)
    left, right = plotting.panels(2, size=(9, 3.4))
    for label, shown, colour in [
        ("not trusted", result.trusted == 0, "0.6"),
        ("trusted", result.trusted, plotting.COLOURS[1]),
    ]:
        left.scatter(result.accuracy.where(shown), ours.where(shown), 10, colour, label=label)
    left.axline([ours.mean().item()] * 2, slope=1, label="exact", **plotting.REFERENCE)
    left.set(xlabel="true accuracy", ylabel="estimate")
    plotting.dots(result.trusted.mean(cases).rename("share trusted"), "source", ax=right)
    right.axhline(LEAST_TRUSTED, label="our claim: at least this", **BAR)

    axes = plotting.panels(result.sizes["source"], size=(9, 2.9), sharex=True)
    for ax, source in zip(axes, result.source.values, strict=True):
        plotting.ranked(errors.sel(source=source).mean(cases), "estimator", ax=ax)
        ax.axvline(LARGEST_MEAN_ERROR, label="our claim: at most this", **BAR)
        ax.set(xlabel="mean error", ylabel="estimator", title=f"from the {source}")

    covered = (result.low <= result.accuracy) & (result.accuracy <= result.high)
    yield f"The interval holds the truth in {covered.mean():.0%} of the {covered.size} cases."
    if result.trusted.any():
        worst = errors.sel(estimator="ours").where(result.trusted).max()
        yield f"{result.trusted.mean():.0%} are trusted, and at worst {100 * worst:.1f} points off."
