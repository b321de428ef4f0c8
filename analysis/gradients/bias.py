"""Measure a model's training gradient against the gradient on all data."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import checks, probing
from analysis.gradients.backward import Gradient, layer_products, mean_gradient
from analysis.gradients.theory import from_products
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
