"""Labels along chosen directions of real inputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from analysis import geometry, plotting
from analysis.notebook import Setting, claims, kinds, require
from analysis.notebook.claims import Claim, pair
from analysis.runtime import derive_seed
from replications.geometry_bias.base import g_of, inputs, study, synthetic_shape
from replications.geometry_bias.comparisons import blindness, both_models, ends, indices, learned
from replications.geometry_bias.one_direction import (
    AMPLITUDES,
    TASKS,
    draw_tasks,
    falls,
    learn_along,
)
from replications.geometry_bias.real_data import features, images
from replications.geometry_bias.runs import accuracy, cost_of_runs, descend, trained

study.parameter(
    "n_fitted",
    128,
    "Real examples with noisy labels along a feature, which must all be fitted.",
    kinds.whole(2),
)
study.parameter("rounds", 8, "The most times that `steps` are taken to fit them.", kinds.Whole)
study.parameter(
    "reading",
    "text",
    "Whose noise and sine make those labels: the paper's text, or its code.",
    kinds.choice(["text", "code"]),
)


@study.experiment(
    **TASKS,
    # The sweep stops short of the padding, along which no image varies.
    direction=lambda p: indices(p, int(0.95 * math.prod(p.data.shape)), log=True),
    cost=lambda p: cost_of_runs(p, 3 * (1 + p.rounds / 2) * p.n_indices, both_models(p)),
)
def real_index(
    p: Setting, seed: int, model: str, rule: str, labels: str, direction: int
) -> dict[str, float]:
    """On real images, are labels harder to learn along the later features?

    This is the paper's Figure 4. The features of a dataset for an architecture are the eigenvectors
    of GSG, where S is the data's second moment. The first ones are where the architecture looks and
    the data varies. Images are labelled from their coordinate z along one feature, by the three
    rules of `eigen_index`.

    Noisy labels are the paper's. Training on `n_fitted` images goes on, in rounds of `steps`, until
    every label is fitted. The paper's text and its code make these labels differently, and
    `reading` chooses. In the text, the noise added to z has a variance of `label_noise` times the
    pixels' variance, and the sine rule is sin z. In the code, the noise has a standard deviation of
    `label_noise` times the pixels' range, and the sine rule is sin πz with z standardised.

    Noise alone lowers the ceiling, the accuracy of the true rule, along features of low variance.
    So a reviewer asked for clean labels. These have the code's sine, and one round on `n_examples`
    images.
    """
    is_noisy = labels == "noisy"
    x = images(p, "train", p.n_fitted if is_noisy else p.n_examples, seed).x
    if not is_noisy:
        noise = 0.0
    elif p.reading == "text":
        noise, rule = math.sqrt(p.label_noise * x.var()), rule.replace("sine", "plain sine")
    else:
        noise = p.label_noise * float(x.max() - x.min())
    test_x, feature = images(p, "test", p.n_test, seed).x, features(p, seed)[1][direction]
    train, test, ceiling = geometry.labelled_along(x, test_x, feature, rule, noise=noise, seed=seed)
    network, taken = trained(p, model, train, seed)[0], 1
    while (fit := accuracy(network, train)) < 1 and is_noisy and taken < p.rounds:
        descend(p, network, train, derive_seed(seed, "round", taken))
        taken += 1
    found = {"accuracy": accuracy(network, test), "ceiling": ceiling}
    return found | {"train_accuracy": fit, "rounds": taken}


@real_index.claims
def real_index_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    against = "test accuracy, late feature against first"
    noisy = result.sel(labels="noisy", model=p.model)

    def once_fitted(claim: Claim, rules: str | list[str]) -> Claim:
        is_fitted = noisy.train_accuracy.sel(rule=rules) >= 0.99
        return claim.given(is_fitted, "Over 1% of the labels were not fitted. Raise rounds.")

    for rule in AMPLITUDES:
        claim = falls(p, f"{rule.title()} rule along GSG's features", noisy.accuracy.sel(rule=rule))
        yield once_fitted(claim, rule).paper("Fig. 4")
    simple, harder = pair(noisy.accuracy, rule=["linear", "quadratic"])

    def drop(score: xr.DataArray) -> xr.DataArray:
        return score.isel(direction=0) - score.isel(direction=slice(1, None)).mean("direction")

    claim = claims.greater(
        "The quadratic rule falls off sooner than the linear one",
        drop(harder),
        drop(simple),
        "mean loss of accuracy from the first feature to the others, quadratic against linear",
    ).given(*learned(np.minimum(harder.max("direction"), simple.max("direction")), p.n_test))
    yield once_fitted(claim, ["linear", "quadratic"]).paper("Fig. 4", "a sharper impact")
    yield claims.less(
        "Against their ceiling, noisy linear labels on a late feature: the model does worse",
        *ends((noisy.accuracy - noisy.ceiling).sel(rule="linear"))[::-1],
        "accuracy minus its ceiling, late feature against first",
    ).given(*learned(np.maximum(*ends(simple)), p.n_test))
    clean = result.accuracy.sel(labels="clean")
    for rule in AMPLITUDES:
        own = clean.sel(model=p.model, rule=rule)
        yield falls(p, f"{rule.title()} rule with clean labels", own).reviewer("On Fig. 4")
    linear = ends(clean.sel(rule="linear"))
    yield from blindness(p, "Clean linear labels on a late feature", *linear, against, p.n_test)


@real_index.figure
def real_index_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy on real inputs under each rule, as the labels move to later features."""
    draw_tasks(result, "feature that gives the labels", xscale="symlog", xlim=(-0.2, None))


def has_frequencies(p: Setting) -> None:
    require(len(p.data.shape) > 1 and not p.layer, "It needs images or series, to have waves.")


@study.experiment(
    source=["noise", "real"],
    couple=[0, 1],
    favoured_by=["geometry", "frequency"],
    needs=has_frequencies,
    cost=lambda p: cost_of_runs(p, 8),
)
def fourier(p: Setting, seed: int, source: str, couple: int, favoured_by: str) -> dict[str, Any]:
    """Does G say more than that low frequencies are easier?

    A pooled network favours smooth directions, so the other trends might only show a bias towards
    low frequencies. This control is ours. We take the cosine waves on which the two accounts
    disagree most: G responds more to one wave than to another, although its frequency is no lower.
    Each wave carries the linear rule of `eigen_index`. On real images GSG takes the place of G,
    where S is the data's second moment.
    """
    shape = synthetic_shape(p) if source == "noise" else inputs(p).shape
    waves, matrix = geometry.cosine_basis(shape), g_of(p, p.model, shape, seed).G.values
    if source == "real":
        matrix = matrix @ features(p, seed)[0].values @ matrix
    response = geometry.variance_shares(matrix, waves).values.clip(0) ** 0.5
    j = (np.minimum.accumulate(response) - response).argsort()[couple]
    j = j if favoured_by == "geometry" else response[: j + 1].argmin()
    if source == "noise":
        score = learn_along(p, p.model, waves.values[j], seed)["accuracy"]
    else:
        x = images(p, "train", p.n_examples, seed).x, images(p, "test", p.n_test, seed).x
        train, test, _ = geometry.labelled_along(*x, waves.values[j], "linear")
        score = accuracy(trained(p, p.model, train, seed)[0], test)
    return {"accuracy": score, "frequency": waves.frequency[j].item(), "response": response[j]}


@fourier.claims
def fourier_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for source, subject in [("noise", "On noise, G"), ("real", "On real inputs, GSG")]:
        score = result.accuracy.sel(source=source).mean("couple")
        arms = pair(score, favoured_by=["geometry", "frequency"])
        yield claims.greater(
            f"{subject} tells the easier of two waves where frequency does not",
            *arms,
            "test accuracy, the wave with more response against the one of lower frequency",
        ).given(*learned(np.maximum(*arms), p.n_test))


@fourier.figure
def fourier_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's test accuracy along the waves that the geometry, or their frequency, favours."""
    ax = plotting.dots(result.accuracy.mean("couple"), "source", "favoured_by")
    ax.set(xlabel="inputs", ylabel="test accuracy")
