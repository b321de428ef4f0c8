"""Random MLPs, CNNs and transformers in groups of equal size, on which to test a forecast."""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product

import torch
from torch import Tensor, nn

from analysis import checks
from analysis.models.modules import AttentionBlock, FirstToken, Style, Tokens

KINDS = ("mlp", "cnn", "transformer")


@dataclass(frozen=True)
class Design:
    """Call it for a new model. Examples without a plane are read as one row of an image."""

    kind: str
    size: int  # The parameters aimed at, which whole widths meet only roughly.
    shape: tuple[int, ...]
    outputs: int
    depth: int
    style: Style
    residual: bool
    reach: int  # A CNN's kernel, or a transformer's patches along a side.
    pooled: bool  # Whether the head reads a mean over places, or else all, or the class token.
    width: int = 1

    def __call__(self) -> nn.Sequential:
        plane = (*self.shape[:-1], 1, self.shape[-1]) if len(self.shape) < 3 else self.shape
        plane = (1, *plane)[-3:]
        body, features = _BODIES[self.kind](self, plane)
        return nn.Sequential(
            nn.Flatten(), nn.Unflatten(1, plane), *body, nn.Linear(features, self.outputs)
        )

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in self().parameters())


def family(
    input_shape: Sequence[int],
    outputs: int,
    n: int,
    *,
    sizes: Sequence[int] = (5_000, 20_000, 80_000),
    seed: int = 0,
) -> dict[str, Design]:
    """`n` factories by name, spread evenly over the three kinds and over `sizes`, in parameters.

    Depth, normalisation, activation, shortcuts, kernel, pooling and head are drawn at random.
    """
    draw, shape = random.Random(seed), checks.shape("input_shape", input_shape)
    designs = {}
    for i, (size, kind) in enumerate(islice(cycle(product(sizes, KINDS)), checks.whole("n", n))):
        style = Style(
            draw.random() < 0.5, draw.choice(["average", "max"]), draw.choice(["relu", "gelu"])
        )
        depth = draw.choice([1, 2, 3, 4] if kind == "transformer" else [1, 2, 3, 5, 8])
        reach = draw.choice([2, 3, 4] if kind == "transformer" else [1, 3, 3, 5])
        residual, pooled = draw.random() < 0.5, draw.random() < 0.5
        design = Design(kind, size, shape, outputs, depth, style, residual, reach, pooled)
        designs[f"{kind}{i}"] = _sized(design)
    return designs


def _sized(design: Design) -> Design:
    def count(width: int) -> int:
        return replace(design, width=width).count_parameters()

    step = 2 if design.kind == "transformer" else 1  # Two heads share the width.
    widths = range(step, 4097, step)
    above = bisect_left(widths, design.size, key=count)
    nearest = widths[max(above - 1, 0) : above + 1]
    return replace(design, width=min(nearest, key=lambda w: abs(count(w) - design.size)))


class _Added(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _MeanToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


def _block(d: Design, i: int, layer: nn.Module, norm: type[nn.Module]) -> nn.Module:
    joined = _Added if d.residual and i else nn.Sequential
    return joined(layer, d.style.norm(norm, d.width), d.style.activate())


def _mlp(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    layers = (nn.Linear(d.width if i else math.prod(plane), d.width) for i in range(d.depth))
    blocks = (_block(d, i, layer, nn.BatchNorm1d) for i, layer in enumerate(layers))
    return [nn.Flatten(), *blocks], d.width


def _cnn(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    (channels, *sides), layers = plane, []
    for i in range(d.depth):
        kernel = (d.reach if sides[0] > 1 else 1, d.reach)
        layer = nn.Conv2d(d.width if i else channels, d.width, kernel, padding="same")
        layers.append(_block(d, i, layer, nn.BatchNorm2d))
        if i in (0, d.depth // 2):
            layers.append(d.style.halve())
            sides = [math.ceil(side / 2) for side in sides]
    if d.pooled:  # With a hidden layer, or one convolution would need thousands of channels.
        head = nn.Linear(d.width, d.width), d.style.activate()
        return [*layers, d.style.pool_all(), nn.Flatten(), *head], d.width
    return [*layers, nn.Flatten()], d.width * math.prod(sides)


def _transformer(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    channels, rows, columns = plane
    across = d.reach if rows > 1 else d.reach**2
    patch = math.ceil(rows / d.reach), math.ceil(columns / across)
    padding = nn.ZeroPad2d((0, -columns % patch[1], 0, -rows % patch[0]))
    n_patches = math.ceil(rows / patch[0]) * math.ceil(columns / patch[1])
    embedding = padding, nn.Conv2d(channels, d.width, patch, patch), Tokens(n_patches, d.width)
    blocks = (AttentionBlock(d.width, 2, d.style) for _ in range(d.depth))
    reader = _MeanToken() if d.pooled else FirstToken()
    return [*embedding, *blocks, d.style.norm(nn.LayerNorm, d.width), reader], d.width


_BODIES = {"mlp": _mlp, "cnn": _cnn, "transformer": _transformer}
