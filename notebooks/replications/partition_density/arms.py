"""Comparing runs that differ in one setting, and share their seeds.

A curve's peak ends its largest rise, and its late fall is the share of the peak that is lost by the
end. Noise inflates both, so claims only compare them between arms. A curve that is still rising has
no peak yet, so peaks are compared only where both arms are past theirs.
"""

from collections.abc import Callable
from typing import Any

import xarray as xr

from analysis import partition
from analysis.notebook import Setting, claims, kinds, require, scores, sweep
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from analysis.partition import plots
from replications.partition_density.base import base_run, inputs, landmarks, study
from replications.partition_density.curves import Premise, panels
from replications.partition_density.measures import attack, count, points_of, score

study.parameter(
    "side_steps",
    None,
    "If set, random_labels, byol and grokking's control stop by this step.",
    kinds.optional(kinds.Whole),
)


@study.shared
def history(p: Setting, seed: int, **changes: Any) -> xr.Dataset:
    train, networks = base_run(p, seed, **changes)

    def measured(step: int) -> dict[str, Any]:
        counted = count(p, networks[step], points_of(p, "train", train, seed), seed)
        attacked = {}
        if p.data.classes:
            attacked["robust_accuracy"] = attack(p, networks[step], seed).robust_accuracy
        return {
            "local_complexity": counted.local_complexity.mean(),
            "share_switching": counted.local_complexity.mean() / counted.units.sum(),
            "dead_share": counted.dead.sum() / counted.units.sum(),
            f"train_{p.score}": score(p, networks[step], train),
            f"test_{p.score}": score(p, networks[step], inputs(p)[0].test),
            **attacked,
        }

    curves = sweep(measured, step=networks)
    shape = partition.phases(curves.local_complexity)
    return curves.assign(shape).assign(late_fall=shape.second_descent / shape.peak)


def redesignable(p: Setting) -> None:
    require(not p.is_fixed, "The network's design would change, and this one is given.")


def runs(p: Setting, n: int = 2) -> list[Work]:
    return [p.work(p.model, p.batch_size, n * p.steps, width=p.width, depth=p.depth)]


def versus(
    claim: Callable[..., Claim],
    statement: str,
    values: xr.DataArray,
    log: bool = False,
    **arms: Any,
) -> Claim:
    ((setting, (arm, control)),) = arms.items()
    described = f"{values.name}, {setting} {arm} against {control}".replace("_", " ")
    return claim(statement, *pair(values, **arms), described, log=log)


def have_peaked(result: xr.Dataset, **arms: Any) -> Premise:
    both = [arm.peak_step < arm.step[-1] for arm in pair(result, **arms)]
    return both, "A curve is still rising at its last step. Raise steps, or cnn_steps for the CNN."


def peaks(
    claim: Callable[..., Claim], statement: str, result: xr.Dataset, of: str = "peak", **arms: Any
) -> Claim:
    """Compare the arms' `peak` or `peak_step`."""
    is_step = of == "peak_step"
    made = versus(claim, statement, result[of].clip(min=int(is_step)), log=is_step, **arms)
    return made.given(*have_peaked(result, **arms))


def first_reaching(curve: xr.DataArray, share: float) -> xr.DataArray:
    return (curve >= share * curve.max("step")).idxmax("step")


def no_first_descent(p: Setting, subject: str, curve: xr.DataArray) -> Claim:
    after, before = pair(curve, step=[trough := landmarks(p)[1], 0])
    control = f"step {trough:,} against 90% of step 0"
    claim = claims.greater(f"{subject} there is no first descent", after, 0.9 * before, control)
    return claim.given(trough > 0, "The trough is expected at step 0. Raise trough_at.")


def draw_arms(result: xr.Dataset, setting: str, *beside: str) -> None:
    names = [name.replace("accuracy", scores.kind(result)) for name in beside]
    shown = ["local_complexity", *(name for name in names if name in result)]
    for ax, name in zip(panels(len(shown)), shown, strict=True):
        plots.plot_over_training(result[name], setting, ax=ax)
