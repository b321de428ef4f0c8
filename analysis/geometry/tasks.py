"""Synthetic tasks whose signal lies along chosen input directions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from analysis import checks
from analysis.data import Split
from analysis.probing import as_tensor
from analysis.runtime import CPU, gaussian, generator


def donut(
    axes: Any,
    input_shape: Sequence[int],
    n: int,
    *,
    radii: Sequence[float] = (2.0, 4.0),
    noise: float = 1.0,
    seed: int = 0,
) -> Split:
    """Two circles, one per class, in the plane of two orthonormal `axes`, and noise elsewhere.

    A learner blind to one axis can reach at most 1 − arcsin(inner / outer) / π.
    """
    plane = as_tensor(axes, "axes").to(CPU, torch.float32).flatten(1)
    if plane.shape != (2, math.prod(input_shape)):
        raise ValueError(f"axes must be two vectors of {math.prod(input_shape)} entries each.")
    if not torch.allclose(plane @ plane.T, torch.eye(2, device=CPU), atol=1e-3):
        raise ValueError("The two axes must be orthonormal. Take two different eigenvectors of G.")
    source = generator(seed, "donut")
    y = torch.arange(checks.whole("n", n), device=CPU) % 2
    around = torch.nn.functional.normalize(gaussian(source, n, 2), dim=1)
    points = around * torch.tensor(radii, dtype=torch.float32, device=CPU)[y, None]
    x = noise * gaussian(source, n, plane.shape[1])
    x += (points - x @ plane.T) @ plane
    return Split(x.reshape(n, *input_shape), y)
