"""Ten ways to corrupt images with values from 0 to 1, each at three strengths.

None of them was used in designing `forecast.estimate_accuracy`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad


def warped(
    x: Tensor, matrix: Sequence[Sequence[float]] = ((1, 0), (0, 1)), moves: Tensor | float = 0
) -> Tensor:
    theta = pad(torch.tensor(matrix).float(), (0, 1)).expand(len(x), 2, 3)
    grid = affine_grid(theta, [*x.shape], align_corners=False) + moves
    return grid_sample(x, grid, padding_mode="border", align_corners=False)


def smooth_field(x: Tensor, channels: int) -> Tensor:
    return interpolate(torch.randn(len(x), channels, 4, 4), x.shape[2:], mode="bicubic")


def speckled(x: Tensor, share: float) -> Tensor:
    draws = torch.rand_like(x[:, :1])
    return x.where(draws > share, (draws < share / 2).float())


def pixelated(x: Tensor, scale: float) -> Tensor:
    sides = [max(1, round(scale * side)) for side in x.shape[2:]]
    return interpolate(interpolate(x, sides, mode="area"), x.shape[2:], mode="nearest-exact")


def sheared(x: Tensor, slant: float) -> Tensor:
    return warped(x, [[1, slant], [0, 1]])


def zoomed(x: Tensor, factor: float) -> Tensor:
    return warped(x, [[1 / factor, 0], [0, 1 / factor]])


def rippled(x: Tensor, distance: float) -> Tensor:
    return warped(x, moves=distance * smooth_field(x, 2).movedim(1, -1))


def striped(x: Tensor, amplitude: float) -> Tensor:
    return x + amplitude * torch.sin(2.0 * torch.arange(x.shape[3]))


def quantised(x: Tensor, levels: float) -> Tensor:
    return (x * (levels - 1)).round() / (levels - 1)


def darkened(x: Tensor, gamma: float) -> Tensor:
    return x**gamma


def fogged(x: Tensor, thickness: float) -> Tensor:
    return x + thickness * smooth_field(x, 1).sigmoid() * (1 - x)


def without_rows(x: Tensor, share: float) -> Tensor:
    return x * (torch.rand_like(x[:, :1, :, :1]) > share)


UNSEEN_SHIFTS: dict[str, tuple[Callable[[Tensor, float], Tensor], list[float]]] = {
    "salt and pepper": (speckled, [0.02, 0.06, 0.15]),
    "pixelation": (pixelated, [0.75, 0.5, 0.35]),
    "shear": (sheared, [0.15, 0.3, 0.6]),
    "zoom": (zoomed, [1.1, 1.25, 1.5]),
    "warp": (rippled, [0.04, 0.08, 0.16]),
    "stripes": (striped, [0.05, 0.15, 0.3]),
    "few levels": (quantised, [6, 3, 2]),
    "gamma": (darkened, [1.5, 2.5, 4]),
    "fog": (fogged, [0.2, 0.45, 0.8]),
    "lost rows": (without_rows, [0.05, 0.15, 0.35]),
}
