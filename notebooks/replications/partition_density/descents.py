"""The three phases of training, and the robustness that comes with the last."""

from collections.abc import Iterable, Mapping

import xarray as xr

from analysis import plotting
from analysis.notebook import (
    Setting,
    claims,
    scores,
)
from analysis.notebook.claims import Claim
from replications.partition_density.base import (
    base_cost,
    base_run,
    inputs,
    landmarks,
    moments,
    study,
)
from replications.partition_density.curves import (
    fits,
    late,
    late_gain,
    over_training,
    panels,
    three_phases,
)
from replications.partition_density.measures import attack, closely, complexity, score


@study.experiment(points=["train", "test"], step=moments, cost=base_cost)
def phases(p: Setting, seed: int, points: str, step: int) -> xr.Dataset:
    """Does complexity fall, rise and fall again during training?

    We count the cuts near training and test examples at logarithmically spaced steps. The claims
    compare steps that were fixed beforehand, because each run's own lowest and highest points would
    show a descent in any noisy curve. Dead units lower the count as well, so the last claim asks
    whether the fall remains among the living ones.
    """
    train, networks = base_run(p, seed)
    found = score(p, networks[step], train if points == "train" else inputs(p)[0].test)
    return complexity(p, seed, points, step).assign({p.score: found})


@phases.claims
def phases_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    on_train = result.sel(points="train")
    fitted = fits(scores.of(on_train))
    for claim in three_phases(p, on_train.local_complexity, premise=fitted):
        yield claim.paper("2023, Fig. 1")
    at_end, at_peak, when = late(p, on_train.local_complexity / (1 - on_train.dead_share))
    control = f"complexity over the share of living units, {when}"
    claim = claims.less("The second descent is more than units dying", at_end, at_peak, control)
    yield claim.given(*fitted)


@phases.figure
def phases_figure(result: xr.Dataset, p: Setting) -> None:
    """Local complexity, the score, and the share of dead units, as means over the repeats."""
    left, middle, right = panels(3)
    over_training(p, result.local_complexity, "points", left)
    over_training(p, scores.of(result), "points", middle)
    over_training(p, result.dead_share, "points", right).set_ylabel("share of dead units")


@study.answer
def answer(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    on_train = results["phases"].local_complexity.sel(points="train").mean("repeat")
    steps = landmarks(p)
    start, trough, peak, end = (float(on_train.sel(step=step)) for step in steps)
    return (
        f"On average, {start:.1f} units switch near a training example before training, "
        f"{trough:.1f} at step {steps[1]:,}, {peak:.1f} at step {steps[2]:,} and {end:.1f} at the "
        "end. The papers expect a fall, a rise and a second fall."
    )


@study.experiment(step=moments, needs=scores.needs_classes, cost=base_cost)
def robustness(p: Setting, seed: int, step: int) -> xr.Dataset:
    """Does the network become robust to attack as the cuts leave the data?

    The attack is projected gradient ascent on test examples, in which each input entry moves by at
    most `epsilon`. The control is the accuracy on clean inputs, which may also rise late.
    """
    return attack(closely(p, step), base_run(p, seed)[1][step], seed)


@robustness.claims
def robustness_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    at_end, at_peak, when = late(p, result.robust_accuracy)
    yield claims.greater(
        "Robustness arrives with the second descent",
        at_end,
        at_peak,
        f"accuracy under attack, {when}",
    ).paper("2024, Fig. 2", "both begin after about 10,000 steps")
    yield claims.greater(
        "Late in training, robust accuracy gains more than clean accuracy",
        late_gain(p, result.robust_accuracy),
        late_gain(p, result.accuracy),
        "gain over those steps, attacked against clean",
    )


@robustness.figure
def robustness_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy through training, on clean and on attacked inputs."""
    both = result.rename(accuracy="clean", robust_accuracy="attacked")
    ax = plotting.panels(1, size=(7, 3.4))[0]
    over_training(p, both.to_dataarray("inputs", "test accuracy"), "inputs", ax)


@study.experiment(points=["train", "random"], step=moments, cost=base_cost)
def random_points(p: Setting, seed: int, points: str, step: int) -> xr.Dataset:
    """Does the late fall also reach points far from any example?

    The papers say so. We count the cuts around points that are drawn uniformly from the range of
    the inputs.
    """
    return complexity(p, seed, points, step)


@random_points.claims
def random_points_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    at_end, at_peak, when = late(p, result.local_complexity.sel(points="random"))
    claim = claims.less("Complexity also falls late at random points", at_end, at_peak, when)
    yield claim.paper("2024, Fig. 2")


@random_points.figure
def random_points_figure(result: xr.Dataset, p: Setting) -> None:
    """Complexity at training points, and at points drawn uniformly from the inputs' range."""
    over_training(p, result.local_complexity, "points", panels(1)[0])
