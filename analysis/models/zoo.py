"""The architectures by name, and a random family of them on which to test a forecast.

Each named one is a trunk, made for an example's shape, and dense layers.
"""

import math
import random
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, pairwise, product
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks
from analysis.models import modules
from analysis.models.modules import (
    AttentionBlock,
    Bottleneck,
    FirstToken,
    PreActivationBlock,
    Style,
    Tokens,
)

Layers = dict[str, nn.Module]
Trunk = tuple[Layers, int]  # With how many numbers they put out.
Shape = Sequence[int]
KINDS = ("mlp", "cnn", "transformer")


def _no_trunk(shape: Shape, style: Style) -> Trunk:
    return {}, math.prod(shape)


def _two_convolutions(shape: Shape, style: Style, *, kernel: int, padded: bool) -> Trunk:
    """LeNet's trunk. Images too small for unpadded convolutions are padded all the same."""
    channels, *sides = shape
    padding = kernel // 2 if padded or min(sides) < 3 * kernel + 1 else 0
    convolutions = [nn.Conv2d(*pair, kernel, padding=padding) for pair in [(channels, 6), (6, 16)]]
    for _ in convolutions:
        sides = [math.ceil((side + 2 * padding - kernel + 1) / 2) for side in sides]
    return _stages(convolutions, style, pooled=(1, 2)), 16 * math.prod(sides)


def _five_convolutions(shape: Shape, style: Style) -> Trunk:
    """32 channels throughout, with stride 2 in the first, third and fifth."""
    convolutions = [nn.Conv2d(shape[0], 32, 3, 2, padding=1)]
    convolutions += [nn.Conv2d(32, 32, 3, stride, padding=1) for stride in (1, 2, 1, 2)]
    return _stages(convolutions, style), 32 * math.prod(math.ceil(side / 8) for side in shape[1:])


def _eight_convolutions(shape: Shape, style: Style) -> Trunk:
    """ResNet-9's trunk without its skip connections."""
    channels = [shape[0], 64, 128, 128, 128, 256, 512, 512, 512]
    convolutions = [nn.Conv2d(*pair, 3, padding=1) for pair in pairwise(channels)]
    return _stages(convolutions, style, pooled=(2, 5, 6)) | {"pool": style.pool_all()}, channels[-1]


def _over_time(shape: Shape, style: Style) -> Trunk:
    """For series (C, T): three convolutions of stride 2, then pooling to four stretches."""
    convolutions = [nn.Conv1d(*pair, 5, 2, padding=2) for pair in pairwise([shape[0], 16, 32, 32])]
    stretches = min(4, math.ceil(shape[1] / 8))
    pool = modules.Stretches(stretches, style.pooling)
    return _stages(convolutions, style) | {"pool": pool}, 32 * stretches


def _plain(shape: Shape, style: Style) -> Trunk:
    """25 3×3 convolutions without shortcuts, with stride 2 in the first and where channels grow."""
    sizes = [(shape[0], 8, 2), *[(8, 8, 1)] * 12, (8, 16, 2), *[(16, 16, 1)] * 11]
    convolutions = [
        nn.Conv2d(before, after, 3, stride, padding=1, bias=not style.normalised)
        for before, after, stride in sizes
    ]
    return _stages(convolutions, style) | {"pool": style.pool_all()}, 16


def _residual(
    shape: Shape,
    style: Style,
    *,
    channels: Sequence[int],
    block: Callable[..., nn.Module] = modules.ResidualBlock,
    large_stem: bool = False,
) -> Trunk:
    """A 3×3 stem, then a block for each entry of `channels`, with stride 2 where they grow.

    A large stem is 7×7 and ends in a max pool, so that it shrinks each side fourfold.
    """
    width, kernel, stride = (64, 7, 2) if large_stem else (channels[0], 3, 1)
    layers: Layers = {"stem": nn.Conv2d(shape[0], width, kernel, stride, kernel // 2, bias=False)}
    if block is not PreActivationBlock:
        layers["stem_norm"] = style.norm(nn.BatchNorm2d, width)
        layers[f"stem_{style.activation}"] = style.activate()
    if large_stem:
        layers["stem_pool"] = nn.MaxPool2d(3, 2, padding=1)
    for i, (before, after) in enumerate(pairwise([width, *channels]), 1):
        layers[f"block{i}"] = block(before, after, 1 if i == 1 or before == after else 2, style)
    return layers | {"pool": style.pool_all()}, channels[-1]


def _transformer(
    shape: Shape, style: Style, *, width: int, depth: int, heads: int, grid: int = 4
) -> Trunk:
    """A vision transformer on `grid` × `grid` patches."""
    rows, columns = (math.ceil(side / grid) for side in shape[1:])
    return {
        "pad": nn.ZeroPad2d((0, grid * columns - shape[2], 0, grid * rows - shape[1])),
        "patches": nn.Conv2d(shape[0], width, (rows, columns), (rows, columns)),
        "tokens": modules.Tokens(grid**2, width),
        **{f"block{i}": modules.AttentionBlock(width, heads, style) for i in range(1, depth + 1)},
        "first_token": modules.FirstToken(),
        "token_norm": style.norm(nn.LayerNorm, width),
    }, width


def _stages(
    convolutions: Sequence[nn.Conv1d | nn.Conv2d], style: Style, pooled: Sequence[int] = ()
) -> Layers:
    """Each with its norm and activation. They count from 1, and those in `pooled` end in a pool."""
    layers: Layers = {}
    for i, convolution in enumerate(convolutions, 1):
        layers[f"conv{i}"] = convolution
        if style.normalised:
            norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
            layers[f"conv_norm{i}"] = norm(convolution.out_channels)
        layers[f"conv_{style.activation}{i}"] = style.activate()
        if i in pooled:
            layers[f"pool{i}"] = style.halve()
    return layers


@dataclass(frozen=True)
class Architecture:
    trunk: Callable[[Shape, Style], Trunk]
    dense: tuple[int, ...] = ()
    normalised: bool = True
    activation: str = "relu"
    dropout: float = 0.0


_resnet18 = partial(_residual, channels=sorted([64, 128, 256, 512] * 2))
_preact18 = partial(_residual, channels=sorted([16, 32, 64, 128] * 2), block=PreActivationBlock)
_resnet50 = partial(
    _residual, channels=[256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3, large_stem=True
)


def _vit(**sizes: Any) -> Architecture:
    return Architecture(partial(_transformer, **sizes), activation="gelu")


ZOO = {
    "mlp": Architecture(_no_trunk, (100, 100), normalised=False),
    "deep_fcn": Architecture(_no_trunk, (64,) * 48),
    "wide_fcn": Architecture(_no_trunk, (512,) * 3),
    "plain_cnn": Architecture(_plain),
    "cnn": Architecture(partial(_two_convolutions, kernel=3, padded=True), (64,), False),
    "lenet": Architecture(partial(_two_convolutions, kernel=5, padded=False), (120, 84), False),
    "cnn5": Architecture(_five_convolutions, (128,), normalised=False),
    "cnn1d": Architecture(_over_time, (64,), normalised=False),
    "resnet": Architecture(partial(_residual, channels=[8, 16, 32])),
    "resnet9": Architecture(_eight_convolutions),
    "resnet18": Architecture(_resnet18),
    "preact_resnet18": Architecture(_preact18, normalised=False),
    "small_vit": _vit(width=32, depth=2, heads=2),
    "vit": _vit(width=192, depth=9, heads=12),
    "imagenet_deep_fcn": Architecture(_no_trunk, (2048,) + (1024,) * 47, dropout=0.1),
    "imagenet_wide_fcn": Architecture(_no_trunk, (8192,) * 3),
    "imagenet_resnet18": Architecture(partial(_resnet18, large_stem=True)),
    "imagenet_resnet50": Architecture(partial(_resnet50, block=Bottleneck)),
    "imagenet_plain50": Architecture(partial(_resnet50, block=partial(Bottleneck, shortcut=False))),
    "imagenet_vit": _vit(width=768, depth=12, heads=12, grid=14),
}
READERS: dict[str, Callable[..., nn.Module]] = {
    "lstm": modules.LSTM,
    "transformer": partial(modules.Transformer, heads=2),
}


def check(name: str, input_shape: Shape, vocabulary: int | None = None) -> Architecture | None:
    """The named architecture, if it can take inputs of this shape."""
    architecture = ZOO.get(checks.one_of("model", name, [*ZOO, *READERS]))
    if architecture is None and not vocabulary:
        raise ValueError(f"The model {name!r} reads texts. Choose another, such as 'mlp'.")
    if architecture is None or architecture.trunk is _no_trunk:
        return architecture
    kind, axes = ("series", "CT") if architecture.trunk is _over_time else ("images", "CHW")
    if len(input_shape) != len(axes):
        raise ValueError(
            f"The model {name!r} takes {kind} ({', '.join(axes)}), but the examples have shape "
            f"{tuple(input_shape)}. Choose 'mlp' or another model that suits them, or save the "
            f"data as {kind}."
        )
    return architecture


def for_tokens(
    name: str, vocabulary: int, padding: int, outputs: int | Shape, **design: Any
) -> nn.Module:
    """A reader of `width` and `depth`, or a dense model on the mean of the tokens' embeddings."""
    if check(name, (1,), vocabulary):
        width = design.get("width") or 64
        bag = modules.MeanEmbedding(vocabulary, width, padding_idx=padding)
        return nn.Sequential(bag, assemble(name, (width,), outputs, **design))
    shape = checks.shape("outputs", outputs)
    own = {key: design[key] for key in ("width", "depth", "bidirectional") if design.get(key)}
    reader = READERS[name](vocabulary, math.prod(shape), padding=padding, **own)
    if isinstance(outputs, Sequence):
        return nn.Sequential(reader, nn.Unflatten(1, shape))
    return reader


def assemble(
    name: str,
    input_shape: Shape,
    outputs: int | Shape,
    *,
    width: int | None = None,
    depth: int | None = None,
    normalised: bool | None = None,
    activation: str | None = None,
    pooling: str = "average",
    init: str = "default",
) -> nn.Sequential:
    check(name, input_shape)
    architecture = ZOO[name]
    style = Style(
        architecture.normalised if normalised is None else normalised,
        checks.one_of("pooling", pooling, modules.POOLS),
        checks.one_of("activation", activation or architecture.activation, modules.ACTIVATIONS),
    )
    layers, features = architecture.trunk(input_shape, style)
    layers["flatten"] = nn.Flatten()
    for i, units in enumerate(_dense_widths(architecture.dense, width, depth), 1):
        layers[f"dense{i}"], features = nn.Linear(features, units), units
        if style.normalised:
            layers[f"norm{i}"] = nn.BatchNorm1d(units)
        layers[f"{style.activation}{i}"] = style.activate()
        if architecture.dropout:
            layers[f"dropout{i}"] = nn.Dropout(architecture.dropout)
    if isinstance(outputs, Sequence):
        layers["head"] = nn.Linear(features, math.prod(outputs))
        layers["unflatten"] = nn.Unflatten(1, tuple(outputs))
    else:
        layers["head"] = nn.Linear(features, checks.whole("outputs", outputs))
    model = nn.Sequential(OrderedDict(layers))
    if checks.one_of("init", init, ["default", "he"]) == "he":
        model.apply(_he_normal)
    return model


def _dense_widths(own: tuple[int, ...], width: int | None, depth: int | None) -> list[int]:
    depth = len(own) if depth is None else checks.whole("depth", depth, least=0)
    widths = (own or (64,)) if width is None else (checks.whole("width", width),)
    return [widths[min(i, len(widths) - 1)] for i in range(depth)]


def _he_normal(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        if module.bias is not None:
            nn.init.zeros_(module.bias)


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


def _family_block(d: Design, i: int, layer: nn.Module, norm: type[nn.Module]) -> nn.Module:
    joined = _Added if d.residual and i else nn.Sequential
    return joined(layer, d.style.norm(norm, d.width), d.style.activate())


def _family_mlp(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    layers = (nn.Linear(d.width if i else math.prod(plane), d.width) for i in range(d.depth))
    blocks = (_family_block(d, i, layer, nn.BatchNorm1d) for i, layer in enumerate(layers))
    return [nn.Flatten(), *blocks], d.width


def _family_cnn(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    (channels, *sides), layers = plane, []
    for i in range(d.depth):
        kernel = (d.reach if sides[0] > 1 else 1, d.reach)
        layer = nn.Conv2d(d.width if i else channels, d.width, kernel, padding="same")
        layers.append(_family_block(d, i, layer, nn.BatchNorm2d))
        if i in (0, d.depth // 2):
            layers.append(d.style.halve())
            sides = [math.ceil(side / 2) for side in sides]
    if d.pooled:  # With a hidden layer, or one convolution would need thousands of channels.
        head = nn.Linear(d.width, d.width), d.style.activate()
        return [*layers, d.style.pool_all(), nn.Flatten(), *head], d.width
    return [*layers, nn.Flatten()], d.width * math.prod(sides)


def _family_transformer(d: Design, plane: tuple[int, ...]) -> tuple[list[nn.Module], int]:
    channels, rows, columns = plane
    across = d.reach if rows > 1 else d.reach**2
    patch = math.ceil(rows / d.reach), math.ceil(columns / across)
    padding = nn.ZeroPad2d((0, -columns % patch[1], 0, -rows % patch[0]))
    n_patches = math.ceil(rows / patch[0]) * math.ceil(columns / patch[1])
    embedding = padding, nn.Conv2d(channels, d.width, patch, patch), Tokens(n_patches, d.width)
    blocks = (AttentionBlock(d.width, 2, d.style) for _ in range(d.depth))
    reader = _MeanToken() if d.pooled else FirstToken()
    return [*embedding, *blocks, d.style.norm(nn.LayerNorm, d.width), reader], d.width


_BODIES = {"mlp": _family_mlp, "cnn": _family_cnn, "transformer": _family_transformer}
