"""Measure a model's training gradient against the gradient on all data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.gradients.theory import from_products
from analysis.progress import progress
from analysis.runtime import to_float64, to_numpy

_CAST_SIZE = 2**16  # Entries cast to float64 at a time on a CPU, to stay in its cache.


def gradient_bias(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
    train: Any,
    test: Any,
    *,
    test_share: float = 0.5,
    control: Any = None,
    batch_size: int = 512,
) -> xr.Dataset:
    """uddr_train, uddr_all, gap, delta, angle and case, as `from_products` defines them.

    `loss(output, y)` must be a mean over examples. layer_gap(layer) is the gap of updating one
    module alone; these do not add up. Any two samples give a positive gap, so pass a second sample
    of the training distribution as `control`, and compare the gap with the `floor` that it gives.
    """
    checks.real("test_share", test_share, 0, 1)
    with probing.borrowed(model, grad=True) as model:
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError("Every parameter is frozen. Set requires_grad on those being trained.")

        def gradient(name: str, data: Any) -> tuple[list[Tensor], Tensor]:
            return _mean_gradient(model, loss, name, data, list(trainable.values()), batch_size)

        (a, train_loss), (b, test_loss) = gradient("train", train), gradient("test", test)
        products = _products(a, b)
        if control is not None:
            floor = from_products(_products(a, gradient("control", control)[0]).sum(0), test_share)
        rounding = 32 * torch.finfo(probing.placement(model)[1]).eps

    owners = [name.rpartition(".")[0] for name in trainable]
    layers = {layer: i for i, layer in enumerate(dict.fromkeys(owners))}
    by_layer = np.zeros((len(layers), 3))
    np.add.at(by_layer, [layers[owner] for owner in owners], products)
    return xr.Dataset(
        {
            **from_products(products.sum(0), test_share, parallel_within=rounding),
            **({} if control is None else {"floor": floor["gap"]}),
            "train_loss": train_loss.item(),
            "test_loss": test_loss.item(),
            "layer_gap": ("layer", from_products(by_layer, test_share)["gap"]),
            "products": (("layer", "product"), by_layer),
        },
        {"layer": list(layers), "product": ["aa", "ab", "bb"]},
        {"test_share": test_share},
    )


def _mean_gradient(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
    name: str,
    data: Any,
    parameters: Sequence[Tensor],
    batch_size: int,
) -> tuple[list[Tensor], Tensor]:
    """The gradient of the mean loss over all examples, and that loss."""
    means: list[Tensor] = []
    total = 0
    for batch in progress(probing.batches(data, batch_size), f"{name} gradient"):
        x, y = probing.mapped(Tensor.detach, probing.placed(batch, model))
        value = probing.score(loss, probing.call(model, x), y)
        if not value.requires_grad:
            raise ValueError("The loss has no gradient. Look for detach, no_grad or argmax in it.")
        slopes = torch.autograd.grad(value, parameters, materialize_grads=True)
        latest = [*(slope.to_dense() for slope in slopes), value.detach()]
        n = probing.count_examples(batch)
        total += n
        means = [m.lerp(now, n / total) for m, now in zip(means, latest, strict=False)] or latest
    return means[:-1], means[-1]


def _products(a: list[Tensor], b: list[Tensor]) -> np.ndarray:
    """(parameter, 3): a·a, a·b and b·b. In float32 their rounding can turn the gap negative."""
    grams = []
    for x, y in zip(a, b, strict=True):
        size = _CAST_SIZE if x.is_cpu else 2**24
        parts = zip(x.flatten().split(size), y.flatten().split(size), strict=True)
        pairs = ((to_float64(p), to_float64(q)) for p, q in parts)
        grams.append(torch.stack([torch.stack([p @ p, p @ q, q @ q]) for p, q in pairs]).sum(0))
    products = to_numpy(torch.stack([gram.to(grams[0].device) for gram in grams]))
    if not np.isfinite(products).all():
        raise ValueError("A gradient holds NaN or infinity. Check the data, or lower the rate.")
    return products
