"""How each model treats its inputs: the directions that it sees, and where it bends."""

from functools import partial
from typing import Any

import xarray as xr
from torch import nn

from analysis import geometry, partition, plotting, probing
from analysis.comparison.causes import classes_of
from analysis.notebook import Setting, kinds
from replications.compare_architectures.base import examples, held_out, names, new, study
from replications.compare_architectures.figures import by_model, draw
from replications.compare_architectures.instruments import (
    beside,
    instrument,
    layer_of,
)
from replications.compare_architectures.tuned import best, reading, tuning_cost

study.parameter("n_models", 1200, "Initialisations behind each G.", kinds.whole(8))
study.parameter(
    "k", 20, "Directions in G's top subspace, and at most a quarter of the inputs.", kinds.Whole
)
study.parameter(
    "blind_below",
    0.25,
    "The figure of geometry marks a response below this as blind.",
    kinds.Share,
)


@instrument(cost=lambda p: [p.work(name, 16, p.n_models) for name in names(p)])
def geometry_(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Does each architecture see the directions that separate the classes?

    An architecture's average geometry G says how strongly its untrained networks react to each
    direction of the input. We estimate it from `n_models` of them. The scatter B of the class means
    holds the directions that separate the classes. For a regression, five equal groups by the first
    target stand in for classes.

    With D inputs, the response is D tr(GB) / (tr G tr B). It is 1 for an architecture without
    preferences, and 0 for one that is blind to the classes. The top share is the share of B within
    the top `k` directions of G, and is k/D by chance. Classes that differ only in their spread, or
    in a pattern that moves about, have the same means, and get no reading.
    """
    if p.weights and model == p.model:
        p.note("geometry describes the architecture, and so does not use weights.")
    if p.data.targets:
        p.note("In geometry, the classes are five equal groups by the first target.")
    train, make_model = examples(p, seed)[0], partial(p.build, model, untrained=True, device="cpu")
    at = layer_of(p, make_model())
    size = (probing.layer_output(make_model(), train.x[:1], at) if at else train.x[:1]).numel()
    settings = p.pick("n_models", "device")
    settings["k"] = max(1, min(p.k, size // 4))
    found = geometry.class_visibility(
        make_model, train.x, classes_of(train.y), **settings, at=at, seed=seed
    )
    return {
        "response": found.response,
        "top_share": beside(measured=found.top_share, chance=found.chance),
    }


@geometry_.figure
def geometry_figure(result: xr.Dataset, p: Setting) -> None:
    """How strongly each architecture responds to the directions between the class means, and how
    much of them lies in its top directions. A response near 0 predicts failure. Above that, more
    of it does not mean a higher score, and often a lower one."""
    left, right = plotting.panels(2)
    by_model(result.response.expand_dims(directions=["between the classes"], axis=-1), left)
    left.axhline(1, label="no preference", **plotting.REFERENCE)
    left.axhspan(0, p.blind_below, label="blind", **plotting.MARGIN)
    draw("geometry", result, right)


def switching(p: Setting, seed: int, network: nn.Module) -> xr.DataArray:
    x, at = held_out(p, seed)[: p.n_points].x, layer_of(p, network)
    radius = partition.usual_radius(network, x, at=at)
    counted = partition.local_complexity(network, x, radius=radius, seed=seed, at=at)
    return (counted.crossings.sum("layer") / counted.units.sum()).mean()


@instrument(cost=lambda p: [*tuning_cost(p), *(p.work(n, 50, p.n_points / 3) for n in names(p))])
def partition_(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Does training move each network's nonlinearity away from the data?

    A unit switches between on and off along a surface in the input space, called its cut. We
    measure the share of units that switch near a test example, within a tenth of the usual distance
    between examples. The control is the same architecture, untrained.
    """
    networks = best(p, model, seed), new(p, model, seed, untrained=True)
    after, before = (reading(partial(switching, p, seed), network) for network in networks)
    return {"share_switching": beside(trained=after, untrained=before)}


@partition_.figure
def partition_figure(result: xr.Dataset, p: Setting) -> None:
    """The share of units that switch near a test example, after and before training. It has not
    been shown to predict which model does better, nor to forecast robustness better than simpler
    measures."""
    draw("partition", result, plotting.wide_panel())
