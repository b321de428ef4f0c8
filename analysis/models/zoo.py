"""The architectures by name. Each is a trunk, made for an example's shape, and dense layers."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from analysis import checks
from analysis.models import modules
from analysis.models.modules import Bottleneck, PreActivationBlock, Style

Layers = dict[str, nn.Module]
Trunk = tuple[Layers, int]  # With how many numbers they put out.
Shape = Sequence[int]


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
    pool = nn.AdaptiveMaxPool1d if style.pooling == "max" else nn.AdaptiveAvgPool1d
    return _stages(convolutions, style) | {"pool": pool(stretches)}, 32 * stretches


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
        bag = nn.EmbeddingBag(vocabulary, width, padding_idx=padding)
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
