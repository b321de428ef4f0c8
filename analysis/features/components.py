"""A model's features: the leading principal components of its activations."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from analysis import checks
from analysis.probing import as_tensor
from analysis.progress import progress
from analysis.runtime import to_float64


def principal_scores(activations: Iterable[Any], k: int) -> Tensor:
    """(model, example, component), centred and of length 1 over the examples."""
    checks.whole("k", k)
    scores = [_scores(h, k, index) for index, h in enumerate(progress(activations, "components"))]
    if len(scores) < 2 or len({len(z) for z in scores}) > 1:
        raise ValueError(
            "Give the activations of at least two models on the same examples, not of "
            f"{[len(z) for z in scores]} examples."
        )
    return torch.stack([z.to(scores[0]) for z in scores])


def _scores(activations: Any, k: int, index: int) -> Tensor:
    h = as_tensor(activations, "activations").detach()
    if h.ndim < 2:
        raise ValueError("activations must be a list with one (example, unit) array per model.")
    h = h.flatten(1).to(torch.promote_types(h.dtype, torch.float32))
    h = h - h.mean(0)
    h -= h.mean(0)  # The rounding of a large mean would otherwise pass for a component.
    largest = h.abs().amax()
    if not largest.isfinite():
        raise ValueError(f"The activations of model {index} hold NaN or infinity. Did it diverge?")
    h /= largest.clamp(min=torch.finfo(h.dtype).tiny)
    # The smaller Gram matrix, formed in the data's precision and solved in float64.
    wide = h.shape[1] > len(h)
    gram = h @ h.T if wide else h.T @ h
    axes = torch.linalg.eigh(to_float64(gram)).eigenvectors.flip(1)[:, :k].to(h.dtype).to(h.device)
    scores = axes if wide else h @ axes
    lengths = (h.T @ axes if wide else scores).norm(dim=0)
    rank = int((lengths > 100 * torch.finfo(torch.float32).eps * lengths[0]).sum())
    if rank < k:
        raise ValueError(
            f"k={k} is above the rank of model {index}'s centred activations, which is {rank} "
            f"({len(h)} examples of {h.shape[1]} units, some perhaps dead). Lower k."
        )
    return scores / scores.norm(dim=0)
