"""How the data, the labels, the loss and the initial weights change the phases."""

from collections.abc import Iterable
from typing import Any

import xarray as xr

from analysis.notebook import (
    Setting,
    claims,
    kinds,
    scores,
)
from analysis.notebook.claims import Claim
from replications.partition_density.arms import (
    draw_arms,
    first_reaching,
    have_peaked,
    history,
    no_first_descent,
    peaks,
    redesignable,
    runs,
    versus,
)
from replications.partition_density.base import landmarks, study
from replications.partition_density.curves import fits, shown_by, three_phases

study.parameter(
    "sizes",
    [1000, 10000],
    "Training set sizes compared in data_size.",
    kinds.several(kinds.whole(3)),
)
study.parameter(
    "random_sizes", [250, 1000], "Those compared in random_labels.", kinds.several(kinds.whole(3))
)
study.parameter("grokking_examples", 300, "Training examples in grokking.", kinds.whole(3))
study.parameter("grokking_width", 128, "The width there.", kinds.Whole)
study.parameter("grokking_decay", 0.1, "The weight decay there.", kinds.real(closed=True))


@study.experiment(n_examples=lambda p: p.sizes, cost=lambda p: runs(p, len(p.sizes)))
def data_size(p: Setting, seed: int, n_examples: int) -> xr.Dataset:
    """Does more data flatten the peak and bring robustness sooner?

    The papers say so. We train on each of `sizes` examples, with their true labels.
    """
    return history(p.but(n_examples=n_examples), seed)


@data_size.claims
def data_size_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    arms: dict[str, Any] = {"n_examples": [p.sizes[-1], p.sizes[0]]}
    peak = landmarks(p)[2]
    claim = peaks(claims.less, "More data flattens the peak", result, **arms)
    yield claim.given(*fits(scores.of(result, "train"))).paper("2023, Fig. 10")
    if "robust_accuracy" in result:
        robust = result.robust_accuracy.sel(step=slice(peak, None)).mean("step")
        robust = robust.rename(f"mean robust accuracy from step {peak:,}")
        claim = versus(claims.greater, "More data brings robustness sooner", robust, **arms)
        yield claim.paper("2024, Fig. 28", "from 1,000 to 60,000 examples")


@data_size.figure
def data_size_figure(result: xr.Dataset, p: Setting) -> None:
    """At each size of the training set: complexity, and test accuracy clean and under attack."""
    draw_arms(result, "n_examples", "test_accuracy", "robust_accuracy")


@study.experiment(n_examples=lambda p: p.random_sizes, cost=lambda p: runs(p, len(p.random_sizes)))
def random_labels(p: Setting, seed: int, n_examples: int) -> xr.Dataset:
    """Does memorising random labels need more cuts?

    With random labels every example has to be memorised, so more of them should raise the peak and
    prolong the rise. We take the rise to end at the first checkpoint within 10% of the highest
    value.
    """
    return history(p.but(n_examples=n_examples), seed, shuffled=True, until=p.side_steps)


@random_labels.claims
def random_labels_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    arms: dict[str, Any] = {"n_examples": [p.random_sizes[-1], p.random_sizes[0]]}
    higher = peaks(claims.greater, "More random labels raise the peak", result, **arms)
    ended = first_reaching(result.local_complexity, 0.9).clip(min=1).rename("end of the ascent")
    later = versus(claims.greater, "More random labels prolong the ascent", ended, log=True, **arms)
    later = later.given(*have_peaked(result, **arms))
    for claim, source in [(higher, "2023, Fig. 11"), (later, "2024, Fig. 13")]:
        yield claim.given(*fits(scores.of(result, "train"))).paper(source)


@random_labels.figure
def random_labels_figure(result: xr.Dataset, p: Setting) -> None:
    """For each number of randomly labelled examples: complexity, dead units, and the fit."""
    draw_arms(result, "n_examples", "dead_share", "train_accuracy")


@study.experiment(loss=["squared_error", "cross_entropy"], needs=scores.needs_classes, cost=runs)
def loss_(p: Setting, seed: int, loss: str) -> xr.Dataset:
    """Do the three phases appear under the usual cross-entropy loss?

    The papers train their MNIST networks on the squared error against one-hot targets, which the
    reviewers found an odd choice. We train with each loss in turn.
    """
    return history(p.but(loss=loss), seed)


@loss_.claims
def loss_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    curve, fitted = result.local_complexity.sel(loss="cross_entropy"), fits(result.train_accuracy)
    statement = "The late fall is larger under the squared error than under cross-entropy"
    larger = versus(claims.greater, statement, result.late_fall, loss=result.loss.values)
    made = *three_phases(p, curve, ", with cross-entropy", fitted), larger.given(*fitted)
    return [claim.reviewer("The reviews") for claim in made]


@loss_.figure
def loss_figure(result: xr.Dataset, p: Setting) -> None:
    """Under each loss: complexity, and test accuracy clean and under attack."""
    draw_arms(result, "loss", "test_accuracy", "robust_accuracy")


@study.experiment(initial_scale=[1, 8], needs=redesignable, cost=runs)
def grokking(p: Setting, seed: int, initial_scale: float) -> xr.Dataset:
    """When generalisation comes late, does it come with the second descent?

    With its initial parameters scaled by 8, a network fits its training set long before it
    generalises, which is called grokking (Liu et al., arXiv:2210.01117). The papers find no first
    descent there, and generalisation during the second. A run has fitted at the first checkpoint
    within 1% of its best training accuracy, and has generalised at the first within 5% of its best
    test accuracy.
    """
    p = p.but(n_examples=p.grokking_examples, width=p.grokking_width, depth=2)
    p = p.but(weight_decay=p.grokking_decay, radius=p.small_radius)
    until = p.side_steps if initial_scale == 1 else None
    curves = history(p, seed, initial_scale=initial_scale, until=until)

    return curves.assign(
        fitted=first_reaching(scores.of(curves, "train"), 0.99),
        generalised=first_reaching(scores.of(curves, "test"), 0.95),
    )


@grokking.claims
def grokking_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    delay = result.generalised.clip(min=1) / result.fitted.clip(min=1)
    statement, delay = "Large weights delay generalisation", delay.rename("generalised over fitted")
    fitted, large = fits(scores.of(result, "train")), result.sel(initial_scale=8)
    delayed = versus(claims.greater, statement, delay, log=True, initial_scale=[8, 1])
    delayed = delayed.given(*fitted)
    yield delayed.paper("2024, Fig. 7")
    yield no_first_descent(p, "With large weights", large.local_complexity).paper("2023, Fig. 8")
    falls = claims.less(
        "With large weights the network generalises while complexity falls",
        large.local_complexity.sel(step=large.generalised).drop_vars("step"),
        large.local_complexity.sel(step=large.fitted).drop_vars("step"),
        "complexity once generalised, against once fitted",
    )
    yield falls.given(*shown_by(delayed)).paper("2023, Fig. 9")


@grokking.figure
def grokking_figure(result: xr.Dataset, p: Setting) -> None:
    """From the usual and from large initial weights: complexity, the fit, and test accuracy."""
    draw_arms(result, "initial_scale", "train_accuracy", "test_accuracy")
