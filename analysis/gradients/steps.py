"""The same comparison for the steps that an optimiser would really take."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn
from torch.optim import Optimizer

from analysis import checks, probing
from analysis.gradients.backward import Gradient, layer_products, mean_gradient
from analysis.gradients.theory import ratio
from analysis.runtime import random_state_kept, to_float64
from analysis.training import Loss


def step_bias(
    model: nn.Module,
    loss: Loss | None,
    train: Any,
    test: Any,
    *,
    rule: Optimizer | Callable[[Gradient], Gradient] | None = None,
    batches: tuple[Any, Any] | None = None,
    test_share: float = 0.5,
    batch_size: int = 512,
    task: str | probing.Task | None = None,
) -> xr.Dataset:
    """uddr_train, uddr_all and gap, also per layer, of the two directions that a rule forms.

    `rule` is an optimiser, whose next step is tried on a copy, or a function from a gradient (by
    parameter name) to a direction. It is given the gradients of `batches`, a training and a test
    minibatch, or else those of `train` and `test`, against which both directions are scored. The
    theorem does not cover these directions, so the gap can be negative.
    """
    share = checks.real("test_share", test_share, 0, 1)
    if batches is not None and (not isinstance(batches, tuple | list) or len(batches) != 2):
        raise ValueError("batches must be (training minibatch, test minibatch).")
    if isinstance(rule, Optimizer):
        rule = partial(_next_step, rule, _names(model, rule))
    with probing.borrowed(model, grad=True) as model:
        found = [
            mean_gradient(model, loss, d, batch_size, task)[0]
            for d in (train, test, *(batches or ()))
        ]
    a, b = found[-2:]
    given = [{n: g.clone() for n, g in a.items()}, {n: g.lerp(b[n], share) for n, g in a.items()}]
    with random_state_kept(probing.placement(model)[0]):
        directions = [gradient if rule is None else rule(gradient) for gradient in given]
    scoring, directions = (
        [{name: to_float64(vector[name]) for name in a} for vector in vectors]
        for vectors in (found[:2], directions)
    )
    layers, products = layer_products(scoring, directions)
    products = np.concatenate([products.sum(0, keepdims=True), products])
    along_train, along_all = ratio(products[:, 1], np.abs(products[:, 0])).T
    with np.errstate(invalid="ignore"):
        values = {"uddr_train": along_train, "uddr_all": along_all, "gap": along_all - along_train}
    result = xr.Dataset({name: v[0] for name, v in values.items()}, {"layer": layers})
    result.attrs["test_share"] = share
    return result.assign({f"layer_{name}": ("layer", v[1:]) for name, v in values.items()})


def adam_diagonal(model: nn.Module, optimizer: Optimizer) -> Gradient:
    """1 / (√v̂ + ε) from Adam's state, as a `preconditioner`. 0 for what it does not train."""
    names = _names(model, optimizer)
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


def _names(model: nn.Module, optimizer: Optimizer) -> dict[int, str]:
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


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _next_step(optimizer: Optimizer, names: dict[int, str], gradient: Gradient) -> Gradient:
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
