"""Claims and figures about a curve of complexity through training."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim, pair
from analysis.partition import plots
from replications.partition_density.base import landmarks

Premise = tuple[Any, str]  # Whether a claim can be tested, and if not, why.


def late(p: Setting, curve: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray, str]:
    """Its values at the end and at the peak, and those steps in words."""
    *_, peak, end = landmarks(p)
    return *pair(curve, step=[end, peak]), f"step {end:,} against step {peak:,}"


def late_gain(p: Setting, curve: xr.DataArray) -> xr.DataArray:
    at_end, at_peak, _ = late(p, curve)
    return at_end - at_peak


def fits(train_score: xr.DataArray) -> Premise:
    """The premise of every claim about what follows the fit."""
    reason = "A network's training score never reached 0.95. Raise steps."
    return train_score.max("step") >= 0.95, reason


def shown_by(*made: Claim) -> Premise:
    """The premise that there is something to explain or remove, in at least one of these."""
    reason = f"It needs this, which is not shown: {made[0].statement}. Raise steps or repeats."
    return any(claim.verdict == "holds" for claim in made), reason


def three_phases(
    p: Setting, curve: xr.DataArray, where: str = "", premise: Premise = (True, "")
) -> tuple[Claim, Claim, Claim]:
    """The `premise` is that of the second descent."""

    def phase(claim: Callable[..., Claim], statement: str, a: int, b: int) -> Claim:
        values = pair(curve, step=[a, b])
        return claim(statement + where, *values, f"step {a:,} against step {b:,}").given(
            np.array(values) > 0, "No unit switches: the network has died, or radius is too small."
        )

    start, trough, peak, end = *landmarks(p)[:3], int(curve.step[-1])
    fall = phase(claims.less, "Second descent: complexity falls again late in training", end, peak)
    return (
        phase(claims.less, "First descent: complexity falls at once", trough, start),
        phase(claims.greater, "Ascent: complexity rises while the data is fitted", peak, trough),
        fall.given(*premise),
    )


def panels(count: int) -> list[Axes]:
    return plotting.panels(count, size=({1: 5.5, 2: 7}.get(count, 9), 2.6))


def over_training(
    p: Setting, values: xr.DataArray, hue: str | None = None, ax: Axes | None = None
) -> Axes:
    ax = plots.plot_over_training(values, hue, ax=ax)
    for step in landmarks(p)[1:3]:
        ax.axvline(step, label="expected trough and peak", **plotting.REFERENCE)
    return ax
