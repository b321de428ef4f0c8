"""The leading directions of G, without the D × D matrix."""

import warnings
from collections.abc import Sequence

import torch
import xarray as xr
from torch import Tensor

from analysis import checks
from analysis.geometry.matrices import signed
from analysis.geometry.population import Factory, Population
from analysis.geometry.probes import BLOCK_BYTES, Probes
from analysis.runtime import (
    float64_device,
    gaussian,
    generator,
    require_memory,
    resolve_device,
    to_numpy,
)


@torch.inference_mode(False)
def top_directions(
    make_model: Factory,
    input_shape: Sequence[int],
    k: int,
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
    """The top `k` eigenvector(direction, input) of G, from a one-pass Nyström sketch.

    Eigenvalues fitted to few gradients are inflated, so a quarter of the models is held out, and
    eigenvalue(direction) is vᵀGv on those, with its `standard_error` over the models. `captured` is
    their sum over the held-out trace of G. A `fitted_eigenvalue` far above the held-out one marks a
    direction that is mostly noise. Other arguments are those of `average_geometry`.
    """
    n_models = checks.whole("n_models", n_models, least=2)
    device = resolve_device(device)
    population = Population(make_model, input_shape, batch_norm, seed, device, at, replay)
    probes = Probes(population, n_probes, sigma, output)
    size, device = population.dimension, float64_device(population.device)
    if checks.whole("k", k) > size:
        raise ValueError(f"k={k} is more than the {size} input dimensions. Lower k.")
    rank = min(size, 4 * k + 32)
    n_bytes = 8 * rank * (4 * size + 5 * rank) + BLOCK_BYTES
    require_memory(n_bytes, device, f"A sketch for {k} directions", "Lower k.")
    n_held_out = max(1, n_models // 4)

    test_matrix = gaussian(generator(seed, "sketch"), size, rank).to(device).double()
    sketch = torch.zeros_like(test_matrix)
    probes.stream(n_models - n_held_out, lambda g: sketch.addmm_(g.T, g @ test_matrix))
    probes.require_signal()
    rows = probes.rows_per_model
    if (n_fitted := (n_models - n_held_out) * rows) < k:
        raise ValueError(f"{n_fitted} gradients cannot give {k} directions. Raise n_models.")
    fitted, vectors = _nystrom(sketch, test_matrix, k)

    by_model, trace = [], sketch.new_zeros(())

    def hold_out(g: Tensor) -> None:
        by_model.append((g @ vectors).square().reshape(-1, rows, k).mean(1))
        trace.add_(g.square().sum() / rows)

    probes.stream(n_held_out, hold_out)
    energy = torch.cat(by_model)
    values, order = energy.mean(0).sort(descending=True)
    variance = (energy[:, order] - values).square().sum(0) / (n_held_out - 1)
    # Directions that only fit noise lose most of their eigenvalue on the held-out models.
    fitted = fitted[order] / n_fitted
    if n_unreliable := int((values < fitted / 3 - 1e-9 * fitted.max()).sum()):
        warnings.warn(
            f"{n_fitted} gradients are too few for the tail: {n_unreliable} of the {k} directions "
            "keep under a third of their eigenvalue on held-out models. Raise n_models.",
            stacklevel=3,
        )
    return xr.Dataset(
        {
            "eigenvalue": ("direction", to_numpy(values)),
            "eigenvector": (("direction", "input"), to_numpy(signed(vectors.T[order]))),
            "standard_error": ("direction", to_numpy((variance / n_held_out).sqrt())),
            "fitted_eigenvalue": ("direction", to_numpy(fitted)),
            "captured": float(energy.sum() / trace),
        },
        {"direction": range(k)},
        {"n_models": n_models, "n_held_out": n_held_out, **probes.settings},
    )


def _nystrom(sketch: Tensor, test_matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top eigenvalues and eigenvectors, as columns, of G ≈ Y (ΩᵀY)⁺ Yᵀ, where Y = GΩ."""
    values, basis = torch.linalg.eigh(test_matrix.T @ sketch)
    inverse_root = torch.where(values > 1e-12 * values[-1], values.rsqrt(), 0)
    root = sketch @ (basis * inverse_root)  # G ≈ root rootᵀ
    values, rotation = torch.linalg.eigh(root.T @ root)
    vectors = torch.linalg.qr(root @ rotation.flip(1)[:, :k]).Q  # Also where G's rank is below k.
    return values.flip(0)[:k], vectors
