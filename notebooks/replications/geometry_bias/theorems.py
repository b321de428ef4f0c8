"""How the geometry starts to move: the paper's two theorems."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import geometry, plotting
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import study
from replications.geometry_bias.comparisons import Premise, panel_each

study.parameter("delta_models", 1600, "Initialisations behind each Δ.", kinds.whole(2))


def alignment(matrix: xr.DataArray, g: xr.DataArray, x: Tensor | Split) -> xr.DataArray:
    """Corr of a matrix with each of three candidates."""
    s = geometry.data_matrix(x)
    candidates = {"GSG": g.values @ s.values @ g.values, "S": s, "G": g}
    values = [geometry.correlation(matrix, candidate) for candidate in candidates.values()]
    return xr.DataArray(values, {"candidate": list(candidates)})


def evolution(
    p: Setting, make_model: Callable[[], nn.Module], g: xr.DataArray, x: Tensor, **settings: Any
) -> xr.Dataset:
    """Minus the correlation of Δ with each candidate, with the noise in Δ divided out."""
    with p.naming(n_models="delta_models", make_model="model"):
        found = geometry.geometry_evolution(
            make_model, x, n_models=p.delta_models, device=p.device, **settings
        )
    half = found.split_half.clip(min=0.5)  # Below this it is too noisy to divide by, and warns.
    agreement = -alignment(found.delta, g, x) / np.sqrt(2 * half / (1 + half))
    return xr.Dataset({"agreement": agreement, "split_half": found.split_half})


def is_signal(result: xr.Dataset) -> Premise:
    return result.split_half >= 0.5, "Δ is mostly noise. Raise delta_models."


def signal_in(result: xr.Dataset) -> xr.DataArray:
    return result.agreement.where(is_signal(result)[0])


@study.experiment(
    inputs=[4, 16, 64], width=[2, 16, 128, 1024], cost=lambda p: [p.delta_models / 200]
)
def theorem_mlp(p: Setting, seed: int, inputs: int, width: int) -> xr.Dataset:
    """Does the geometry of an MLP start to move along the data?

    Δ is the rate at which G changes as training begins, and S is the data's second moment. The
    paper expects Δ to be a multiple of GSG, which in an MLP is S, as its G favours no direction.
    For a ReLU network with one hidden layer and no biases, Theorem 3.1 says that the size of the
    correlation between Δ and S tends to 1 as the width and the number of inputs both grow. The
    control is G itself.

    The multiple is negative (the paper's Equation 3 and Section 3.1), because the first thing that
    training does is shrink the random initial function. So the figure shows minus the correlation.
    The labels are zero, which leaves the mean of Δ unchanged and lowers its noise.

    The noise that remains lowers every correlation by a factor that `split_half` gives. We divide
    by that factor, since the noise grows with the number of inputs and would count against the
    theorem. Where `split_half` is below a half, Δ is mostly noise, so it is not drawn and its
    claims are not tested.
    """

    def make_model() -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, width, False), nn.ReLU(), nn.Linear(width, 1, False))

    p.note("The theorem fixes the network and its inputs, so model and dataset play no part.")
    x = geometry.gaussian_inputs((inputs,), 32, seed=seed) * torch.linspace(1, 0.1, inputs)
    found = evolution(p, make_model, xr.DataArray(np.eye(inputs)), x, seed=seed, replay=True)
    return found.drop_sel(candidate="GSG")


@theorem_mlp.claims
def theorem_mlp_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    with_s, largest = result.agreement.sel(candidate="S"), {"inputs": 64, "width": 1024}
    grows = claims.greater(
        "Δ lines up with S as an MLP's width and inputs grow",
        with_s.sel(largest),
        with_s.sel(inputs=4, width=16),
        "−Corr(Δ, S), width 1024 on 64 inputs against 16 on 4",
    ).paper("Theorem 3.1", "|Corr| tends to 1")
    inputs_alone = claims.greater(
        "In a wide MLP, more inputs alone bring Δ closer to S",
        *pair(with_s.sel(width=1024), inputs=[64, 4]),
        "−Corr(Δ, S) at width 1024, 64 inputs against 4",
    )
    follows = claims.greater(
        "In a wide MLP, Δ follows S and not G",
        *pair(result.agreement.sel(largest), candidate=["S", "G"]),
        "−Corr with S against G",
    )
    return [claim.given(*is_signal(result)) for claim in (grows, inputs_alone, follows)]


@theorem_mlp.figure
def theorem_mlp_figure(result: xr.Dataset, p: Setting) -> None:
    """How closely Δ follows the data's S and the architecture's G, as the hidden layer widens."""
    found = signal_in(result)
    found = found if "inputs" in found.dims else found.expand_dims(inputs=[16])
    for ax, part in panel_each(found, "candidate"):
        plotting.curves(part, "width", "inputs", ax=ax, marker="o")
        ax.set(title=f"with {ax.get_title()}", xscale="log", ylabel="−correlation of Δ")


@study.experiment(width=[1, 4, 16, 64], cost=lambda p: [p.delta_models / 500])
def theorem_conv(p: Setting, seed: int, width: int) -> xr.Dataset:
    """Does the geometry of a linear convolution start to move along GSG?

    Theorem 3.2 says that Δ, the first change of G in training, lines up with GSG in one linear
    convolution with global average pooling, as its channels grow. S is the data's second moment.
    The sign and the noise of Δ are treated as in `theorem_mlp`.

    Our convolution has 5 × 5 kernels, on white 8 × 8 noise. Its G is exactly a multiple of AᵀA,
    where A takes an image to its mean patch. That G has few directions and is itself close to GSG,
    so the rival is S.
    """

    def make_model() -> nn.Module:
        layers = nn.Conv2d(1, width, 5, bias=False), nn.AvgPool2d(4), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(width, 1, bias=False))

    p.note("The theorem fixes the network and its inputs, so model and dataset play no part.")
    patch = nn.functional.unfold(torch.eye(64).reshape(64, 1, 8, 8), 5).mean(2).double().numpy()
    x = geometry.gaussian_inputs((1, 8, 8), 32, seed=seed)
    return evolution(p, make_model, xr.DataArray(patch @ patch.T), x, seed=seed, replay=True)


@theorem_conv.claims
def theorem_conv_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    wide, narrow = pair(result.agreement.sel(candidate="GSG"), width=[64, 1])
    multiple = claims.within(
        "In a wide linear convolution with global pooling, Δ is a multiple of GSG",
        wide,
        1,
        "−Corr(Δ, GSG) at 64 channels, against 1",
        margin=0.01,
    )
    grows = claims.greater(
        "Δ lines up with GSG as a linear convolution with global pooling widens",
        wide,
        narrow,
        "−Corr(Δ, GSG), 64 channels against 1",
    ).paper("Theorem 3.2", "|Corr| tends to 1")
    follows = claims.greater(
        "In a wide linear convolution, Δ follows GSG and not S",
        *pair(result.agreement.sel(width=64), candidate=["GSG", "S"]),
        "−Corr with GSG against S",
    )
    return [claim.given(*is_signal(result)) for claim in (multiple, grows, follows)]


@theorem_conv.figure
def theorem_conv_figure(result: xr.Dataset, p: Setting) -> None:
    """How closely Δ follows each candidate in a linear convolution."""
    if "network" in result.dims:  # A result of version 0.1 holds the networks of `conjecture`.
        ax = plotting.dots(result.agreement, "network", "candidate")
    else:
        ax = plotting.wide_panel()
        plotting.curves(signal_in(result), "width", "candidate", ax=ax, marker="o")
        ax.set_xscale("log")
    ax.set_ylabel("−Corr(Δ, candidate)")
