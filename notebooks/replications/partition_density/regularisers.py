"""How batch norm and weight decay change the phases, in the papers' convolutional network."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from torch import nn

from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim, pair
from replications.partition_density.arms import (
    draw_arms,
    history,
    no_first_descent,
    peaks,
    redesignable,
    runs,
    versus,
)
from replications.partition_density.base import build, study
from replications.partition_density.curves import Premise, fits, late_gain, shown_by, three_phases

study.parameter(
    "decays", [0.01, 1.0], "Compared in weight_decay.", kinds.several(kinds.real(closed=True))
)
study.parameter(
    "on_cnn",
    True,
    "Whether, on images, batch_norm and weight_decay swap mlp for the papers' CNN.",
    kinds.Flag,
)
study.parameter("cnn_steps", 4000, "Its training steps.", kinds.Whole)
study.parameter("cnn_examples", 128, "The size of its training set.", kinds.whole(3))
study.parameter("cnn_batch_size", 16, "Examples in each of its steps.", kinds.whole(2))


def convolutional(p: Setting) -> Setting:
    if not (p.on_cnn and p.model == "mlp" and not p.is_fixed and len(p.data.shape) == 3):
        return p
    budget = {"steps": p.cnn_steps, "n_examples": p.cnn_examples, "batch_size": p.cnn_batch_size}
    return p.but(model="cnn5", depth=0, n_points=max(2, p.n_points // 2), **budget)


@study.shared
def convolves(p: Setting) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in build(p).modules())


def on_a_cnn(p: Setting, claim: Claim, source: str) -> Claim:
    reason = "The papers claim it for convolutional networks. Set model to one."
    return claim.given(convolves(p), reason).paper(source)


def either_descends(p: Setting, arms: Iterable[xr.Dataset]) -> Premise:
    """The premise that one of the arms has a second descent."""
    made = [
        three_phases(p, arm.local_complexity, ", in either arm", fits(scores.of(arm, "train")))[2]
        for arm in arms
    ]
    return shown_by(*made)


@study.experiment(
    normalised=[False, True], needs=redesignable, cost=lambda p: runs(convolutional(p))
)
def batch_norm(p: Setting, seed: int, normalised: bool) -> xr.Dataset:
    """Does batch norm remove the second descent?

    In the papers' convolutional networks, batch norm raises the complexity, and removes the first
    descent, most of the second, and the delayed robustness. So on images we swap the MLP for the
    first paper's CNN, which has five convolutions of 32 channels and a linear head. Its budget is
    in `cnn_steps`, `cnn_examples` and `cnn_batch_size`. If neither network shows a second descent
    or delayed robustness, there is nothing to compare, and that claim is not tested.
    """
    return history(convolutional(p).but(normalised=normalised), seed)


@batch_norm.claims
def batch_norm_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    p = convolutional(p)
    arms: dict[str, Any] = {"normalised": [True, False]}
    normed, plain = pair(result, **arms)
    level = result.local_complexity.mean("step").rename("mean complexity")
    claim = versus(claims.greater, "Batch norm raises the complexity", level, **arms)
    yield on_a_cnn(p, claim, "2023, Fig. 4")
    first = three_phases(p, plain.local_complexity, ", in the control")[0]
    claim = no_first_descent(p, "With batch norm", normed.local_complexity)
    yield on_a_cnn(p, claim.given(*shown_by(first)), "2024, Fig. 12")
    claim = claims.less(
        "Batch norm removes most of the second descent",
        normed.late_fall,
        plain.late_fall / 2,
        "late fall, against half of that without batch norm",
    )
    yield on_a_cnn(p, claim.given(*either_descends(p, [normed, plain])), "2023, Fig. 4")
    if "robust_accuracy" in result:
        gain = late_gain(p, result.robust_accuracy).rename("late gain in robust accuracy")
        statement = "Delayed robustness in either arm"
        delayed = [claims.greater(statement, own, 0, "") for own in pair(gain, **arms)]
        claim = versus(claims.less, "Batch norm takes away delayed robustness", gain, **arms)
        yield on_a_cnn(p, claim.given(*shown_by(*delayed)), "2024, Fig. 12")


@batch_norm.figure
def batch_norm_figure(result: xr.Dataset, p: Setting) -> None:
    """With and without batch norm: complexity, dead units, and accuracy under attack."""
    draw_arms(result, "normalised", "dead_share", "robust_accuracy")


@study.experiment(
    weight_decay=lambda p: p.decays, cost=lambda p: runs(convolutional(p), len(p.decays))
)
def weight_decay_(p: Setting, seed: int, weight_decay: float) -> xr.Dataset:
    """Does weight decay lower the peak?

    The first paper finds on its CNN that strong decay lowers the peak and reduces the second
    descent, so on images we use that CNN. The second paper finds no steady effect. Its text names
    that CNN but its figure shows an MLP, which `on_cnn = False` gives.
    """
    return history(convolutional(p).but(weight_decay=weight_decay), seed)


@weight_decay_.claims
def weight_decay_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    p = convolutional(p)
    arms: dict[str, Any] = {"weight_decay": [p.decays[-1], p.decays[0]]}
    lower = peaks(claims.less, "Weight decay lowers the peak", result, **arms)
    yield on_a_cnn(p, lower.given(*fits(scores.of(result.sel(arms), "train"))), "2023, Fig. 7")
    last = result.local_complexity.sel(step=p.steps).rename(f"complexity at step {p.steps:,}")
    yield versus(claims.less, "Weight decay leaves a lower complexity in the end", last, **arms)
    less = versus(claims.less, "Weight decay reduces the second descent", result.late_fall, **arms)
    yield on_a_cnn(p, less.given(*either_descends(p, pair(result, **arms))), "2023, Fig. 7")


@weight_decay_.figure
def weight_decay_figure(result: xr.Dataset, p: Setting) -> None:
    """At each weight decay: complexity, dead units, and test accuracy."""
    draw_arms(result, "weight_decay", "dead_share", "test_accuracy")
