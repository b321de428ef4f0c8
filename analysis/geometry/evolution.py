"""How the average geometry starts to move: Δ = dG/dt at initialisation."""

import warnings
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor
from torch.autograd import grad

from analysis import checks, probing
from analysis.geometry import matrices
from analysis.geometry.population import Factory, Population
from analysis.geometry.probes import SEVERAL_PROBES, Probes
from analysis.geometry.silence import warn_of_silence
from analysis.geometry.stacks import Stack
from analysis.runtime import float64_device, resolve_device, to_float64


@torch.inference_mode(False)
def geometry_evolution(
    make_model: Factory,
    x: Any,
    y: Any = None,
    *,
    n_models: int,
    n_probes: int = SEVERAL_PROBES,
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
        raise ValueError(
            "Here `at` needs tokens as x. For floats, use analysis.probing.from_layer."
        )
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
    population.visit(n_models - n_models // 2, rows, partial(measure, first), trainable=True)
    population.visit(n_models // 2, rows, partial(measure, second), trainable=True)
    warn_of_silence(float(energy) / (n_models * n_probes), population.has_fresh_norm)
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
