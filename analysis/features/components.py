"""A model's features: the leading principal components of its activations."""

from collections.abc import Iterable
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from analysis import checks
from analysis.probing import as_tensor
from analysis.products import own_precision, row_products
from analysis.progress import progress
from analysis.runtime import CPU, require_memory, to_float64, to_numpy


def principal_components(activations: Iterable[Any], *, k: int = 50) -> xr.Dataset:
    """The `score` of each example on each model's top `k` components, and their `correlation`.

    `activations` has one (example, unit) array per model. Scores are centred and of length 1 over
    the examples. This is the costly part of the interaction tensor, and has no threshold.
    """
    checks.whole("k", k)
    parts = [_scores(h, k, index) for index, h in enumerate(progress(activations, "components"))]
    if len(parts) < 2 or len({len(z) for z in parts}) > 1:
        raise ValueError(
            "Give the activations of at least two models on the same examples, not of "
            f"{[len(z) for z in parts]} examples."
        )
    n_models, size = len(parts), len(parts) * k
    n_bytes = size * (4.5 * size + 3 * len(parts[0])) * parts[0].element_size()
    require_memory(int(n_bytes), CPU, "The interaction tensor", "Lower k.")
    scores = torch.cat([z.T.to(parts[0]) for z in parts])
    correlation = to_numpy(row_products(scores).clamp(-1, 1)).reshape(n_models, k, n_models, k)
    axes = {"model": range(n_models), "component": range(k)}
    axes |= {f"other_{name}": values for name, values in axes.items()}
    return xr.Dataset(
        {
            "score": (("model", "component", "example"), to_numpy(scores).reshape(n_models, k, -1)),
            "correlation": (tuple(axes), correlation),
        },
        axes,
    )


def soft_overlap(a: Any, b: Any, *, k: int = 10) -> float:
    """The share of their top `k` components that two models' activations have in common.

    It is the sum of the squared correlations over k: 1 for one subspace, k / examples by chance.
    """
    first, second = (
        _scores(h, checks.whole("k", k), i, at_most=True) for i, h in enumerate([a, b])
    )
    if len(first) != len(second):
        raise ValueError(f"Give the same examples to both, not {len(first)} and {len(second)}.")
    correlations = to_float64(first).T @ to_float64(second.to(first))
    return float(correlations.square().sum()) / max(1, *correlations.shape)


def _scores(activations: Any, k: int, index: int, at_most: bool = False) -> Tensor:
    h = as_tensor(activations, "activations").detach()
    if h.ndim < 2:
        raise ValueError("activations must be a list with one (example, unit) array per model.")
    h = h.flatten(1).to(torch.promote_types(h.dtype, torch.float32))
    h = h - h.mean(0)
    h -= h.mean(0)  # The rounding of a large mean would otherwise pass for a component.
    largest = torch.stack(h.aminmax()).abs().amax()
    if not largest.isfinite():
        raise ValueError(f"The activations of model {index} hold NaN or infinity. Did it diverge?")
    h /= largest.clamp(min=torch.finfo(h.dtype).tiny)
    # The smaller Gram matrix, formed in the data's precision and solved in float64.
    wide = h.shape[1] > len(h)
    gram = row_products(h if wide else h.T)
    axes = torch.linalg.eigh(to_float64(gram)).eigenvectors.flip(1)[:, :k].to(h.dtype).to(h.device)
    with own_precision(h):
        scores = axes if wide else h @ axes
        lengths = (h.T @ axes if wide else scores).norm(dim=0)
    rank = int((lengths > 100 * torch.finfo(torch.float32).eps * lengths[0]).sum())
    if rank < k and not at_most:
        raise ValueError(
            f"k={k} is above the rank of model {index}'s centred activations, which is {rank} "
            f"({len(h)} examples of {h.shape[1]} units, some perhaps dead). Lower k."
        )
    return scores[:, :rank] / scores[:, :rank].norm(dim=0)
