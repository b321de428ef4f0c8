"""Synthetic tasks whose signal lies along chosen input directions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from analysis import checks
from analysis.data import Split
from analysis.probing import as_tensor
from analysis.runtime import CPU, gaussian, generator

# What is compared with its median, given a coordinate and its standardised form.
LABEL_RULES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": lambda z, standard: z,
    "quadratic": lambda z, standard: z**2,
    "sine": lambda z, standard: torch.sin(math.pi * standard),
    "plain sine": lambda z, standard: torch.sin(z),
}


def gaussian_inputs(
    input_shape: Sequence[int],
    n: int,
    *,
    variances: ArrayLike | None = None,
    axes: ArrayLike | None = None,
    seed: int = 0,
) -> Tensor:
    """White noise, or noise with the given `variances` along orthonormal `axes`, which are rows."""
    if (variances is None) != (axes is None):
        raise ValueError("Give both variances and axes, or neither.")
    source, n = generator(seed, "inputs"), checks.whole("n", n)
    if variances is None or axes is None:
        return gaussian(source, n, *input_shape)
    scaled = _floats(variances).sqrt()[:, None] * _axes(axes, math.prod(input_shape))
    return (gaussian(source, n, len(scaled)) @ scaled).reshape(n, *input_shape)


def cosine_basis(input_shape: Sequence[int]) -> xr.DataArray:
    """The Fourier basis of signals that do not wrap around (DCT-II), as (direction, input).

    The shape is (channel, ...), and each channel has its own waves. They come in order of rising
    `frequency`, a coordinate in cycles per pixel.
    """
    from scipy.fft import dctn

    channels, *sides = checks.shape("input_shape", input_shape)
    if not sides:
        raise ValueError("Frequency needs a shape (channel, ...), such as an image's.")
    size = channels * math.prod(sides)
    pixels = np.eye(size).reshape(size * channels, *sides)
    waves = dctn(pixels, axes=range(1, pixels.ndim), norm="ortho").reshape(size, size).T
    cycles = np.indices(sides).reshape(len(sides), -1).T / (2 * np.array(sides))
    frequency = np.tile(np.linalg.norm(cycles, axis=1), channels)
    order = frequency.round(12).argsort(kind="stable")
    coordinates = {"frequency": ("direction", frequency[order])}
    return xr.DataArray(waves[order], coordinates, ("direction", "input"))


def with_coordinates(x: Tensor, axes: ArrayLike, coordinates: ArrayLike) -> Tensor:
    """The examples, with their coordinates (example, axis) along orthonormal axes replaced."""
    basis, flat = _axes(axes, x[0].numel()), x.flatten(1)
    if not torch.allclose(basis @ basis.T, torch.eye(len(basis), device=CPU), atol=1e-3):
        raise ValueError("The axes must be orthonormal. Take different eigenvectors of one G.")
    return (flat + (_floats(coordinates) - flat @ basis.T) @ basis).reshape(x.shape)


def donut(
    axes: ArrayLike,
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
    axes = _floats(axes)
    if len(axes) != 2:
        raise ValueError(f"A donut has two axes, not {len(axes)}.")
    background = noise * gaussian_inputs(input_shape, n, seed=seed)
    y = torch.arange(n, device=CPU) % 2
    around = torch.nn.functional.normalize(gaussian(generator(seed, "donut"), n, 2), dim=1)
    return Split(with_coordinates(background, axes, around * _floats(radii)[y, None]), y)


def labelled_along(
    train: Tensor,
    test: Tensor,
    direction: ArrayLike,
    rule: str,
    *,
    noise: float = 0.0,
    seed: int = 0,
) -> tuple[Split, Split, float]:
    """Both splits with binary labels from z = ⟨x, direction⟩, and the true rule's test accuracy.

    The label says whether z, z², sin(π × standardised z) or, for "plain sine", sin z exceeds its
    median in training. The first sine is that of the authors' code, and the second of their text.
    Gaussian `noise` is added to z for the labels alone, which lowers the attainable accuracy.
    """
    function = LABEL_RULES[checks.one_of("rule", rule, LABEL_RULES)]
    vector, n = _axes(_floats(direction)[None], train[0].numel())[0], len(train)
    clean = torch.cat([x.flatten(1).to(CPU) @ vector for x in (train, test)])
    noisy = clean + noise * gaussian(generator(seed, "label noise"), len(clean))
    deviation, mean = torch.std_mean(noisy[:n])
    values, true_values = (function(z, (z - mean) / deviation) for z in (noisy, clean))
    median = values[:n].median()
    y = (values > median).long()
    ceiling = ((true_values > median) == y)[n:].float().mean().item()
    return Split(train, y[:n]), Split(test, y[n:]), ceiling


def _floats(values: ArrayLike) -> Tensor:
    return as_tensor(values).to(CPU, torch.float32)


def _axes(axes: ArrayLike, size: int) -> Tensor:
    rows = _floats(axes)
    if rows.ndim < 2 or rows[0].numel() != size:
        raise ValueError(f"Each direction must have {size} entries, as the examples do.")
    return rows.flatten(1)
