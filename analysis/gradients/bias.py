"""Compare the gradient on the training data with the gradient on all data."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import nn
from torch.optim import Optimizer

from analysis import checks, probing
from analysis.gradients.backward import (
    Gradient,
    layer_products,
    mean_gradient,
    next_step,
    parameter_names,
)
from analysis.runtime import random_state_kept, to_float64
from analysis.training import Loss

Preconditioner = Mapping[str, ArrayLike] | Callable[[Gradient], Gradient]

_ROUNDING = 16 * np.finfo(float).eps


def from_products(
    products: ArrayLike, test_share: float = 0.5, *, parallel_within: float = 0.0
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
    cc = np.where(aa > 0, _ratio(ac**2 + share**2 * area, aa), share**2 * bb)
    bc = np.where(cc > 0, (1 - share) * ab + share * bb, 0)
    uddr_train, uddr_all = _ratio(ab, aa), _ratio(bc, np.abs(ac))
    parallel = area <= parallel_within**2 * aa * bb
    return {
        "uddr_train": uddr_train,
        "uddr_all": uddr_all,
        "gap": np.where(ac > 0, _ratio(share * area, aa * ac), uddr_all - uddr_train),
        "delta": _ratio(ac, np.sqrt(cc)),
        "angle": np.where((aa > 0) & (cc > 0), np.arctan2(share * np.sqrt(area), ac), np.nan),
        "case": np.select([(ac > 0) & parallel, ac > 0, ac < 0, aa + bb > 0], [4, 1, 3, 2], 5),
        "ddr_train": uddr_train,
        "ddr_all": np.where(ac < 0, -uddr_all, uddr_all),
        "d_train": _ratio(ab, np.sqrt(aa)),
        "d_all": _ratio(bc, np.sqrt(cc)),
        "train_norm": np.sqrt(aa),
    }


def from_vectors(
    a: ArrayLike, b: ArrayLike, test_share: float = 0.5, *, preconditioner: ArrayLike | None = None
) -> dict[str, np.ndarray]:
    """`from_products` for gradients along a last axis. With a matrix P, x·y becomes xᵀ P y."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    pa, pb = (v if preconditioner is None else v @ np.asarray(preconditioner) for v in (a, b))
    products = np.broadcast_arrays(np.vecdot(a, pa), np.vecdot(a, pb), np.vecdot(b, pb))
    return from_products(np.stack(products, axis=-1), test_share)


def _sum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x + y, and exactly 0 where all that is left of them is rounding."""
    return np.where(np.abs(x + y) > _ROUNDING * (np.abs(x) + np.abs(y)), x + y, 0.0)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """With 0 / 0 = 0 and x / 0 = ±∞."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)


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
        measured = [mean_gradient(model, loss, sample, batch_size, task) for sample in samples]
        rounding = 32 * torch.finfo(probing.placement(model)[1]).eps
    found, losses = zip(*measured, strict=True)
    scaled = None if preconditioner is None else [_times(preconditioner, g) for g in found]
    layers, grams = layer_products(found, scaled)
    if callable(preconditioner):
        _require_positive(grams[0], rounding)

    products = grams[:, [0, 0, 1], [0, 1, 1]]
    values = from_products(products, test_share, parallel_within=rounding)
    if control is not None:
        values["floor"] = from_products(grams[:, [0, 0, 2], [0, 2, 2]], test_share)["gap"]
    variables = {name: array[0] for name, array in values.items()}
    variables |= {"train_loss": losses[0].item(), "test_loss": losses[1].item()}
    if callable(preconditioner):
        return xr.Dataset(variables, attrs={"test_share": test_share})
    variables |= {f"layer_{name}": ("layer", array[1:]) for name, array in values.items()}
    variables["products"] = ("layer", "product"), products[1:]
    coords = {"layer": layers, "product": ["aa", "ab", "bb"]}
    return xr.Dataset(variables, coords, {"test_share": test_share})


def _times(preconditioner: Preconditioner, gradient: Gradient) -> Gradient:
    if callable(preconditioner):
        scaled = preconditioner({name: slope.clone() for name, slope in gradient.items()})
        shapes = {name: slope.shape for name, slope in gradient.items()}
        if not isinstance(scaled, Mapping) or {n: s.shape for n, s in scaled.items()} != shapes:
            raise ValueError("preconditioner must return a mapping like the gradient it is given.")
        return scaled
    if missing := [name for name in gradient if name not in preconditioner]:
        raise ValueError(f"preconditioner lacks {missing[0]!r}. Give each trained parameter.")
    diagonal = {}
    for name, slope in gradient.items():
        diagonal[name] = probing.as_tensor(preconditioner[name]).real.to(slope.real)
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
        rule = partial(next_step, rule, parameter_names(model, rule))
    samples = [train, test, *(batches or ())]
    with probing.borrowed(model, grad=True) as model:
        found = [mean_gradient(model, loss, sample, batch_size, task)[0] for sample in samples]
    a, b = found[-2:]
    given = [{n: g.clone() for n, g in a.items()}, {n: g.lerp(b[n], share) for n, g in a.items()}]
    with random_state_kept(probing.placement(model)[0]):
        directions = [gradient if rule is None else rule(gradient) for gradient in given]
    scoring, directions = (
        [{name: to_float64(vector[name]) for name in a} for vector in vectors]
        for vectors in (found[:2], directions)
    )
    layers, products = layer_products(scoring, directions)
    along_train, along_all = _ratio(products[:, 1], np.abs(products[:, 0])).T
    with np.errstate(invalid="ignore"):
        values = {"uddr_train": along_train, "uddr_all": along_all, "gap": along_all - along_train}
    variables = {name: array[0] for name, array in values.items()}
    variables |= {f"layer_{name}": ("layer", array[1:]) for name, array in values.items()}
    return xr.Dataset(variables, {"layer": layers}, {"test_share": share})
