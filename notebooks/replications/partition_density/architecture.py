"""How depth, width and the activation change the phases."""

from collections.abc import Iterable

import xarray as xr

from analysis import plotting
from analysis.notebook import Setting, claims, kinds, scores, sweep
from analysis.notebook.claims import Claim
from analysis.partition import plots
from replications.partition_density.arms import draw_arms, history, peaks, redesignable, runs
from replications.partition_density.base import base_run, study
from replications.partition_density.curves import fits, three_phases
from replications.partition_density.slices import mapped_slice, three_examples

study.parameter(
    "depths", [1, 2, 4], "Compared in the experiment depth.", kinds.several(kinds.Whole)
)
study.parameter("widths", [16, 64, 128], "Compared in width.", kinds.several(kinds.Whole))


@study.experiment(
    depth=lambda p: p.depths, needs=redesignable, cost=lambda p: runs(p, len(p.depths))
)
def depth_(p: Setting, seed: int, depth: int) -> xr.Dataset:
    """Do deeper networks reach the second descent sooner?

    The papers say so. We train a network at each of `depths`, and compare the steps at which their
    complexity peaks.
    """
    return history(p.but(depth=depth), seed)


@depth_.claims
def depth_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    arms = {"depth": [p.depths[-1], p.depths[0]]}
    claim = peaks(claims.less, "Deeper networks peak sooner", result, "peak_step", **arms)
    yield claim.paper("2024, Table 1")


@depth_.figure
def depth_figure(result: xr.Dataset, p: Setting) -> None:
    """At each depth: complexity, the same as a share of all units, and the share of dead units."""
    draw_arms(result, "depth", "share_switching", "dead_share")


@study.experiment(
    width=lambda p: p.widths, needs=redesignable, cost=lambda p: runs(p, len(p.widths))
)
def width_(p: Setting, seed: int, width: int) -> xr.Dataset:
    """Do wider networks peak higher, and sooner?

    The papers say so, and we train a network at each of `widths`. They also find that the peak
    shrinks again beyond 1,000 units, which is tested only if `widths` goes that far.
    """
    return history(p.but(width=width), seed)


@width_.claims
def width_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    least, moderate = p.widths[0], max([p.widths[1], *(w for w in p.widths if w <= 1000)])
    most = p.widths[-1]
    made = [
        peaks(claims.greater, "Wider networks peak higher", result, width=[moderate, least]),
        peaks(claims.less, "Wider networks peak sooner", result, "peak_step", width=[most, least]),
    ]
    for w in [w for w in p.widths if w > moderate]:
        statement = f"At width {w} the peak shrinks"
        made.append(peaks(claims.less, statement, result, width=[w, moderate]))
    return [claim.paper("2023, Fig. 6", "from width 20 to 1,000; lower at 2,000") for claim in made]


@width_.figure
def width_figure(result: xr.Dataset, p: Setting) -> None:
    """At each width: complexity, the same as a share of all units, and the share of dead units."""
    draw_arms(result, "width", "share_switching", "dead_share")


@study.experiment(activation=["relu", "gelu"], needs=redesignable, cost=runs)
def gelu(p: Setting, seed: int, activation: str) -> xr.Dataset:
    """Do the three phases appear with a smooth activation?

    A GELU network has no exact regions, but the same test of signs counts the units that are near
    their bend. The papers see the same phases there.
    """
    return history(p.but(activation=activation), seed)


@gelu.finish
def gelu_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    def last_map(activation: str) -> xr.Dataset:
        train, networks = base_run(p.but(activation=activation), p.first_seed)
        return mapped_slice(p, networks[p.steps], three_examples(train, p.first_seed))

    maps = sweep(last_map, activation=["relu", "gelu"])
    return result.assign(last_map=maps.crossings.sum("layer", keep_attrs=True))


@gelu.claims
def gelu_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    arm = result.sel(activation="gelu")
    made = three_phases(p, arm.local_complexity, ", with GELU", fits(scores.of(arm, "train")))
    return [claim.paper("2024, Fig. 34") for claim in made]


@gelu.figure
def gelu_figure(result: xr.Dataset, p: Setting) -> None:
    """ReLU against GELU. The maps show the first repeat's last networks on the slice's plane."""
    draw_arms(result, "activation", "dead_share", "test_accuracy")
    for ax, name in zip(plotting.panels(2, size=(6, 2.2)), result.activation.values, strict=True):
        view = result.last_map.sel(activation=name).expand_dims("layer")
        plots.plot_map(view.to_dataset(name="crossings"), ax=ax).set_title(name)
