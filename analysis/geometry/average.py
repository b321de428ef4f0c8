"""The average geometry G = E[g gᵀ] of an architecture."""

import warnings
from collections.abc import Sequence

import torch
import xarray as xr
from torch import Tensor

from analysis import checks
from analysis.geometry.matrices import correlation, participation_ratio
from analysis.geometry.probes import Probes, require_signal
from analysis.geometry.stacks import Factory, Population
from analysis.runtime import float64_device, require_memory, resolve_device, to_numpy


@torch.inference_mode(False)
def average_geometry(
    make_model: Factory,
    input_shape: Sequence[int],
    *,
    n_models: int,
    n_probes: int | None = None,
    sigma: float = 1e-3,
    output: int = 0,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> xr.Dataset:
    """G = E[g gᵀ] over fresh models and probes x ~ N(0, σ²I), with g = ∇ₓf for one output f.

    Gives G(row, col), falling eigenvalue(direction), eigenvector(direction, input),
    participation_ratio, and split_half: Corr between the estimates from two halves of the models.
    With n_probes=None, each model gets one probe if the first model's gradient barely varies
    between probes, and otherwise 8. Eigenvalues often repeat: compare subspaces, not vectors.
    """
    n_models = checks.whole("n_models", n_models)
    population = Population(make_model, input_shape, seed, resolve_device(device))
    probes = Probes(population, n_probes, sigma, output)
    first, second = dense_halves(
        population, "G", "Use top_directions, which forms no D x D matrix."
    )
    probes.stream(n_models - n_models // 2, lambda g: first.addmm_(g.T, g))
    probes.stream(n_models // 2, lambda g: second.addmm_(g.T, g))
    require_signal(first + second)
    n_gradients = n_models * (probes.count or 1)
    if n_gradients < population.dimension:
        warnings.warn(
            f"{n_gradients} gradients cannot span {population.dimension} inputs, so the tail of "
            "the spectrum is an artefact. Raise n_models, or use top_directions.",
            stacklevel=2,
        )
    g = (first + second) / n_gradients
    g = (g + g.T) / 2
    values, vectors = torch.linalg.eigh(g)
    return xr.Dataset(
        {
            "G": (("row", "col"), to_numpy(g)),
            "eigenvalue": ("direction", to_numpy(values.flip(0).clamp(min=0))),
            "eigenvector": (("direction", "input"), to_numpy(signed(vectors.T.flip(0)))),
            "participation_ratio": participation_ratio(g),
            "split_half": correlation(first, second),
        },
        {"direction": range(population.dimension)},
        {"n_models": n_models, **probes.settings},
    )


def dense_halves(population: Population, name: str, alternative: str) -> tuple[Tensor, Tensor]:
    """Two zero D × D matrices, if there is room for them and for the work on their sum."""
    size, device = population.dimension, float64_device(population.device)
    request = (
        f"A dense {name} for inputs of shape {population.shape} is {4 * size**2 / 1e9:,.0f} GB "
        "even in float32; computing it in float64"
    )
    require_memory(7 * 8 * size**2, device, request, alternative)
    first, second = torch.zeros(2, size, size, dtype=torch.float64, device=device)
    return first, second


def signed(vectors: Tensor) -> Tensor:
    """Rows turned so that their largest entry is positive, since a solver's signs are arbitrary."""
    return vectors * vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
