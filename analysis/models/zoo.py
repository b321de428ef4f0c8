"""The architectures by name."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from analysis import checks
from analysis.models import trunks
from analysis.models.blocks import ACTIVATIONS, POOLS, Bottleneck, ResidualBlock, Style
from analysis.models.sequences import LSTM, Transformer
from analysis.models.trunks import Layers, Shape


@dataclass(frozen=True)
class Architecture:
    trunk: Callable[[Shape, Style], tuple[Layers, int]]
    dense: tuple[int, ...] = ()
    normalised: bool = True
    activation: str = "relu"
    dropout: float = 0.0


def _resnet50(*, shortcut: bool) -> Architecture:
    channels = [256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3
    block = partial(Bottleneck, shortcut=shortcut)
    return Architecture(partial(trunks.imagenet_residual, channels=channels, block=block))


_RESNET18 = sorted([64, 128, 256, 512] * 2)

ZOO = {
    "mlp": Architecture(trunks.none, (100, 100), normalised=False),
    "deep_fcn": Architecture(trunks.none, (64,) * 48),
    "wide_fcn": Architecture(trunks.none, (512,) * 3),
    "plain_cnn": Architecture(partial(trunks.plain, channels=[8] * 13 + [16] * 12)),
    "cnn": Architecture(partial(trunks.two_convolutions, kernel=3, padded=True), (64,), False),
    "lenet": Architecture(
        partial(trunks.two_convolutions, kernel=5, padded=False), (120, 84), False
    ),
    "cnn5": Architecture(trunks.five_convolutions, (128,), normalised=False),
    "cnn1d": Architecture(trunks.over_time, (64,), normalised=False),
    "resnet": Architecture(partial(trunks.residual, channels=[8, 16, 32])),
    "resnet9": Architecture(trunks.eight_convolutions),
    "resnet18": Architecture(partial(trunks.residual, channels=_RESNET18)),
    "preact_resnet18": Architecture(
        partial(trunks.residual, channels=sorted([16, 32, 64, 128] * 2), pre_activation=True),
        normalised=False,
    ),
    "small_vit": Architecture(
        partial(trunks.transformer, width=32, depth=2, heads=2), activation="gelu"
    ),
    "vit": Architecture(
        partial(trunks.transformer, width=192, depth=9, heads=12), activation="gelu"
    ),
    "imagenet_deep_fcn": Architecture(trunks.none, (2048,) + (1024,) * 47, dropout=0.1),
    "imagenet_wide_fcn": Architecture(trunks.none, (8192,) * 3),
    "imagenet_resnet18": Architecture(
        partial(trunks.imagenet_residual, channels=_RESNET18, block=ResidualBlock)
    ),
    "imagenet_resnet50": _resnet50(shortcut=True),
    "imagenet_plain50": _resnet50(shortcut=False),
    "imagenet_vit": Architecture(
        partial(trunks.transformer, width=768, depth=12, heads=12, grid=14), activation="gelu"
    ),
}


READERS: dict[str, Callable[..., nn.Module]] = {
    "lstm": LSTM,
    "transformer": partial(Transformer, heads=2),
}


def check(name: str, input_shape: Shape, vocabulary: int | None = None) -> Architecture | None:
    """The named architecture, if it can take inputs of this shape."""
    architecture = ZOO.get(checks.one_of("model", name, [*ZOO, *READERS]))
    if architecture is None and not vocabulary:
        raise ValueError(f"The model {name!r} reads texts. Choose another, such as 'mlp'.")
    if architecture is None or architecture.trunk is trunks.none:
        return architecture
    kind, axes = ("series", "CT") if architecture.trunk is trunks.over_time else ("images", "CHW")
    if len(input_shape) != len(axes):
        others = {2: "'cnn1d' or 'wide_fcn'", 3: "'cnn' or 'resnet'"}.get(len(input_shape))
        others = others or ("'lstm' or 'transformer'" if vocabulary else "'deep_fcn' or 'wide_fcn'")
        raise ValueError(
            f"The model {name!r} takes {kind} ({', '.join(axes)}), but the examples have shape "
            f"{tuple(input_shape)}. Choose 'mlp', {others}, or save the data as {kind}."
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
    return (
        nn.Sequential(reader, nn.Unflatten(1, shape)) if isinstance(outputs, Sequence) else reader
    )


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
    architecture = ZOO[name]
    style = Style(
        architecture.normalised if normalised is None else normalised,
        checks.one_of("pooling", pooling, POOLS),
        checks.one_of("activation", activation or architecture.activation, ACTIVATIONS),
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
