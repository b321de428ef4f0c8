"""A small zoo. Each model is a trunk, then dense layers, and adapts to the data it is given."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from analysis import checks
from analysis.runtime import resolve_device

Layers = dict[str, nn.Module]
Shape = Sequence[int]


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(after)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(after)
        self.skip: nn.Module = nn.Identity()
        if stride != 1 or before != after:
            projection = nn.Conv2d(before, after, 1, stride, bias=False)
            self.skip = nn.Sequential(projection, nn.BatchNorm2d(after))
        self.relu2 = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.relu1(self.norm1(self.conv1(x)))))
        return self.relu2(branch + self.skip(x))


def _no_trunk(shape: Shape) -> tuple[Layers, int]:
    return {}, math.prod(shape)


def _convolutional_trunk(shape: Shape) -> tuple[Layers, int]:
    layers: Layers = {}
    for i, (before, after) in enumerate([(shape[0], 6), (6, 16)], 1):
        layers[f"conv{i}"] = nn.Conv2d(before, after, 3, padding=1)
        layers[f"conv_relu{i}"] = nn.ReLU()
        layers[f"pool{i}"] = nn.AvgPool2d(2, ceil_mode=True)
    return layers, 16 * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)


def _residual_trunk(shape: Shape) -> tuple[Layers, int]:
    return {
        "stem": nn.Conv2d(shape[0], 8, 3, padding=1, bias=False),
        "stem_norm": nn.BatchNorm2d(8),
        "stem_relu": nn.ReLU(),
        "block1": ResidualBlock(8, 8, 1),
        "block2": ResidualBlock(8, 16, 2),
        "block3": ResidualBlock(16, 32, 2),
        "pool": nn.AdaptiveAvgPool2d(1),
    }, 32


@dataclass(frozen=True)
class Architecture:
    trunk: Callable[[Shape], tuple[Layers, int]]  # Its layers, and how many numbers they put out.
    width: int
    depth: int
    batch_norm: bool = False


ZOO = {
    "mlp": Architecture(_no_trunk, width=100, depth=2),
    "deep_fcn": Architecture(_no_trunk, width=64, depth=48, batch_norm=True),
    "cnn": Architecture(_convolutional_trunk, width=64, depth=1),
    "resnet": Architecture(_residual_trunk, width=64, depth=0),
}


def check(name: str, input_shape: Shape) -> Architecture:
    """The named architecture, if it can take inputs of this shape."""
    architecture = ZOO[checks.one_of("model", name, ZOO)]
    if architecture.trunk is not _no_trunk and len(input_shape) != 3:
        raise ValueError(
            f"The model {name!r} takes images (C, H, W), but the examples have shape "
            f"{tuple(input_shape)}. Choose 'mlp' or 'deep_fcn', or save the data as images."
        )
    return architecture


def build(
    name: str,
    input_shape: Shape,
    outputs: int | Shape,
    *,
    width: int | None = None,
    depth: int | None = None,
    init: str = "default",
    device: str | torch.device = "auto",
) -> nn.Sequential:
    """A freshly initialised model with `depth` dense hidden layers of `width` units.

    `outputs` is a number of classes, or a shape such as (classes, factors). `init` is "default"
    for PyTorch's own, or "he" for He-normal weights and zero biases.
    """
    architecture = check(name, input_shape)
    width = checks.whole("width", architecture.width if width is None else width)
    depth = checks.whole("depth", architecture.depth if depth is None else depth, least=0)
    layers, features = architecture.trunk(input_shape)
    layers["flatten"] = nn.Flatten()
    for i in range(1, depth + 1):
        layers[f"dense{i}"], features = nn.Linear(features, width), width
        if architecture.batch_norm:
            layers[f"norm{i}"] = nn.BatchNorm1d(width)
        layers[f"relu{i}"] = nn.ReLU()
    if isinstance(outputs, Sequence):
        layers["head"] = nn.Linear(features, math.prod(outputs))
        layers["unflatten"] = nn.Unflatten(1, tuple(outputs))
    else:
        layers["head"] = nn.Linear(features, checks.whole("outputs", outputs))
    model = nn.Sequential(OrderedDict(layers))
    if checks.one_of("init", init, ["default", "he"]) == "he":
        model.apply(_he_normal)
    # Drawn on the CPU, so that a seed gives the same weights on every device.
    target = resolve_device(device)
    return model if target.type == "cpu" else model.to(target)


def _he_normal(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        if module.bias is not None:
            nn.init.zeros_(module.bias)
