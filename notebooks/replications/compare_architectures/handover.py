"""Whether guidance makes a model resemble its guide, by the other instruments."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import geometry, plotting
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from replications.compare_architectures.base import names
from replications.compare_architectures.figures import by_model
from replications.compare_architectures.instruments import instrument
from replications.compare_architectures.learning import overlap
from replications.compare_architectures.seeing import switching
from replications.compare_architectures.tuned import best, best_run, reading, runs


def density_distance(p: Setting, seed: int, network: nn.Module, guide: nn.Module) -> float:
    return abs(np.log10((switching(p, seed, network) / switching(p, seed, guide)).item()))


def geometry_correlation(p: Setting, seed: int, *networks: nn.Module) -> float:
    rows = partial(geometry.input_gradients, n_probes=min(64, p.n_points), seed=seed)
    outputs = range(min(10, p.data.outputs))
    return geometry.gradient_correlation(
        *(torch.cat([rows(n, p.data.shape, output=i) for i in outputs]) for n in networks)
    )


def transfer_cost(p: Setting) -> list[Work]:
    both = names(p)[:2]
    further = [("twin", 1), ("guided", 2), ("guided by its twin", 2)]
    return [
        *runs(p, len(p.lr_factors), "tuning", both),
        *(work for label, count in further for work in runs(p, count, label, [p.model])),
        *(p.work(name, 50, p.n_points / 2) for name in both),
    ]


@instrument(cost=transfer_cost, models=lambda p: [p.model])
def transfer(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Does guidance hand over the guide's inductive bias?

    Guidance only matches hidden representations. If it passes on an architecture's bias, `model`
    should also come to resemble its guide, the first rival, by the other instruments: in the input
    directions that it reacts to (the correlation of their Gᵗ), in how many units switch near the
    data, and in its top features.

    The controls are the unguided model, and the model guided by a trained twin of its own
    architecture, which tells the guide's architecture from the mere presence of a guide. Features
    are close to what the penalty trains, so the first two measures are the harder tests. The
    effects are small, and deciding them takes more repeats than the other experiments need.
    """
    guides = {"none": None, "its twin": best_run(p, model, seed, twin=True)}
    guides["the rival"] = best_run(p, names(p)[1], seed)
    arms = [best(p, model, seed, guide=guide) for guide in guides.values()]
    rival = best(p, names(p)[1], seed)

    def likeness(measure: Callable[..., Any]) -> xr.DataArray:
        values = [reading(partial(measure, p, seed), arm, rival) for arm in arms]
        return xr.DataArray(values, {"guide": [*guides]})

    found = {"feature_overlap": likeness(overlap)}
    try:
        found["density_distance"] = likeness(density_distance)
    except ValueError as error:
        p.note(f"transfer leaves out the partition density. {error}")
    if p.data.vocabulary:
        p.note("transfer leaves out the geometry, as two models' embeddings are not one space.")
        return found
    return found | {"geometry_correlation": likeness(geometry_correlation)}


LIKENESS = {  # What it is of, the claim that means closer, and the name of its axis.
    "geometry_correlation": ("average geometry", claims.greater, "Corr of Gᵗ with the rival's"),
    "density_distance": ("partition density", claims.less, "|log₁₀| of density over the rival's"),
    "feature_overlap": ("features", claims.greater, "feature overlap with the rival"),
}


@transfer.claims
def transfer_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    rival = names(p)[1]
    for key in [key for key in LIKENESS if key in result]:
        words, claim, _ = LIKENESS[key]
        for control, other in [("none", "when unguided"), ("its twin", "under a twin")]:
            yield claim(
                f"Guided by {rival}, {p.model} is closer to it in {words} than {other}",
                *pair(result[key].sel(model=p.model), guide=["the rival", control]),
                f"{key.replace('_', ' ')}, guided by the rival against {control}",
            )


@transfer.figure
def transfer_figure(result: xr.Dataset, p: Setting) -> None:
    """How like the first rival the model becomes under each guide. A grey line joins the networks
    of one repeat, and the claims are about the slopes of those lines."""
    shown = [key for key in LIKENESS if key in result]
    for ax, key in zip(plotting.panels(len(shown)), shown, strict=True):
        words, claim, axis = LIKENESS[key]
        title = f"{words.capitalize()}: {'lower' if claim is claims.less else 'higher'} is closer"
        by_model(result[key], ax, title=title, ylabel=axis)
        by_guide = result[key].sel(model=p.model).transpose("guide", "repeat")
        dots = np.reshape(ax.collections[0].get_offsets(), (*by_guide.shape, 2))
        ax.plot(dots[..., 0], by_guide, color="0.8", linewidth=0.8, zorder=0.5)
