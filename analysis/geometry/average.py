"""The average geometry G = E[g gᵀ] of an architecture."""

import math
import warnings
from collections.abc import Sequence

import torch
import xarray as xr
from torch import Tensor

from analysis import checks
from analysis.geometry import matrices
from analysis.geometry.population import Factory, Population
from analysis.geometry.probes import Probes
from analysis.runtime import resolve_device, to_numpy

GRADIENTS_PER_INPUT = 4  # With fewer, the smallest eigenvalues come out over four times too low.


@torch.inference_mode(False)
def average_geometry(
    make_model: Factory,
    input_shape: Sequence[int],
    *,
    n_models: int,
    n_probes: int | None = None,
    sigma: float = 1e-3,
    output: int | Sequence[int] = 0,
    batch_norm: str = "eval",
    seed: int = 0,
    device: str | torch.device = "auto",
    at: str | None = None,
    replay: bool = False,
) -> xr.Dataset:
    """G = E[g gᵀ] over fresh models and probes x ~ N(0, σ²I), with g = ∇ₓf for one output f.

    Gives G(row, col), falling eigenvalue(direction), eigenvector(direction, input),
    and from two halves of the models split_half, the Corr between their estimates, and the
    participation_ratio, which sampling noise therefore does not lower.
    top_overlap(direction) is the share of the span of directions 0 to j on which the halves agree.
    With several outputs, as in output=(0, 1), G is the mean of theirs. Where they are initialised
    alike, as logits are, that is the same G from fewer models.
    With n_probes=None, each model gets one probe if the first model's gradient barely varies
    between probes, and otherwise 8. With batch_norm="train", batch norm uses the statistics of each
    model's probes. Eigenvalues often repeat: compare subspaces, not vectors.
    With `at`, such as a token model's embedding, x is that layer's output and not the input.
    `replay` is faster, for a factory whose only randomness comes from the global generators.
    """
    n_models = checks.whole("n_models", n_models)
    device = resolve_device(device)
    population = Population(make_model, input_shape, batch_norm, seed, device, at, replay)
    probes = Probes(population, n_probes, sigma, output)
    first, second = matrices.zeros(2, population.dimension, population.device, "G", copies=7)
    probes.stream(n_models - n_models // 2, lambda g: first.addmm_(g.T, g))
    probes.stream(n_models // 2, lambda g: second.addmm_(g.T, g))
    probes.require_signal()
    n_gradients = n_models * probes.rows_per_model
    result = summary(first, second, n_gradients)
    if n_gradients < GRADIENTS_PER_INPUT * population.dimension:
        warnings.warn(
            f"{n_gradients} gradients are too few for {population.dimension} inputs, so the tail "
            "of the spectrum is an artefact. Raise n_models, or use top_directions.",
            stacklevel=3,
        )
    overlap = to_numpy(matrices.top_overlap(first, second))
    spectrum = matrices.spectrum(result.G)
    return result.assign(
        participation_ratio=result.debiased_participation_ratio.clip(1, population.dimension),
        eigenvalue=spectrum.eigenvalue.clip(min=0),
        eigenvector=spectrum.eigenvector,
        top_overlap=("direction", overlap),
    ).assign_attrs(n_models=n_models, **probes.settings)


def summary(first: Tensor, second: Tensor, n_gradients: int) -> xr.Dataset:
    """G and its reliability, from two independent sums of g gᵀ."""
    g = (first + second) / n_gradients
    return xr.Dataset(
        {
            "G": matrices.labelled(g),
            "participation_ratio": matrices.participation_ratio(g),
            "debiased_participation_ratio": matrices.participation_ratio(first, second),
            "split_half": matrices.correlation(first, second),
            # The lower edge of the Marchenko–Pastur law.
            "tail_shrinkage": max(0, 1 - math.sqrt(len(g) / n_gradients)) ** 2,
        }
    )
