"""The geometry of given models, and how it moves through training."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.geometry import matrices
from analysis.geometry.average import summary
from analysis.geometry.probes import Reader, input_gradient
from analysis.geometry.silence import UNDERFLOW, has_fresh_norm, require_signal, warn_of_silence
from analysis.geometry.stacks import alone, borrowed
from analysis.progress import progress
from analysis.runtime import gaussian, generator, to_float64


@torch.inference_mode(False)
def geometry_at(
    models: nn.Module | Iterable[nn.Module],
    input_shape: Sequence[int] | None = None,
    *,
    probes: Any = None,
    n_probes: int = 128,
    sigma: float = 1.0,
    output: int = 0,
    batch_norm: str = "eval",
    seed: int = 0,
    batch_size: int = 256,
    at: str | None = None,
) -> xr.Dataset:
    """Gᵗ = E[g gᵀ] of one model or several, at their present weights.

    One seed gives the same probes x ~ N(0, σ²I) in every call, because fresh ones would hide slow
    change behind their noise. Or give `probes`, such as real examples, in place of `input_shape`.
    split_half compares alternate models, or for a single model alternate probes.
    With `at`, G lies in that layer's output space.
    """
    is_module = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    members: list[Any] = [*models] if isinstance(models, Iterable) and not is_module else [models]
    if not members:
        raise ValueError("Give at least one model.")
    reader, halves, fresh_norm = Reader(output, batch_norm, seed), None, False
    for index, member in enumerate(progress(members, "models")):
        g = _gradients(member, input_shape, probes, n_probes, sigma, reader, seed, batch_size, at)
        fresh_norm |= not reader.coupled and has_fresh_norm(member)
        halves = (
            matrices.zeros(2, g.shape[1], g.device, "G", copies=5.5) if halves is None else halves
        )
        g = g.to(halves.device)
        for half, rows in enumerate([g[::2], g[1::2]] if len(members) == 1 else [g], index):
            halves[half % 2].addmm_(rows.T, rows)
    assert halves is not None
    require_signal(float(sum(map(torch.trace, halves))) / (len(members) * len(g)), fresh_norm)
    settings = {"n_models": len(members), "n_probes": len(g), "sigma": input_shape and float(sigma)}
    result = summary(halves[0], halves[1], len(members) * len(g))
    if len(members) == 1 and input_shape is not None:  # Only then are the halves two samples.
        result["participation_ratio"] = gradient_participation(g)
    return result.assign_attrs(settings, output=output, batch_norm=batch_norm, seed=seed)


@torch.inference_mode(False)
def input_gradients(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    *,
    probes: Any = None,
    n_probes: int = 128,
    sigma: float = 1.0,
    output: int = 0,
    batch_norm: str = "eval",
    seed: int = 0,
    batch_size: int = 256,
    at: str | None = None,
) -> Tensor:
    """The rows g behind `geometry_at`, as (probe, input), for inputs too large for a dense Gᵗ."""
    reader = Reader(output, batch_norm, seed)
    g = _gradients(model, input_shape, probes, n_probes, sigma, reader, seed, batch_size, at)
    mean_square = float(g.norm()) ** 2 / len(g)
    warn_of_silence(mean_square, not reader.coupled and has_fresh_norm(model))
    return torch.zeros_like(g) if mean_square < UNDERFLOW else g  # What is left is rounding.


def gradient_correlation(a: Tensor, b: Tensor) -> float:
    """Corr between the Gᵗ of two sets of `input_gradients`, without forming either."""
    b = b.to(a)
    return float((a @ b.T).square().sum() / ((a @ a.T).norm() * (b @ b.T).norm()))


def gradient_participation(g: Tensor) -> float:
    """The participation ratio of Gᵗ from `input_gradients`. Few probes do not lower it, since it
    leaves out each one's product with itself."""
    squares, gram = g.square().sum(1), g @ g.T if len(g) < g.shape[1] else g.T @ g
    own = squares.square().sum()
    ratio = (squares.sum().square() - own) / (gram.square().sum() - own).clamp_min(0)
    return float(ratio.clamp(max=g.shape[1]))


def _gradients(
    model: nn.Module,
    input_shape: Sequence[int] | None,
    probes: Any,
    n_probes: int,
    sigma: float,
    reader: Reader,
    seed: int,
    batch_size: int,
    at: str | None,
) -> Tensor:
    if (probes is None) == (input_shape is None):
        raise ValueError("Give either input_shape, for Gaussian probes, or your own probes.")
    if input_shape is not None:
        shape = checks.shape("input_shape", input_shape)
        if at is not None:
            model, at = probing.from_layer(model, at, shape), None
            shape = model.input_shape
        noise = gaussian(
            generator(seed, "fixed probes"), checks.whole("n_probes", n_probes), *shape
        )
        probes = checks.real("sigma", sigma, closed=True) * noise
    if at is None:
        probes = probing.as_tensor(probes, "probes").detach()
        if probes.ndim < 2 or not probes.is_floating_point():
            raise ValueError("Give probes as floats (probe, ...), or for tokens name a layer `at`.")
    size = probing.count_examples(probes) if reader.coupled else batch_size
    with borrowed(model, "train" if reader.coupled else "eval") as model:
        (model, moved), parts = probing.at_layer(model, probes, at), []
        for batch in probing.batches(moved, size):
            x = probing.placed(batch.inputs, model)
            stack = alone(model) if at is None else alone(model, x["inputs"])
            points = x if at is None else x[probing.MOVED]
            parts.append(input_gradient([reader], stack, points[None])[0, :, 0])
    return to_float64(torch.cat(parts))


def velocity(g: xr.DataArray) -> xr.DataArray:
    """1 − Corr between each G(step, row, col) and the one before it, along `step`."""
    values = [1 - matrices.correlation(a, b) for a, b in pairwise(_by_step(g))]
    return xr.DataArray(values, {"step": g.step.values[1:]}, name="velocity")


def accumulated_delta(g: xr.DataArray) -> xr.DataArray:
    """∫ Δ dt from the first step of G(step, row, col) to the last, which is their difference."""
    g = _by_step(g)
    return (g.isel(step=-1, drop=True) - g.isel(step=0, drop=True)).rename("accumulated_delta")


def _by_step(g: xr.DataArray) -> xr.DataArray:
    if not isinstance(g, xr.DataArray) or set(g.dims) != {"step", "row", "col"} or len(g.step) < 2:
        raise ValueError(
            "Give G(step, row, col) at two or more steps, as training.train stacks it."
        )
    return g.transpose("step", "row", "col")
