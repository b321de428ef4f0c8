"""The geometry of many networks while they train."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from analysis import geometry, plotting, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, scores, sweep
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from analysis.runtime import derive_seed
from replications.geometry_bias.base import g_cost, g_of, inputs, study
from replications.geometry_bias.comparisons import both_models, panel_each
from replications.geometry_bias.real_data import g_through, images, on_images
from replications.geometry_bias.runs import cost_of_runs
from replications.geometry_bias.theorems import alignment

study.parameter("members", 25, "Training runs behind each G during training.", kinds.whole(2))
study.parameter("tracking_steps", 40, "Full-batch steps of each tracked run.", kinds.Whole)


@study.shared
def summed_halves(p: Setting, model: str, labels: str, seed: int) -> list[xr.DataArray]:
    """Gᵗ through training, summed over each half of the members."""
    p = on_images(p, model, p.tracking_steps).but(batch_size=p.n_memorised)
    p = p.but(optimizer="adam", lr=1e-3) if labels == "shuffled" else p
    moments = training.checkpoints(p.steps, 9)
    halves: list[Any] = [0, 0]
    for member in range(p.members):
        own_seed = derive_seed(seed, "member", member)
        train = images(p, "train", p.n_memorised, own_seed, "two classes")
        if labels == "shuffled":
            train = Split(train.x, train.sample(len(train), own_seed).y)
        halves[member % 2] += g_through(p, model, train, own_seed, moments, clip=5)
    return halves


def tracking_cost(p: Setting) -> list[Work]:
    each = p.but(steps=p.tracking_steps + 9, batch_size=p.n_memorised)
    return [*cost_of_runs(each, 2 * p.members, both_models(p)), g_cost(p, p.control_model)]


@study.experiment(
    model=both_models, labels=["true", "shuffled"], needs=scores.needs_classes, cost=tracking_cost
)
def tracking(p: Setting, seed: int, model: str, labels: str) -> xr.Dataset:
    """Does the geometry move towards GSG in real training?

    This is the paper's Figures 2 and 8. Many networks train with full batches on two classes, each
    on its own images. Gᵗ is G measured on those networks at step t, and we compare it with GSG and
    with S, the data's second moment. With shuffled labels they use Adam. Here the paper's text and
    code agree on probes of σ = 1.

    Noise in Gᵗ pulls the correlations down, and less so as the networks come to agree, which alone
    would look like a rise. So we divide by the factor that `split_half` gives. The paper claims a
    rise at the very start, so early means the mean of the two checkpoints after step 0, in the
    first quarter of the steps.
    """
    halves = summed_halves(p, model, labels, seed)
    g = g_of(p.but(sigma=1.0), model, inputs(p).shape, seed).G
    x = images(p, "train", p.n_images, seed)

    def compare(step: int) -> dict[str, Any]:
        first, second = (half.sel(step=step) for half in halves)
        return {
            "correlation": alignment(first + second, g, x),
            "split_half": geometry.correlation(first, second),
        }

    return sweep(compare, step=halves[0].step.values.tolist())


def without_noise(result: xr.Dataset) -> xr.DataArray:
    factor = np.sqrt(2 * result.split_half / (1 + result.split_half))
    return (result.correlation / factor).clip(max=1)


@tracking.claims
def tracking_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    correlation = without_noise(result)
    start, early = correlation.isel(step=0), correlation.isel(step=slice(1, 3)).mean("step")
    for kind, source in [("true", "Fig. 2"), ("shuffled", "Fig. 8")]:
        own = {"model": p.model, "labels": kind}
        yield claims.greater(
            f"With {kind} labels, the model's Gᵗ first moves towards GSG",
            early.sel(own).sel(candidate="GSG"),
            start.sel(own).sel(candidate="GSG"),
            "Corr with GSG, early against step 0",
        ).paper(source)
        yield claims.greater(
            f"With {kind} labels, the model's early Gᵗ follows GSG more closely than S",
            *pair(early.sel(own), candidate=["GSG", "S"]),
            "early Corr, with GSG against with S",
        ).paper(source)
    yield claims.greater(
        "The control's Gᵗ first moves towards S",
        early.sel(model=p.control_model, labels="true", candidate="S"),
        start.sel(model=p.control_model, labels="true", candidate="S"),
        "Corr with S, early against step 0",
    ).paper("Fig. 2a")


@tracking.figure
def tracking_figure(result: xr.Dataset, p: Setting) -> None:
    """How closely Gᵗ follows each architecture's own GSG, and S, with true and shuffled labels."""
    curves = without_noise(result).drop_sel(candidate="G").stack(run=["model", "labels"])
    for ax, part in panel_each(curves, "run"):
        plotting.curves(part, "step", "candidate", ax=ax, marker=".")
        ax.set(title=f"{ax.get_title()} labels", ylabel="Corr(Gᵗ, candidate)")
