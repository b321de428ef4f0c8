"""Compare the gradient on the training data with the gradient on all data."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn
from torch.optim import Optimizer

from analysis import checks, probing
from analysis.gradients.backward import Gradient, layer_products, mean_gradient
from analysis.runtime import random_state_kept, to_float64
from analysis.training import Loss

Preconditioner = Mapping[str, Any] | Callable[[Gradient], Gradient]


def gradient_bias(
    model: nn.Module,
    loss: Loss | None,
    train: Any,
    test: Any,
    *,
    test_share: float = 0.5,
    control: Any = None,
    preconditioner: Preconditioner | None = None,
    batch_size: int = 512,
    task: str | probing.Task | None = None,
) -> xr.Dataset:
    """What `from_products` defines, for the whole model and, as in layer_gap, for each layer.

    `loss(output, y)` must be a mean over examples, and None is the task's own. A layer's values are
    those of updating it alone, and do not add up. Any two samples give a positive gap, so pass a
    second sample of the training distribution as `control`, and compare with the `floor` it gives.

    `preconditioner` is a fixed positive definite P for both directions: its diagonal by parameter
    name, or a function from a gradient to P times it. A function may mix layers, so it gives no
    values for them.
    """
    checks.real("test_share", test_share, 0, 1)
    samples = [train, test] if control is None else [train, test, control]
    with probing.borrowed(model, grad=True) as model:
        found, losses = zip(
            *(mean_gradient(model, loss, d, batch_size, task) for d in samples), strict=True
        )
        rounding = 32 * torch.finfo(probing.placement(model)[1]).eps
    scaled = None if preconditioner is None else [_times(preconditioner, g) for g in found]
    layers, grams = layer_products(found, scaled)
    grams = np.concatenate([grams.sum(0, keepdims=True), grams])  # The whole model comes first.
    if callable(preconditioner):
        _require_positive(grams[0], rounding)

    products = grams[:, [0, 0, 1], [0, 1, 1]]
    values = from_products(products, test_share, parallel_within=rounding)
    if control is not None:
        values["floor"] = from_products(grams[:, [0, 0, 2], [0, 2, 2]], test_share)["gap"]
    whole = {name: value[0] for name, value in values.items()}
    whole |= {"train_loss": losses[0].item(), "test_loss": losses[1].item()}
    variables = {name: xr.Variable((), np.asarray(v), fastpath=True) for name, v in whole.items()}
    if callable(preconditioner):
        return xr.Dataset(variables, attrs={"test_share": test_share})
    for name, value in values.items():
        variables[f"layer_{name}"] = xr.Variable("layer", value[1:], fastpath=True)
    variables["products"] = xr.Variable(("layer", "product"), products[1:], fastpath=True)
    return xr.Dataset(variables, _coordinates(*layers), {"test_share": test_share})


@lru_cache(maxsize=16)
def _coordinates(*layers: str) -> xr.Coordinates:
    """Building their indexes takes as long as a small model's backward pass."""
    return xr.Coordinates({"layer": list(layers), "product": ["aa", "ab", "bb"]})


def _times(preconditioner: Preconditioner, gradient: Gradient) -> Gradient:
    if callable(preconditioner):
        scaled = preconditioner({name: slope.clone() for name, slope in gradient.items()})
        shapes = {name: slope.shape for name, slope in gradient.items()}
        if not isinstance(scaled, Mapping) or {n: s.shape for n, s in scaled.items()} != shapes:
            raise ValueError("preconditioner must return a mapping like the gradient it is given.")
        return scaled
    if missing := [name for name in gradient if name not in preconditioner]:
        raise ValueError(f"preconditioner lacks {missing[0]!r}. Give each trained parameter.")
    diagonal = {
        n: probing.as_tensor(preconditioner[n]).real.to(g.real) for n, g in gradient.items()
    }
    if not torch.stack([(part >= 0).all().cpu() for part in diagonal.values()]).all():
        raise ValueError("A diagonal preconditioner must have no negative or NaN entry.")
    return {name: slope * diagonal[name] for name, slope in gradient.items()}


def _require_positive(gram: np.ndarray, rounding: float) -> None:
    scales = np.sqrt(np.abs(gram.diagonal()))
    unit = gram / np.maximum(np.outer(scales, scales), np.finfo(float).tiny)
    slack = rounding**0.5
    if np.abs(unit - unit.T).max() > slack or np.linalg.eigvalsh(unit)[0] < -slack:
        raise ValueError(
            "preconditioner is not one symmetric positive definite matrix on these gradients. "
            "For any other rule, use step_bias."
        )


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


_ROUNDING = 16 * np.finfo(float).eps


def from_products(
    products: Any, test_share: float = 0.5, *, parallel_within: float = 0.0
) -> dict[str, np.ndarray]:
    """Compare the training gradient a with c = (1 − λ) a + λ b, where b is the test gradient.

    `products` holds a·a, a·b and b·b along its last axis.

    Along u, the test loss falls at the rate d = b·u / |u|, and the training loss at `train_norm`
    along a and `delta` along c. ddr is b·u / a·u and uddr is b·u / |a·u|, with 0 / 0 = 0. Each ends
    in _train along a and in _all along c. gap is uddr_all − uddr_train, and angle lies between a
    and c. The cases: biased with delta above (1), at (2) or below (3) zero; a and c sharing a
    direction (4), to within a sine of `parallel_within` between a and b; both zero (5).
    """
    share = checks.real("test_share", test_share, 0, 1)
    aa, ab, bb = np.moveaxis(np.asarray(products, float), -1, 0)
    ac = _sum((1 - share) * aa, share * ab)
    area = np.maximum(_sum(aa * bb, -(ab**2)), 0)  # Squared, of the parallelogram of a and b.
    # From c's parts along and across a, which cannot cancel.
    cc = np.where(aa > 0, ratio(ac**2 + share**2 * area, aa), share**2 * bb)
    bc = np.where(cc > 0, (1 - share) * ab + share * bb, 0)
    uddr_train, uddr_all = ratio(ab, aa), ratio(bc, np.abs(ac))
    parallel = area <= parallel_within**2 * aa * bb
    return {
        "uddr_train": uddr_train,
        "uddr_all": uddr_all,
        "gap": np.where(ac > 0, ratio(share * area, aa * ac), uddr_all - uddr_train),
        "delta": ratio(ac, np.sqrt(cc)),
        "angle": np.where((aa > 0) & (cc > 0), np.arctan2(share * np.sqrt(area), ac), np.nan),
        "case": np.select([(ac > 0) & parallel, ac > 0, ac < 0, aa + bb > 0], [4, 1, 3, 2], 5),
        "ddr_train": uddr_train,
        "ddr_all": np.where(ac < 0, -uddr_all, uddr_all),
        "d_train": ratio(ab, np.sqrt(aa)),
        "d_all": ratio(bc, np.sqrt(cc)),
        "train_norm": np.sqrt(aa),
    }


def from_vectors(
    a: Any, b: Any, test_share: float = 0.5, *, preconditioner: Any = None
) -> dict[str, np.ndarray]:
    """`from_products` for gradients along a last axis. With a matrix P, x·y becomes xᵀ P y."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    pa, pb = (v if preconditioner is None else v @ np.asarray(preconditioner) for v in (a, b))
    products = np.broadcast_arrays(np.vecdot(a, pa), np.vecdot(a, pb), np.vecdot(b, pb))
    return from_products(np.stack(products, axis=-1), test_share)


def _sum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x + y, and exactly 0 where all that is left of them is rounding."""
    return np.where(np.abs(x + y) > _ROUNDING * (np.abs(x) + np.abs(y)), x + y, 0.0)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """With 0 / 0 = 0 and x / 0 = ±∞."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)
