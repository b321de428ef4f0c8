"""Choosing an architecture without training."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis import forecast, geometry, models, plotting, training
from analysis.data import Data
from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim, pair
from analysis.runtime import seeded
from replications.geometry_bias.base import redesignable, study
from replications.geometry_bias.runs import accuracy

study.parameter("candidates", 18, "Random architectures in each repeat of search.", kinds.whole(3))
study.parameter(
    "candidate_sizes", [5000, 20000, 80000], "Their numbers of parameters.", kinds.many(kinds.Whole)
)
study.parameter(
    "candidate_steps", 600, "The training whose outcome is to be forecast.", kinds.Whole
)


@study.shared
def drawn_family(p: Setting, seed: int) -> dict[str, Any]:
    return models.family(
        p.data.shape, p.data.outputs, p.candidates, sizes=p.candidate_sizes, seed=seed
    )


@study.shared
def unpadded(p: Setting) -> Data:
    return p.data.standardised()


def searchable(p: Setting) -> None:
    redesignable(p)
    scores.needs_classes(p)


@study.experiment(
    candidate=lambda p: range(p.candidates),
    needs=searchable,
    cost=lambda p: [p.candidates * p.candidate_steps * 0.012],
)
def search(p: Setting, seed: int, candidate: int) -> xr.Dataset:
    """Can architectures be ranked without training them?

    The paper proposes G for architecture search, and does not test it. Our score, from
    `forecast.rank_architectures`, counts what is in play in one pass of an untrained network: the
    channels that its nonlinearities use, the input directions of G at real examples, its
    operations, and how well the signal passes. It is the logarithm of capacity × directions^½ ×
    operations^½ × signal.

    Each repeat draws new MLPs, CNNs and transformers in groups of equal size, and trains them all
    with Adam at a rate of 0.003. The rivals of our score are the number of parameters; the test
    accuracy after 30 steps, which pass 30 times as many examples as our score does; and the
    response of G to the directions between the class means.
    """
    data, design = unpadded(p), [*drawn_family(p, seed).values()][candidate]

    def accuracy_after(steps: int) -> float:
        with seeded(seed):
            network = design().to(p.device)
        training.train(
            network,
            data.train,
            steps=steps,
            lr=3e-3,
            schedule="trapezoid",
            seed=seed,
            checkpoints=p,
        )
        return accuracy(network, data.test.sample(p.n_test, seed))

    ranked = forecast.rank_architectures({"": design}, data.train, seed=seed, device=p.device)
    some, options = data.train.sample(p.n_examples, seed), {"seed": seed, "device": p.device}
    with warnings.catch_warnings():
        # This is of G's top directions, which the response does not use.
        warnings.filterwarnings("ignore", ".* too few for the tail")
        seen = geometry.class_visibility(design, some.x, some.y, k=1, n_models=32, **options)
    return ranked.squeeze(drop=True).assign(
        response=seen.response.item(),
        early_accuracy=accuracy_after(min(30, p.candidate_steps)),
        accuracy=accuracy_after(p.candidate_steps),
        kind=design.kind,
        budget=design.size,
    )


PREDICTORS = {
    "score": "our score",
    "parameters": "parameters",
    "early_accuracy": "30 steps",
    "response": "response",
    "features": "features",
    "directions": "directions",
    "weights": "weights",
}


def rank_correlations(result: xr.Dataset, among_equals: bool = False) -> xr.DataArray:
    """Spearman's ρ of each predictor with the accuracy, in each repeat."""

    def with_accuracy(rows: pd.DataFrame) -> pd.Series:
        return rows[[*PREDICTORS, "accuracy"]].corr("spearman").accuracy[[*PREDICTORS]]

    groups = ["repeat", "budget"] if among_equals else ["repeat"]
    found = result.to_dataframe().groupby(groups).apply(with_accuracy).groupby("repeat").mean()
    return xr.DataArray(found.rename(columns=PREDICTORS), dims=["repeat", "predictor"])


@search.claims
def search_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    def ahead(statement: str, rival: str, among_equals: bool = False) -> Claim:
        arms = pair(rank_correlations(result, among_equals), predictor=["our score", rival])
        return claims.greater(statement, *arms, f"Spearman's ρ, our score against {rival}")

    yield ahead("The score ranks architectures better than their size", "parameters").reviewer(
        "A reply, and Sec. 6", "proposed, not tested"
    )
    yield ahead("It does so among networks of equal size", "parameters", among_equals=True)
    yield ahead("It ranks them better than 30 steps of training", "30 steps")
    response = rank_correlations(result).sel(predictor="response", drop=True)
    statement = "A stronger response means a higher accuracy"
    yield claims.greater(statement, response, 0, "Spearman's ρ").between(-1, 1)


@search.figure
def search_figure(result: xr.Dataset, p: Setting) -> None:
    """Every architecture's score and outcome, and how well each predictor ranks them."""
    left, *others = plotting.panels(3, size=(11, 3.4))
    for kind in np.unique(result.kind):
        own = result.kind == kind
        left.scatter(result.score.where(own), result.accuracy.where(own), 14, alpha=0.7, label=kind)
    left.set(xlabel="score, without training", ylabel="test accuracy")
    left.legend()
    for ax, words in zip(others, ["all", "those of equal size"], strict=True):
        found = rank_correlations(result, among_equals=words != "all")
        plotting.ranked(found, "predictor", ax=ax, highest=True).set_xlabel(f"ρ, among {words}")
        ax.axvline(0, label="no relation", **plotting.REFERENCE)
