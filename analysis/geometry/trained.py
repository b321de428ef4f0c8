"""The geometry of given models, and how it moves through training."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import xarray as xr
from torch import nn

from analysis import checks, probing
from analysis.geometry import matrices
from analysis.geometry.average import summary
from analysis.geometry.probes import Reader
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
) -> xr.Dataset:
    """Gᵗ = E[g gᵀ] of one model or several, at their present weights.

    One seed gives the same probes x ~ N(0, σ²I) in every call, because fresh ones would hide slow
    change behind their noise. Or give `probes`, such as real examples, in place of `input_shape`.
    split_half compares alternate models, or for a single model alternate probes.
    """
    if (probes is None) == (input_shape is None):
        raise ValueError("Give either input_shape, for Gaussian probes, or your own probes.")
    settings = {"sigma": None if input_shape is None else checks.real("sigma", sigma, closed=True)}
    if probes is None:
        shape = checks.whole("n_probes", n_probes), *checks.shape("input_shape", input_shape)
        probes = sigma * gaussian(generator(seed, "fixed probes"), *shape)
    probes = probing.as_tensor(probes, "probes").detach()
    is_module = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    members: list[Any] = [*models] if isinstance(models, Iterable) and not is_module else [models]
    if not members or probes.ndim < 2 or not probes.is_floating_point():
        raise ValueError("Give at least one model, and probes as floats of shape (probe, ...).")

    reader = Reader(output, batch_norm, seed)
    halves = matrices.zeros(
        2, probes[0].numel(), probing.placement(probing.unwrap(members[0]))[0], "G"
    )
    for index, member in enumerate(progress(members, "models")):
        with borrowed(member, batch_norm) as model:
            size = len(probes) if batch_norm == "train" else batch_size
            parts = (probing.placed(batch.inputs, model) for batch in probing.batches(probes, size))
            g = torch.cat([reader.input_gradient(alone(model), x[None])[0] for x in parts])
        g = to_float64(g).to(halves.device)
        for half, rows in enumerate([g[::2], g[1::2]] if len(members) == 1 else [g], index):
            halves[half % 2].addmm_(rows.T, rows)
    counts = {"n_models": len(members), "n_probes": len(probes)}
    result = summary(halves[0], halves[1], len(members) * len(probes))
    return result.assign_attrs(counts | settings, output=output, batch_norm=batch_norm, seed=seed)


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
