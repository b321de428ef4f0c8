"""Each trunk takes an example's shape, and gives its layers and how many numbers they put out."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn

from analysis.models.blocks import (
    AttentionBlock,
    FirstToken,
    PreActivationBlock,
    ResidualBlock,
    Style,
    Tokens,
)

Layers = dict[str, nn.Module]
Shape = Sequence[int]


def none(shape: Shape, style: Style) -> tuple[Layers, int]:
    return {}, math.prod(shape)


def two_convolutions(
    shape: Shape, style: Style, *, kernel: int, padded: bool
) -> tuple[Layers, int]:
    """LeNet's trunk. Images too small for unpadded convolutions are padded all the same."""
    channels, *sides = shape
    padding = kernel // 2 if padded or min(sides) < 3 * kernel + 1 else 0
    layers: Layers = {}
    for i, (before, after) in enumerate([(channels, 6), (6, 16)], 1):
        layers |= _stage(i, nn.Conv2d(before, after, kernel, padding=padding), style, pooled=True)
        sides = [math.ceil((side + 2 * padding - kernel + 1) / 2) for side in sides]
    return layers, 16 * math.prod(sides)


def five_convolutions(shape: Shape, style: Style) -> tuple[Layers, int]:
    """32 channels throughout, with stride 2 in the first, third and fifth."""
    layers: Layers = {}
    for i, before in enumerate([shape[0], 32, 32, 32, 32], 1):
        layers |= _stage(i, nn.Conv2d(before, 32, 3, 1 + i % 2, padding=1), style, pooled=False)
    return layers, 32 * math.prod(math.ceil(side / 8) for side in shape[1:])


def eight_convolutions(shape: Shape, style: Style) -> tuple[Layers, int]:
    """ResNet-9's trunk without its skip connections."""
    layers: Layers = {}
    before = shape[0]
    for i, after in enumerate([64, 128, 128, 128, 256, 512, 512, 512], 1):
        layers |= _stage(i, nn.Conv2d(before, after, 3, padding=1), style, pooled=i in (2, 5, 6))
        before = after
    return layers | {"pool": style.pool_all()}, before


def over_time(shape: Shape, style: Style) -> tuple[Layers, int]:
    """For series (C, T): three convolutions of stride 2, then pooling to four stretches."""
    layers: Layers = {}
    for i, (before, after) in enumerate(pairwise([shape[0], 16, 32, 32]), 1):
        layers |= _stage(i, nn.Conv1d(before, after, 5, 2, padding=2), style, pooled=False)
    stretches = min(4, math.ceil(shape[1] / 8))
    pool = nn.AdaptiveMaxPool1d if style.pooling == "max" else nn.AdaptiveAvgPool1d
    return layers | {"pool": pool(stretches)}, 32 * stretches


def plain(shape: Shape, style: Style, *, channels: Sequence[int]) -> tuple[Layers, int]:
    """3×3 convolutions without shortcuts, with stride 2 in the first and where channels grow."""
    layers: Layers = {}
    for i, (before, after) in enumerate(pairwise([shape[0], *channels]), 1):
        stride = 2 if i == 1 or before != after else 1
        convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=not style.normalised)
        layers |= _stage(i, convolution, style, pooled=False)
    return layers | {"pool": style.pool_all()}, channels[-1]


def imagenet_residual(
    shape: Shape, style: Style, *, channels: Sequence[int], block: Callable[..., nn.Module]
) -> tuple[Layers, int]:
    """A 7×7 stem and a max pool, which shrink each side fourfold, then a block for each entry."""
    layers: Layers = {
        "stem": nn.Conv2d(shape[0], 64, 7, 2, padding=3, bias=False),
        "stem_norm": style.norm(nn.BatchNorm2d, 64),
        f"stem_{style.activation}": style.activate(),
        "stem_pool": nn.MaxPool2d(3, 2, padding=1),
    }
    for i, (before, after) in enumerate(pairwise([64, *channels]), 1):
        layers[f"block{i}"] = block(before, after, 1 if i == 1 or before == after else 2, style)
    return layers | {"pool": style.pool_all()}, channels[-1]


def residual(
    shape: Shape, style: Style, *, channels: Sequence[int], pre_activation: bool = False
) -> tuple[Layers, int]:
    """A 3×3 stem, then a block for each entry of `channels`, with stride 2 where they grow."""
    layers: Layers = {"stem": nn.Conv2d(shape[0], channels[0], 3, padding=1, bias=False)}
    if not pre_activation:
        layers["stem_norm"] = style.norm(nn.BatchNorm2d, channels[0])
        layers[f"stem_{style.activation}"] = style.activate()
    block = PreActivationBlock if pre_activation else ResidualBlock
    for i, (before, after) in enumerate(zip([channels[0], *channels], channels, strict=False), 1):
        layers[f"block{i}"] = block(before, after, 1 if before == after else 2, style)
    return layers | {"pool": style.pool_all()}, channels[-1]


def transformer(
    shape: Shape, style: Style, *, width: int, depth: int, heads: int, grid: int = 4
) -> tuple[Layers, int]:
    """A vision transformer on `grid` × `grid` patches."""
    rows, columns = (math.ceil(side / grid) for side in shape[1:])
    return {
        "pad": nn.ZeroPad2d((0, grid * columns - shape[2], 0, grid * rows - shape[1])),
        "patches": nn.Conv2d(shape[0], width, (rows, columns), (rows, columns)),
        "tokens": Tokens(grid**2, width),
        **{f"block{i}": AttentionBlock(width, heads, style) for i in range(1, depth + 1)},
        "first_token": FirstToken(),
        "token_norm": style.norm(nn.LayerNorm, width),
    }, width


def _stage(i: int, convolution: nn.Conv1d | nn.Conv2d, style: Style, *, pooled: bool) -> Layers:
    layers: Layers = {f"conv{i}": convolution}
    if style.normalised:
        norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
        layers[f"conv_norm{i}"] = norm(convolution.out_channels)
    layers[f"conv_{style.activation}{i}"] = style.activate()
    return layers | {f"pool{i}": style.halve()} if pooled else layers
