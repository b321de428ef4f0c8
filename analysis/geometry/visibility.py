"""How well an architecture sees the directions that separate a task's classes. This is ours."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.geometry.population import Factory, Population
from analysis.geometry.probes import BATCH_OF_PROBES, SEVERAL_PROBES, Probes
from analysis.geometry.top import top_directions
from analysis.runtime import CPU, derive_seed, generator, resolve_device, seeded, to_float64

_SHUFFLES = 10


@torch.inference_mode(False)
def class_visibility(
    make_model: Factory,
    x: Any,
    y: Any,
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
        with seeded(derive_seed(seed, "layer")):
            shape, x = _at_layer(make_model(), x, at)
    rows = to_float64(x).flatten(1)
    y, source = y.to(rows.device), generator(seed, "shuffles")
    first, second = class_means(rows, y)
    total, size = (first * second).sum(), rows.shape[1]
    orders = (torch.randperm(len(y), generator=source, device=CPU) for _ in range(_SHUFFLES))
    by_chance = torch.stack([class_means(rows, y[order]).prod(0).sum() for order in orders])
    scale = total if total > 3 * by_chance.square().mean().sqrt() else math.nan

    n_probes = BATCH_OF_PROBES if batch_norm == "train" else SEVERAL_PROBES
    options: dict[str, Any] = {"n_probes": n_probes, "sigma": sigma, "batch_norm": batch_norm}
    k = min(checks.whole("k", k), size)
    top = top_directions(
        make_model, shape, k, n_models=n_models, seed=seed, device=device, at=at, **options
    )
    basis = probing.as_tensor(top.eigenvector).to(rows).T
    sums = rows.new_zeros(2)

    def add(g: Tensor) -> None:
        g = g.to(rows)
        sums.add_(torch.stack([(g @ first.T * (g @ second.T)).sum(), g.square().sum()]))

    population = Population(make_model, shape, batch_norm, seed, resolve_device(device), at)
    Probes(population, n_probes, sigma, 0).stream(max(1, n_models // 2), add)
    values = {
        "top_share": ((first @ basis) * (second @ basis)).sum() / scale,
        "chance": k / size,
        "response": size * sums[0] / sums[1] / scale,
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
