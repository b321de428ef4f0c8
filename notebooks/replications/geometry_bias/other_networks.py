"""The paper's first conjecture, which carries its theorems over to any architecture."""

from collections.abc import Iterable

import xarray as xr
from torch import nn

from analysis import geometry, models, plotting
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim
from analysis.runtime import derive_seed
from replications.geometry_bias.base import factory, g_cost, g_of, inputs, study
from replications.geometry_bias.theorems import evolution, is_signal, signal_in


@study.experiment(
    network=lambda p: ["linear", "with ReLU", p.model],
    cost=lambda p: [
        g_cost(p, p.model),
        p.work(p.model, 40, 2 * p.delta_models),
        p.delta_models / 200,
    ],
)
def conjecture(p: Setting, seed: int, network: str) -> xr.Dataset:
    """Does the geometry of other networks start to move along GSG too?

    Conjecture 1 says that in any architecture Δ, the first change of G in training, is highly
    correlated with GSG, where S is the data's second moment. We take that to mean a correlation
    above a half.

    We try a convolution with 2 × 2 pooling on white noise, without and with a ReLU, and the model
    under study on real images. G has the same probes as Δ, at σ = 1. The sign and the noise of Δ
    are treated as in `theorem_mlp`.
    """

    def toy() -> nn.Module:
        middle = nn.ReLU() if network == "with ReLU" else nn.Identity()
        layers = nn.Conv2d(1, 32, 3, padding=1, bias=False), middle, nn.AvgPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(32 * 16, 1, bias=False))

    p = p.but(sigma=1.0)
    if network in ("linear", "with ReLU"):
        make_model, x = toy, geometry.gaussian_inputs((1, 8, 8), 32, seed=seed)
        settings = p.pick("sigma", "batch_norm", "device")
        settings["n_models"] = max(p.delta_models, 256)
        g = geometry.average_geometry(toy, (1, 8, 8), seed=seed, **settings).G
    else:
        make_model, x = factory(p, network, inputs(p).shape), inputs(p).train.sample(32, seed).x
        g = g_of(p, network, inputs(p).shape, seed).G
    options = {"batch_norm": p.batch_norm, "replay": not models.is_own(network)}
    return evolution(p, make_model, g, x, seed=derive_seed(seed, "delta"), **options)


@conjecture.claims
def conjecture_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield (
        claims.greater(
            "In the model on real images, Δ is highly correlated with GSG",
            result.agreement.sel(network=p.model, candidate="GSG"),
            0.5,
            "−Corr(Δ, GSG) against a half",
        )
        .given(*is_signal(result.sel(network=p.model)))
        .paper("Conjecture 1")
    )
    for subject, name in [
        ("In a linear convolution", "linear"),
        ("In a convolution with ReLU", "with ReLU"),
        ("In the model on real images", p.model),
    ]:
        yield claims.greater(
            f"{subject}, Δ follows GSG more closely than S or G",
            result.agreement.sel(network=name, candidate="GSG"),
            result.agreement.sel(network=name, candidate=["S", "G"]).max("candidate"),
            "−Corr with GSG against the better of S and G",
        ).given(*is_signal(result.sel(network=name)))


@conjecture.figure
def conjecture_figure(result: xr.Dataset, p: Setting) -> None:
    """How closely Δ follows each candidate, in the two toy convolutions and in the model."""
    ax = plotting.dots(signal_in(result), "network", "candidate")
    ax.axhline(0.5, label="a half", **plotting.REFERENCE)
    ax.set_ylabel("−Corr(Δ, candidate)")
