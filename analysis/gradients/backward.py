"""A model's mean gradient, an optimiser's step along it, and their inner products in float64."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from analysis import probing
from analysis.probing import Task
from analysis.progress import progress
from analysis.runtime import to_float64, to_numpy
from analysis.training import Loss

Gradient = dict[str, Tensor]  # By parameter name.

_CAST_SIZE = 2**16  # Entries cast to float64 at a time on a CPU, to stay in its cache.


def mean_gradient(
    model: nn.Module, loss: Loss | None, data: Any, batch_size: int, task: str | Task | None = None
) -> tuple[Gradient, Tensor]:
    """The gradient of the mean loss over all targets, and that loss. The model is borrowed."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("Every parameter is frozen. Set requires_grad on those being trained.")
    means: list[Tensor] = []
    total, scoring = 0.0, probing.Scoring(model, loss, task)
    for batch in progress(probing.batches(data, batch_size, model), "gradient"):
        x, y = probing.mapped(Tensor.detach, probing.placed(batch, model))
        output = probing.call(model, x)
        value = scoring.loss(x, output, y)
        scoring.require_same_kind(y)
        if not (n := float(scoring.weight(x, output, y))):
            continue
        if not value.requires_grad:
            raise ValueError("The loss has no gradient. Look for detach, no_grad or argmax in it.")
        slopes = torch.autograd.grad(value, [*trainable.values()], materialize_grads=True)
        latest = [*map(Tensor.to_dense, slopes), value.detach()]
        total += n
        means = [m.lerp(now, n / total) for m, now in zip(means, latest, strict=False)] or latest
    if not means:
        raise ValueError("Every label is padding or −100, so there is no loss. Check the labels.")
    return dict(zip(trainable, means, strict=False)), means[-1]


def layer_products(
    left: Sequence[Mapping[str, Tensor]], right: Sequence[Mapping[str, Tensor]] | None = None
) -> tuple[list[str], np.ndarray]:
    """The layers, and products[:, i, j] = left[i] · right[j] in the model, then in each layer.

    `right` defaults to `left`. In float32, their rounding can turn a gap negative.
    """
    sums: dict[str, Tensor] = {}
    for name, first in left[0].items():
        columns = [_real_parts(vectors[name]) for vectors in [*left, *(right or [])]]
        size = _CAST_SIZE if first.is_cpu else 2**24
        layer = name.partition("parametrizations.")[0].rpartition(".")[0]
        for chunk in zip(*(column.split(size) for column in columns), strict=True):
            rows = to_float64(torch.stack(chunk))
            gram = rows @ rows.T if right is None else rows[: len(left)] @ rows[len(left) :].T
            sums[layer] = sums[layer] + gram if layer in sums else gram
    device = next(iter(sums.values())).device
    products = to_numpy(torch.stack([gram.to(device) for gram in sums.values()]))
    if not np.isfinite(products).all():
        raise ValueError("A gradient holds NaN or infinity. Check the data, or lower the rate.")
    return list(sums), np.concatenate([products.sum(0, keepdims=True), products])


def _real_parts(gradient: Tensor) -> Tensor:
    """A complex weight is two real ones."""
    is_complex = gradient.is_complex()
    return (torch.view_as_real(gradient.resolve_conj()) if is_complex else gradient).reshape(-1)


def adam_diagonal(model: nn.Module, optimizer: Optimizer) -> Gradient:
    """1 / (√v̂ + ε) from Adam's state, as a `preconditioner`. 0 for what it does not train."""
    names = parameter_names(model, optimizer)
    diagonal = {name: torch.zeros_like(p) for name, p in probing.unwrap(model).named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if id(parameter) in names and "exp_avg_sq" in state:
                squares = state.get("max_exp_avg_sq", state["exp_avg_sq"])
                corrected = squares / (1 - group["betas"][1] ** float(state["step"]))
                diagonal[names[id(parameter)]] = 1 / (corrected.sqrt() + group["eps"])
    if not any("exp_avg_sq" in state for state in optimizer.state.values()):
        raise ValueError("This needs an Adam or AdamW optimiser that has taken a step.")
    return diagonal


def parameter_names(model: nn.Module, optimizer: Optimizer) -> dict[int, str]:
    """By each parameter's id. An optimiser whose step cannot be measured is refused."""
    names = {id(p): name for name, p in probing.unwrap(model).named_parameters()}
    if not any(id(p) in names for p in _parameters(optimizer)):
        raise ValueError(
            "The optimiser holds none of this model's parameters. Pass the model's own."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "An L-BFGS step evaluates the loss many times, so it has no one direction."
        )
    return names


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def next_step(optimizer: Optimizer, names: dict[int, str], gradient: Gradient) -> Gradient:
    """The weights now less the weights after a step. In float32 a small step would round away."""
    twin, moved = copy.deepcopy(optimizer), {}
    for original, parameter in zip(_parameters(optimizer), _parameters(twin), strict=True):
        parameter.grad, parameter.data = None, to_float64(parameter.data)
        if (name := names.get(id(original))) in gradient:
            parameter.grad = to_float64(gradient[name]).clone()
            moved[name] = parameter.detach().clone(), parameter
        if state := twin.state.get(parameter):  # MPS cannot move and widen it in one call.
            state |= {k: v.cpu() for k, v in state.items() if torch.is_tensor(v) and v.is_mps}
    twin.load_state_dict(twin.state_dict())  # Converts the state to match.
    twin.step()
    steps = {name: before - after.detach() for name, (before, after) in moved.items()}
    return {name: steps.get(name, torch.zeros_like(slope)) for name, slope in gradient.items()}
