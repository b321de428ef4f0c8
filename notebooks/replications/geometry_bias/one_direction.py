"""Learning a label that depends on one direction of noise."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from analysis import geometry, plotting
from analysis.notebook import Setting, claims, kinds, require
from analysis.notebook.claims import Claim, pair
from analysis.runtime import derive_seed
from replications.geometry_bias.base import (
    directions_of,
    last_index,
    n_parameters,
    study,
    synthetic_shape,
)
from replications.geometry_bias.comparisons import (
    blindness,
    both_models,
    does_worse,
    ends,
    indices,
    learned,
    panel_each,
    trend,
)
from replications.geometry_bias.runs import accuracy, cost_of_runs, trained

study.parameter(
    "label_noise",
    0.2,
    "Noise in the labelling coordinate, relative to the inputs' scale.",
    kinds.Positive,
)
study.parameter("examples_per_weight", 1.0, "For the under-parameterised run.", kinds.Positive)


AMPLITUDES = {"linear": 0.9, "quadratic": 2.0, "sine": 5.0}
TASKS: dict[str, Any] = {"model": both_models, "rule": [*AMPLITUDES], "labels": ["clean", "noisy"]}


def learn_along(
    p: Setting, model: str, axis: np.ndarray, seed: int, rule: str = "linear", labels: str = "clean"
) -> dict[str, float]:
    """The test accuracy on noise whose labels follow a rule along one axis."""
    amplitude, n = AMPLITUDES[rule], p.n_examples
    x = geometry.gaussian_inputs(synthetic_shape(p), n + p.n_test, seed=seed)
    signal = amplitude * geometry.gaussian_inputs((1,), len(x), seed=derive_seed(seed, "signal"))
    x = geometry.with_coordinates(x, axis[None], signal)
    noise = p.label_noise * amplitude if labels == "noisy" else 0
    train, test, ceiling = geometry.labelled_along(x[:n], x[n:], axis, rule, noise=noise, seed=seed)
    return {"accuracy": accuracy(trained(p, model, train, seed)[0], test), "ceiling": ceiling}


@study.shared
def along_direction(
    p: Setting, model: str, direction: int, seed: int, rule: str = "linear", labels: str = "clean"
) -> dict[str, float]:
    return learn_along(p, model, directions_of(p, seed)[direction], seed, rule, labels)


def falls(p: Setting, task: str, score: xr.DataArray) -> Claim:
    statement, control = f"{task}: accuracy falls with the index", "trend of the test accuracy"
    claim = claims.less(statement, trend(score), 0, control).between(-1, 1)
    return claim.given(*learned(score.max("direction"), p.n_test))


def draw_tasks(result: xr.Dataset, xlabel: str, **axis: Any) -> None:
    tasks = result.stack(task=["labels", "rule"])
    for ax, part in panel_each(tasks, "task", across=3, size=(10, 5.6)):
        ceiling = part.ceiling.mean(["repeat", "model"])
        ax.plot(part.direction, ceiling, label="ceiling", **plotting.REFERENCE)
        plotting.curves(part.accuracy, "direction", "model", ax=ax, marker="o")
        title = f"{part.rule.item()} rule, {part.labels.item()} labels"
        ax.set(title=title, xlabel=xlabel, ylabel="test accuracy", **axis)


@study.experiment(
    **TASKS, direction=indices, cost=lambda p: cost_of_runs(p, 6 * p.n_indices, both_models(p))
)
def eigen_index(
    p: Setting, seed: int, model: str, rule: str, labels: str, direction: int
) -> dict[str, float]:
    """Does accuracy fall as the signal moves to directions that the model feels less?

    As in the paper's Figure 10, the signal moves from the model's first direction to its last. The
    task stays equally hard, so a learner without a bias should not notice. A trend is Kendall's
    rank correlation of the accuracy with the direction's index.

    The input is unit noise, except that its coordinate along the chosen direction is a standard
    normal number a, times an amplitude. The label says whether a, a² or sin πa is above its median.
    These are the linear, quadratic and sine rules, with amplitudes of 0.9, 2 and 5. Noisy labels
    are taken from a plus Gaussian noise, and the ceiling is then the accuracy of the true rule.
    """
    return along_direction(p, model, direction, seed, rule, labels)


@eigen_index.claims
def eigen_index_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    against = "test accuracy, last direction against first"
    clean, noisy = pair(result.accuracy, labels=["clean", "noisy"])
    for rule in AMPLITUDES:
        own = clean.sel(model=p.model, rule=rule)
        yield falls(p, f"{rule.title()} rule along G's directions", own).paper("Fig. 10")
    linear = ends(clean.sel(rule="linear"))
    yield from blindness(p, "Linear rule on the last direction", *linear, against, p.n_test)
    noisy = noisy.sel(model=p.model).mean("rule", skipna=False)
    yield does_worse("Noisy labels on the last direction", *ends(noisy), against, p.n_test)


@eigen_index.figure
def eigen_index_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy under each rule, as the signal moves down the model's spectrum."""
    draw_tasks(result, "direction of the signal")


@study.experiment(
    factor=[0.01, 0.1, 1.0, 10.0],
    direction=lambda p: [0, last_index(p)],
    cost=lambda p: cost_of_runs(p, 8),
)
def learning_rate(p: Setting, seed: int, factor: float, direction: int) -> dict[str, float]:
    """Can another learning rate rescue a hidden direction?

    As in the paper's Figure 14, we repeat the linear task of `eigen_index`, from a hundredth of the
    usual rate to ten times it. The highest rate is meant to be too high, so diverging there is a
    result: the network keeps the accuracy that it has, or that of guessing if its outputs are
    undefined. Every claim compares with the usual rate, so none is tested if training diverges at
    that rate or below.
    """
    found = along_direction(p.but(lr=factor * p.lr), p.model, direction, seed)
    excuse = f"Training diverged at {factor:g} times lr, which counts as a result."
    if factor > 1 and p.excuse(excuse):
        return found | {"accuracy": np.nan_to_num(found["accuracy"], nan=0.5)}
    return found


@learning_rate.claims
def learning_rate_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    on_first, on_last = ends(result.accuracy)

    def less(statement: str, arms: tuple[xr.DataArray, xr.DataArray], control: str) -> Claim:
        premise = learned(np.maximum(*arms), p.n_test)
        return claims.less(statement, *arms, control).given(*premise).reviewer("Fig. 14")

    yield less(
        "No learning rate rescues the last direction",
        (on_last.max("factor"), on_first.sel(factor=1)),
        "best accuracy on the last direction against the usual rate on the first",
    )
    for word, factor in [("lower", 0.01), ("higher", 10)]:
        yield less(
            f"A much {word} learning rate does worse on the first direction",
            pair(on_first, factor=[factor, 1]),
            f"test accuracy, {factor:g} times the rate against the usual one",
        )


@learning_rate.figure
def learning_rate_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's test accuracy at each rate, with the signal along its first or last direction."""
    ax = plotting.curves(
        result.accuracy, "factor", "direction", ax=plotting.wide_panel(), marker="o"
    )
    ax.set(xscale="log", xlabel=f"learning rate, as a multiple of {p.lr:g}", ylabel="test accuracy")


def with_plenty(p: Setting) -> Setting:
    n = math.ceil(p.examples_per_weight * n_parameters(p, p.model))
    return p.but(n_examples=n, steps=max(p.steps, 3 * n // p.batch_size))


def fits_in_memory(p: Setting) -> None:
    n_entries = with_plenty(p).n_examples * (last_index(p) + 1)
    require(n_entries <= 5e8, "Its examples take over 2 GB. Lower examples_per_weight.")


@study.experiment(
    direction=indices,
    needs=fits_in_memory,
    cost=lambda p: cost_of_runs(with_plenty(p), p.n_indices),
)
def underparameterised(p: Setting, seed: int, direction: int) -> xr.Dataset:
    """Does the bias remain when there are as many examples as parameters?

    As in the paper's Figure 11, we repeat the linear task of `eigen_index` with
    `examples_per_weight` times as many examples as the model has parameters. It trains for the
    usual number of steps or for three epochs, whichever is more.
    """
    size = f"{with_plenty(p).n_examples:,} examples for {n_parameters(p, p.model):,} parameters"
    return xr.Dataset(
        along_direction(with_plenty(p), p.model, direction, seed), attrs={"size": size}
    )


@underparameterised.claims
def underparameterised_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    first, final = ends(result.accuracy)
    claim = claims.less(
        "Without over-parameterisation, the last direction is still worse",
        final,
        first,
        f"test accuracy on {with_plenty(p).n_examples:,} examples, last direction against first",
    ).given(*learned(np.maximum(first, final), p.n_test))
    reason = "There are fewer examples than parameters. Raise examples_per_weight to 1."
    yield claim.given(p.examples_per_weight >= 1, reason).reviewer("Fig. 11")


@underparameterised.figure
def underparameterised_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's test accuracy along its spectrum, after training on this many examples."""
    ax = plotting.curves(result.accuracy, "direction", ax=plotting.wide_panel(), marker="o")
    ax.set(
        title=result.attrs.get("size", ""), xlabel="direction of the signal", ylabel="test accuracy"
    )
