"""Which of two perfect cues the network learns."""

from collections.abc import Iterable

import xarray as xr

from analysis import geometry, plotting
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import directions_of, last_index, study, synthetic_shape
from replications.geometry_bias.comparisons import (
    blindness,
    both_models,
    ends,
    indices,
    learned,
    panel_each,
    trend,
)
from replications.geometry_bias.runs import accuracy, cost_of_runs, trained

study.parameter(
    "simplicity_steps",
    1500,
    "For the task with two cues, whose donut is slow to learn.",
    kinds.Whole,
)


def donut_axes(p: Setting) -> list[int]:
    first = max(1, 15 * (last_index(p) + 1) // 1024)
    return [first, first + 1]


@study.experiment(
    model=both_models,
    direction=lambda p: [j for j in indices(p, log=True) if j not in donut_axes(p)],
    cost=lambda p: cost_of_runs(p.but(steps=p.simplicity_steps), p.n_indices, both_models(p)),
)
def simplicity(p: Setting, seed: int, model: str, direction: int) -> dict[str, xr.DataArray]:
    """Does the network prefer a simple cue only where it can see it?

    This is the paper's Figure 5. Two cues each predict the label perfectly. One is linear, a shift
    of ±0.5 along a chosen direction. The other is a donut of radii 1.5 and 0.25 near the top of the
    spectrum. The sizes are those of the authors' code for LeNet, whose donut lies on directions 15
    and 16 of 1,024.

    Networks are said to prefer the simpler, linear cue. Testing with either cue projected out shows
    which was learned. That the donut is ignored means something only if the model does learn it
    when the linear cue lies along some other direction.
    """
    plane, line, n = (
        directions_of(p, seed)[donut_axes(p)],
        directions_of(p, seed)[[direction]],
        p.n_examples,
    )
    donuts = geometry.donut(plane, synthetic_shape(p), n + p.n_test, radii=(1.5, 0.25), seed=seed)
    task = Split(geometry.with_coordinates(donuts.x, line, donuts.y[:, None] - 0.5), donuts.y)
    network, test = trained(p.but(steps=p.simplicity_steps), model, task[:n], seed)[0], task[n:]
    without = [(geometry.remove_directions(test.x, axes), test.y) for axes in (plane, line)]
    found = [accuracy(network, split) for split in without]
    return {"accuracy": xr.DataArray(found, {"cue_left": ["linear", "donut"]})}


@simplicity.claims
def simplicity_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    premise = p.n_test, "simplicity_steps"
    model, control, gap = blindness(
        p,
        "Linear cue on the last direction",
        *ends(result.accuracy.sel(cue_left="linear")),
        "accuracy with the linear cue alone, last direction against first",
        *premise,
    )
    yield from (model.paper("Fig. 5", "100% on the first"), control.paper("Fig. 5a"), gap)
    linear, circles = pair(result.accuracy.sel(model=p.model), cue_left=["linear", "donut"])
    can_learn = learned(circles.max("direction"), *premise)
    yield (
        claims.within(
            "With the linear cue on the first direction, the model ignores the donut",
            ends(circles)[0],
            0.5,
            "accuracy with the donut alone, against guessing",
            margin=0.05,
        )
        .given(*can_learn)
        .paper("Fig. 5", "no better than guessing", effect=0)
    )
    yield (
        claims.greater(
            "Along the spectrum, the model's reliance shifts to the donut",
            trend(circles - linear),
            0,
            "trend of the donut's accuracy minus the linear cue's",
        )
        .between(-1, 1)
        .given(*can_learn)
        .paper("Fig. 5", "a gradual shift")
    )


@simplicity.figure
def simplicity_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy with one cue left, as the linear cue moves down the model's spectrum."""
    for ax, part in panel_each(result.accuracy, "model"):
        ax.axhline(0.5, label="guessing", **plotting.REFERENCE)
        plotting.dots(part, "direction", "cue_left", ax=ax)
        ax.set(xlabel="direction of the linear cue", ylabel="test accuracy with one cue")
