"""How arms are scored, and the claims that every pair of target and guide makes.

As in the paper, an arm is scored at the checkpoint where its validation loss, as a mean over the
repeats, is lowest. The paper trains until that loss has stopped falling. We call an arm settled if
its mean over the last third of the budget is less than 5%, or 0.05, below its lowest value before.
With `must_settle` a claim is tested only if both its arms are settled. Otherwise a verdict is about
the budget, whichever way it goes: an arm that is ahead may yet be caught.

In the paper the guide's architecture suits the task far better than the target's. So the claims of
its tables are tested only where our trained guide is better than the target in both compared arms.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from analysis.notebook import claims, scores
from analysis.notebook.claims import Claim, pair
from replications.guidance.arms import GUIDES, TEACHERS, UNTRAINED

A_GUIDE = {"trained": "a trained", "untrained": "an untrained"}
RIVALS = {
    "distillation": "guidance beats distillation",
    "untrained teacher": "an untrained network guides better than it teaches",
    "auxiliary": "guidance beats auxiliary losses",
    "raw input": "guidance beats the raw input",
    "other batch": "guidance beats a guide fed another batch",
}


class Row(NamedTuple):
    """A pair of target and guide in the paper's tables, with its accuracies or perplexities."""

    subject: str
    source: str
    none: float
    trained: float
    untrained: float
    guide_budget: str  # The parameter that trains our guide for longer.
    measure: str = "test_accuracy"


def variable(result: xr.Dataset, measure: str) -> xr.DataArray:
    """For a regression, "test_accuracy" gives R²."""
    return result[measure.replace("accuracy", scores.kind(result))]


def last(result: xr.Dataset, measure: str = "test_accuracy") -> xr.DataArray:
    return variable(result, measure).isel(step=-1)


def chosen(result: xr.Dataset, measure: str = "test_accuracy") -> xr.DataArray:
    if "validation_loss" not in result:
        return last(result, measure)
    best = result.validation_loss.fillna(np.inf).mean("repeat").argmin("step")
    return variable(result, measure).isel(step=best, drop=True)


def has_settled(result: xr.Dataset) -> xr.DataArray:
    loss = result.validation_loss.mean("repeat")
    earlier = loss.head(step=max(1, 2 * loss.step.size // 3)).min("step")
    late = loss.tail(step=max(1, loss.step.size // 3)).mean("step")
    return earlier - late < 0.05 * earlier.clip(min=1)


def if_settled(claim: Claim, arms: xr.Dataset) -> Claim:
    if not np.any(arms.get("must_settle", False)):
        return claim
    reason = "An arm's validation loss is still falling. Give the target more steps."
    return claim.given(has_settled(arms), reason)


def halves(values: xr.DataArray, dimension: str) -> tuple[xr.DataArray, xr.DataArray]:
    size = {dimension: max(1, values.sizes[dimension] // 2)}
    return values.head(size).mean(dimension), values.tail(size).mean(dimension)


def beats(
    statement: str,
    result: xr.Dataset,
    first: str,
    second: str,
    hue: str = "arm",
    measure: str = "test_accuracy",
    at_end: bool = False,
) -> Claim:
    values = last(result, measure) if at_end else chosen(result, measure)
    words = measure.replace("_", " ").replace("accuracy", scores.word(result))
    if at_end:
        words = f"final {words}"
    better = claims.greater if measure.endswith("accuracy") else claims.less
    arms: dict[str, Any] = {hue: [first, second]}
    made = better(statement, *pair(values, **arms), f"{words}, {first} against {second}")
    return if_settled(made, result.sel(arms))


def matches(statement: str, result: xr.Dataset, first: str, second: str) -> Claim:
    control = f"test {scores.word(result)}, {first} against {second}"
    both = pair(chosen(result), arm=[first, second])
    made = claims.within(statement, *both, control, margin=0.05)
    return if_settled(made, result.sel(arm=[first, second]))


def published(claim: Claim, source: str, first: float, second: float) -> Claim:
    """The paper's claim, for which it gives these two accuracies in percent."""
    return claim.paper(source, f"{first:.2f}% against {second:.2f}%", effect=(first - second) / 100)


def about(row: Row, statement: str) -> str:
    if row.subject:
        return f"{row.subject}: {statement}"
    return statement[0].upper() + statement[1:]


def if_guide_learned(claim: Claim, result: xr.Dataset, row: Row) -> Claim:
    trained, untrained = pair(scores.of(result, "guide"), guide=GUIDES)
    reason = "Training did not raise the guide's test score in every repeat."
    return claim.given(trained > untrained, f"{reason} Raise {row.guide_budget}.")


def if_guide_is_better(claim: Claim, result: xr.Dataset, row: Row, *targets: xr.DataArray) -> Claim:
    """The claim is tested only if the trained guide beats each of these scores of a target."""
    own = variable(result, row.measure.replace("test", "guide")).sel(guide="trained", drop=True)
    better = np.less if row.measure == "test_loss" else np.greater
    reason = "On average the trained guide is not better than the target in both arms."
    premise = [better(own.mean(), target.mean()) for target in targets]
    return claim.given(premise, f"{reason} Raise {row.guide_budget}.")


def usual_claims(result: xr.Dataset, row: Row) -> Iterator[Claim]:
    yield from table_claims(result, row)
    for rival in [rival for rival in RIVALS if rival in result.guide]:
        guide = "untrained" if rival in UNTRAINED else "trained"
        made = beats(about(row, RIVALS[rival]), result, guide, rival, "guide", row.measure)
        if rival in TEACHERS:
            targets = pair(chosen(result, row.measure), guide=[guide, rival])
            yield if_guide_is_better(made, result, row, *targets).paper("Fig. 5", "in every task")
        else:
            yield if_guide_learned(made, result, row)


def table_claims(result: xr.Dataset, row: Row) -> Iterator[Claim]:
    """Each guide helps, and the two are in the order that the paper found."""
    theirs, is_loss = row._asdict(), row.measure == "test_loss"
    better, worse = sorted(GUIDES, key=lambda guide: theirs[guide], reverse=not is_loss)
    wanted = {(guide, "none"): f"{A_GUIDE[guide]} guide helps" for guide in GUIDES}
    wanted[better, worse] = f"{A_GUIDE[better]} guide helps more than {A_GUIDE[worse]} one"
    for (arm, control), statement in wanted.items():
        first, second = theirs[arm], theirs[control]
        made = beats(about(row, statement), result, arm, control, "guide", row.measure)
        if is_loss:
            made = made.paper(row.source, f"perplexity {first} against {second}")
        elif first > second:
            made = published(made, row.source, first, second)
        else:
            made = gains_little(result, row)
        targets = pair(chosen(result, row.measure), guide=[arm, control])
        yield if_guide_is_better(made, result, row, *targets)


def gains_little(result: xr.Dataset, row: Row) -> Claim:
    guided, alone = pair(chosen(result), guide=["untrained", "none"])
    statement = about(row, "an untrained guide gains less than 0.05")
    made = claims.less(statement, guided, alone + 0.05, "test score, untrained against none + 0.05")
    made = if_settled(made, result.sel(guide=["untrained", "none"]))
    effect = (row.untrained - row.none) / 100 - 0.05
    return made.paper(row.source, f"{row.untrained}% against {row.none}%", effect=effect)


def matched_sooner(
    result: xr.Dataset, row: Row, source: str, first: str = "untrained", second: str = "trained"
) -> Claim:
    return claims.less(
        about(row, f"the {first} guide is matched sooner than the {second} one"),
        *pair(result.dissimilarity, guide=[first, second]),
        f"mean dissimilarity through training, {first} against {second}",
    ).paper(source)
