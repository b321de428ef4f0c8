"""How a run is summed up, and the premises and claims that several experiments share.

The gap has spikes, so a run's late gap is its median over the last third of training. Claims about
a model that generalises are tested only on networks that fit: their accuracy on what they saw ends
above a half. For all of the paper's claims it is enough that this accuracy rose.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import xarray as xr

from analysis.notebook import claims, scores
from analysis.notebook.claims import Claim

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)


class Terms(NamedTuple):
    """What the two probes are called, and their score."""

    seen: str
    unseen: str
    score: str


def terms(result: xr.Dataset) -> Terms:
    if result.attrs.get("shifted"):
        return Terms("training distribution", "shifted examples", scores.word(result))
    return Terms("seen combinations", "unseen combinations", "both labels right")


def each(result: Labelled, dimension: str) -> list[tuple[str, Labelled]]:
    return [(label, result.sel({dimension: label})) for label in result[dimension].values]


def late(values: xr.DataArray) -> xr.DataArray:
    return values.sel(step=slice(2 * values.step.max().item() / 3, None)).median("step")


def last(values: Labelled) -> Labelled:
    return values.isel(step=-1, drop=True)


def late_ratio(result: xr.Dataset) -> xr.DataArray:
    return late(result.gap) / late(result.floor)


def if_learned(claim: Claim, result: xr.Dataset) -> Claim:
    on_seen = scores.of(result, "train")
    enough = last(on_seen) > on_seen.sel(step=0).clip(max=0.5)
    return claim.given(enough, "A network gained no accuracy in training. Change steps or lr.")


def if_fitted(claim: Claim, result: xr.Dataset) -> Claim:
    reason = f"A network's {scores.word(result)} on what it saw ends below 0.5. Change steps or lr."
    return claim.given(last(scores.of(result, "train")) > 0.5, reason)


def against_floor(compare: Callable[..., Claim], statement: str, result: xr.Dataset) -> Claim:
    """`compare` is claims.greater or claims.less."""
    control = "late gap against its noise floor"
    claim = compare(statement, late(result.gap), late(result.floor), control, log=True)
    return if_learned(claim, result)


def is_biased(subject: str, result: xr.Dataset) -> Claim:
    statement = f"{subject}: the training gradient is biased, beyond noise"
    claim = against_floor(claims.greater, statement, result)
    return claim.paper("Abstract", "biased in six kinds of standard network")


def ends_worse(subject: str, result: xr.Dataset) -> Claim:
    seen, unseen, _ = terms(result)
    claim = claims.greater(
        f"{subject}: the final loss is higher on {unseen}",
        last(result.test_loss),
        last(result.train_loss),
        f"held-out loss, {unseen} against {seen}",
        log=True,
    )
    return if_learned(claim, result).paper("The review discussion", "far above the training loss")
