"""How the geometry moves: Δ = dG/dt at initialisation, and Gᵗ of networks in training."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd import grad

from analysis import checks, probing
from analysis.geometry import matrices
from analysis.geometry.average import summary
from analysis.geometry.population import Factory, Population, Stack, alone, has_fresh_norm
from analysis.geometry.probes import UNDERFLOW, Probes, Reader, check_signal, input_gradient
from analysis.progress import progress
from analysis.runtime import float64_device, gaussian, generator, resolve_device, to_float64


@torch.inference_mode(False)
def geometry_evolution(
    make_model: Factory,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    n_models: int,
    n_probes: int = 8,
    sigma: float = 1.0,
    output: int = 0,
    batch_norm: str = "eval",
    batch_size: int = 256,
    seed: int = 0,
    device: str | torch.device = "auto",
    at: str | None = None,
    replay: bool = False,
) -> xr.Dataset:
    """delta(row, col) = E[ġ gᵀ + g ġᵀ] under gradient flow on L = ½ Σ (f(x) − y)².

    `y` holds a target per example for the output f, or a row per example for all outputs.
    None means zeros, which for a sign-symmetric last layer gives the same mean with less noise.
    Δ is far noisier than G: read split_half, the Corr between two halves of the models.
    With batch_norm="train", each `batch_size` examples share their statistics, as in training.
    For tokens x, `at` names the layer in whose output space G lies.
    `replay` is as in `average_geometry`.
    """
    n_models = checks.whole("n_models", n_models)
    device = float64_device(resolve_device(device))  # MPS lacks some second derivatives too.
    x = probing.as_tensor(x, "x").detach()
    if at is not None and x.is_floating_point():
        raise ValueError("Here `at` needs tokens as x. For floats, use probing.from_layer.")
    y = x.new_zeros(len(x)) if y is None else probing.as_tensor(y, "y").detach()
    data = [
        (inputs.to(device, copy=True), targets.reshape(len(targets), -1).to(device))
        for inputs, targets in probing.batches((x, y), batch_size)
    ]
    population = Population(make_model, x.shape[1:], batch_norm, seed, device, at, replay)
    output = checks.whole("output", output, least=0)
    probes = Probes(population, checks.whole("n_probes", n_probes), sigma, output)
    first, second = matrices.zeros(2, population.dimension, device, "Δ", copies=6)
    energy = first.new_zeros(())

    def measure(total: Tensor, stack: Stack) -> None:
        velocity = _parameter_velocity(stack, probes, data)
        points = probes.draw(stack).requires_grad_()
        f = probes.readers[0].total(stack.call(points))
        g, *slopes = grad(f, [points, *stack.parameters], create_graph=True, materialize_grads=True)
        pairs = zip(slopes, velocity, strict=True)
        f_dot = torch.stack([(s * v.conj()).real.sum() for s, v in pairs]).sum()
        (g_dot,) = grad(f_dot, points, materialize_grads=True)
        g, g_dot = (to_float64(t.detach()).reshape(-1, len(total)) for t in (g, g_dot))
        total.addmm_(g_dot.T, g)
        energy.add_(g.square().sum() + 0 * to_float64(f.detach()))  # Keeps an output's NaN.

    rows = len(data[0][0]) + n_probes
    population.visit(n_models - n_models // 2, rows, partial(measure, first))
    population.visit(n_models // 2, rows, partial(measure, second))
    check_signal(float(energy) / (n_models * n_probes), population.has_fresh_norm, refuse=False)
    first, second = first + first.T, second + second.T
    delta = (first + second) / (n_models * n_probes)
    if not delta.isfinite().all():
        raise ValueError("Δ holds NaN or infinity. Check x, y and the model's weights for them.")
    split_half = matrices.correlation(first, second)
    if split_half < 0.5:
        message = f"Δ is mostly noise: its halves correlate by {split_half:.2f}. Raise n_models."
        warnings.warn(message, stacklevel=3)
    return xr.Dataset(
        {"delta": matrices.labelled(delta), "split_half": split_half},
        attrs={"n_models": n_models, "n_examples": len(x), **probes.settings},
    )


def _parameter_velocity(
    stack: Stack, probes: Probes, data: list[tuple[Tensor, Tensor]]
) -> list[Tensor]:
    """θ̇ = −∇L for each model of the stack."""
    if not stack.parameters:
        raise ValueError("The model has no trainable parameter, so G cannot move. Unfreeze some.")
    velocity = [torch.zeros_like(parameter) for parameter in stack.parameters]
    for x, y in data:
        x = x.to(stack.dtype) if x.is_floating_point() or probes.population.at is None else x
        outputs = stack.call(x.expand(stack.size, *x.shape))
        if y.shape[1] == 1:
            outputs = probes.readers[0].select(outputs)[..., None]
        elif y.shape[1] != outputs.shape[2]:
            raise ValueError(f"y has {y.shape[1]} columns. Give 1, or one for each output.")
        loss = (outputs - y.to(stack.dtype)).square().sum() / 2
        slopes = grad(loss, stack.parameters, materialize_grads=True)
        for total, slope in zip(velocity, slopes, strict=True):
            total -= slope
    return velocity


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
    is_one = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
    members: list[Any] = [*models] if isinstance(models, Iterable) and not is_one else [models]
    if not members:
        raise ValueError("Give at least one model.")
    reader = Reader(output, batch_norm, seed)
    for index, member in enumerate(progress(members, "models")):
        g = _gradients(member, input_shape, probes, n_probes, sigma, reader, seed, batch_size, at)
        if index == 0:
            halves = matrices.zeros(2, g.shape[1], g.device, "G", copies=5.5)
        g = g.to(halves.device)
        for half, rows in enumerate([g[::2], g[1::2]] if len(members) == 1 else [g], index):
            halves[half % 2].addmm_(rows.T, rows)
    n_gradients = len(members) * len(g)
    fresh_norm = not reader.coupled and any(map(has_fresh_norm, members))
    check_signal(float(sum(map(torch.trace, halves))) / n_gradients, fresh_norm, refuse=True)
    settings = {"n_models": len(members), "n_probes": len(g), "sigma": input_shape and float(sigma)}
    result = summary(halves[0], halves[1], n_gradients)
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
    check_signal(mean_square, not reader.coupled and has_fresh_norm(model), refuse=False)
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
        source, n_probes = generator(seed, "fixed probes"), checks.whole("n_probes", n_probes)
        probes = checks.real("sigma", sigma, closed=True) * gaussian(source, n_probes, *shape)
    if at is None:
        probes = probing.as_tensor(probes, "probes").detach()
        if probes.ndim < 2 or not probes.is_floating_point():
            raise ValueError("Give probes as floats (probe, ...), or for tokens name a layer `at`.")
    size = probing.count_examples(probes) if reader.coupled else batch_size
    with probing.borrowed(model, grad=True, batch_statistics=reader.coupled) as model:
        model, moved = probing.at_layer(model, probes, at)
        parts = []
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
        raise ValueError("Give G(step, row, col) at two or more steps, as training.train does.")
    return g.transpose("step", "row", "col")
