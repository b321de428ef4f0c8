"""The average geometry G = E[g gᵀ] of an architecture, in full or in its top directions."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing, runtime
from analysis.geometry import matrices
from analysis.geometry.population import Factory, Population
from analysis.geometry.probes import (
    BATCH_OF_PROBES,
    BLOCK_BYTES,
    SEVERAL_PROBES,
    Probes,
    check_signal,
)
from analysis.runtime import CPU, gaussian, generator, to_float64, to_numpy

GRADIENTS_PER_INPUT = 4  # With fewer, the smallest eigenvalues come out over four times too low.
_SHUFFLES = 10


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
    population = Population(make_model, input_shape, batch_norm, seed, device, at, replay)
    probes = Probes(population, n_probes, sigma, output)
    first, second = matrices.zeros(2, population.dimension, population.device, "G", copies=7)
    energy = probes.stream(n_models - n_models // 2, lambda g: first.addmm_(g.T, g))
    energy += probes.stream(n_models // 2, lambda g: second.addmm_(g.T, g))
    n_gradients = n_models * probes.rows_per_model
    check_signal(energy / n_gradients, population.has_fresh_norm, refuse=True)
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
    population = Population(make_model, input_shape, batch_norm, seed, device, at, replay)
    probes = Probes(population, n_probes, sigma, output)
    size, device = population.dimension, runtime.float64_device(population.device)
    if checks.whole("k", k) > size:
        raise ValueError(f"k={k} is more than the {size} input dimensions. Lower k.")
    rank = min(size, 4 * k + 32)
    n_bytes = 8 * rank * (4 * size + 5 * rank) + BLOCK_BYTES
    runtime.require_memory(n_bytes, device, f"A sketch for {k} directions", "Lower k.")
    n_held_out = max(1, n_models // 4)

    test_matrix = gaussian(generator(seed, "sketch"), size, rank).to(device).double()
    sketch = torch.zeros_like(test_matrix)
    energy = probes.stream(n_models - n_held_out, lambda g: sketch.addmm_(g.T, g @ test_matrix))
    rows = probes.rows_per_model
    n_fitted = (n_models - n_held_out) * rows
    check_signal(energy / n_fitted, population.has_fresh_norm, refuse=True)
    if n_fitted < k:
        raise ValueError(f"{n_fitted} gradients cannot give {k} directions. Raise n_models.")
    fitted, vectors = _nystrom(sketch, test_matrix, k)

    parts: list[Tensor] = []
    held_out_energy = probes.stream(n_held_out, lambda g: parts.append(g @ vectors))
    responses = torch.cat(parts).square().reshape(n_held_out, rows, k).mean(1)  # vᵀGv by model.
    values, order = responses.mean(0).sort(descending=True)
    variance = (responses[:, order] - values).square().sum(0) / (n_held_out - 1)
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
            "eigenvector": (("direction", "input"), to_numpy(matrices.signed(vectors.T[order]))),
            "standard_error": ("direction", to_numpy((variance / n_held_out).sqrt())),
            "fitted_eigenvalue": ("direction", to_numpy(fitted)),
            "captured": float(rows * responses.sum() / held_out_energy),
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


@torch.inference_mode(False)
def class_visibility(
    make_model: Factory,
    x: ArrayLike,
    y: ArrayLike,
    *,
    k: int,
    n_models: int,
    sigma: float = 1e-3,
    batch_norm: str = "eval",
    seed: int = 0,
    device: str | torch.device = "auto",
    at: str | None = None,
) -> xr.Dataset:
    """Compare G with B, the scatter of the class means, without forming either.

    `top_share` is the share of B within G's top `k` directions, and `chance` is k / D. `response`
    is D tr(GB) / (tr G tr B): 1 if the architecture has no preference, and 0 if it is blind to the
    classes. B is taken between two halves of the examples, which removes the noise of the means, so
    both can come out slightly negative. They are NaN unless the two halves' means correlate, in
    `split_half`, well beyond those of shuffled labels.
    Classes that differ only in spread have no B.
    """
    x, y = probing.as_tensor(x, "x").detach(), probing.as_tensor(y, "y")
    y = y[:, 0] if y.shape[1:] == (1,) else y
    probing.count_examples((x, y))
    shape: Sequence[int] = x.shape[1:]
    if at is not None:
        with runtime.seeded(runtime.derive_seed(seed, "layer")):
            shape, x = _at_layer(make_model(), x, at)
    rows = to_float64(x).flatten(1)
    y, source = y.to(rows.device), generator(seed, "shuffles")
    first, second = class_means(rows, y)
    total, size = (first * second).sum(), rows.shape[1]
    orders = (torch.randperm(len(y), generator=source, device=CPU) for _ in range(_SHUFFLES))
    by_chance = torch.stack([class_means(rows, y[order]).prod(0).sum() for order in orders])
    scale = total if total > 3 * by_chance.square().mean().sqrt() else math.nan

    n_probes = BATCH_OF_PROBES if batch_norm == "train" else SEVERAL_PROBES
    options: dict[str, Any] = {"batch_norm": batch_norm, "seed": seed, "device": device, "at": at}
    k = min(checks.whole("k", k), size)
    top = top_directions(
        make_model, shape, k, n_models=n_models, n_probes=n_probes, sigma=sigma, **options
    )
    basis = probing.as_tensor(top.eigenvector).to(rows).T
    response = rows.new_zeros(())

    def add(g: Tensor) -> None:
        g = g.to(rows)
        response.add_((g @ first.T * (g @ second.T)).sum())

    probes = Probes(Population(make_model, shape, **options), n_probes, sigma, output=0)
    energy = probes.stream(max(1, n_models // 2), add)
    values = {
        "top_share": ((first @ basis) * (second @ basis)).sum() / scale,
        "chance": k / size,
        "response": size * response / energy / scale,
        "split_half": total / (first.norm() * second.norm()),
    }
    return top[["eigenvalue", "captured"]].assign({n: float(v) for n, v in values.items()})


def _at_layer(model: nn.Module, x: Tensor, at: str) -> tuple[Sequence[int], Tensor]:
    """The inputs' shape and the layer's outputs, in which padding separates no classes."""
    if (real := probing.real_positions(model, x)) is None:
        return x.shape[1:], probing.layer_output(model, x, at)
    used = real.any(0)
    with suppress(RuntimeError), probing.borrowed(model):  # A model may need its one length.
        probing.run(model, x[:2, used])
        x, real = x[:, used], real[:, used]
    moved = probing.layer_output(model, x, at)
    if moved.ndim == 3 and moved.shape[:2] == real.shape:
        moved = probing.filled(moved.where(real[..., None].to(moved.device), torch.nan))
    return x.shape[1:], moved


def class_means(rows: Tensor, y: Tensor) -> Tensor:
    """(half, class, input): centred means, weighted so that B = firstᵀ second."""
    if y.ndim != 1 or y.is_floating_point():
        raise ValueError("Give one class for each example, as a whole number.")
    members = [part for label in y.unique() if len(part := rows[y == label]) > 1]
    if len(members) < 2:
        raise ValueError("Give at least two classes with two or more examples each.")
    means = torch.stack([torch.stack([part[i::2].mean(0) for part in members]) for i in (0, 1)])
    shares = rows.new_tensor([len(part) for part in members])[:, None]
    shares /= shares.sum()
    return (means - (shares * means).sum(1, keepdim=True)) * shares.sqrt()
