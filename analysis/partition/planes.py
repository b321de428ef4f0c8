"""Squares origin + s u + t v in a model's input space, with s and t in [−1, 1]."""

from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.runtime import to_float64


def plane_through(examples: Any, *, margin: float = 1.25) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """origin, u and v of a square around three examples, and their (s, t) in it.

    The half-width is `margin` times the distance from their centroid to the farthest.
    """
    points = to_float64(probing.as_tensor(examples, "examples").detach())
    if len(points) != 3 or points[0].numel() < 2:
        raise ValueError(
            "A plane goes through three examples of two or more entries, not through an array of "
            f"shape {tuple(points.shape)}. Stack them along the first axis."
        )
    origin = points.mean(0)
    offsets = (points - origin).flatten(1)
    axes, triangle = torch.linalg.qr(offsets[:2].T)
    if triangle.diagonal().abs().min() <= 1e-9 * triangle.abs().max():
        raise ValueError("The three examples lie on one line. Choose three different ones.")
    half_width = checks.real("margin", margin) * offsets.norm(dim=1).max()
    u, v = (half_width * axes.T).reshape(2, *origin.shape)
    return origin, u, v, offsets @ axes / half_width


def model_of_plane(model: nn.Module, origin: Any, at: str | None) -> nn.Module:
    """The model, or with `at` the rest of a token model, for points (position, unit)."""
    if at is None:
        return model
    return probing.from_layer(model, at, probing.as_tensor(origin).shape[:-1] or (1,))


def as_basis(origin: Any, u: Any, v: Any, device: torch.device) -> Tensor:
    """The three, checked and stacked in float64."""
    parts = [probing.as_tensor(part).detach().to(device).double() for part in (origin, u, v)]
    if len({part.numel() for part in parts}) > 1:
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(f"origin, u and v must each have one example's shape, not {shapes}.")
    basis = torch.stack([part.reshape(parts[0].shape) for part in parts])
    if not basis.isfinite().all() or torch.linalg.matrix_rank(basis[1:].reshape(2, -1)) < 2:
        raise ValueError(
            "To span a plane, all three must be finite, and u and v non-zero and not parallel."
        )
    return basis
