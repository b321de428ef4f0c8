"""The networks of three published search spaces for CIFAR-10, each built from its code."""

import re

import torch
from torch import nn


def convolution(before, after, kernel, stride=1, dilation=1, groups=1):
    padding = dilation * (kernel // 2)
    return nn.Conv2d(before, after, kernel, stride, padding, dilation, groups, bias=False)


def normalised(before, after, *shape, **options):
    return nn.Sequential(convolution(before, after, *shape, **options), nn.BatchNorm2d(after))


def activated_first(*shape):
    return nn.Sequential(nn.ReLU(), normalised(*shape))


def head(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


class Sum(nn.ModuleList):
    def forward(self, x):
        return self[0](x) + self[1](x)


class Nodes(nn.Module):
    """Each node sums its edges, which are pairs of an earlier state's number and a layer."""

    def __init__(self, nodes):
        super().__init__()
        self.sources = [[source for source, _ in edges] for edges in nodes]
        self.layers = nn.ModuleList(nn.ModuleList(layer for _, layer in edges) for edges in nodes)

    def forward(self, states, stride=1):
        for sources, layers in zip(self.sources, self.layers, strict=True):
            terms = [layer(states[i]) for i, layer in zip(sources, layers, strict=True)]
            terms = terms or [0 * states[0][..., ::stride, ::stride]]
            states = [*states, sum(terms[1:], terms[0])]
        return states


class Cell201(Nodes):
    def __init__(self, code, width):
        operations = {
            "skip_connect": nn.Identity,
            "nor_conv_1x1": lambda: activated_first(width, width, 1),
            "nor_conv_3x3": lambda: activated_first(width, width, 3),
            "avg_pool_3x3": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        }
        nodes = [re.findall(r"(\w+)~(\d)", node) for node in code.split("+")]
        super().__init__(
            [[(int(i), operations[name]()) for name, i in node if name != "none"] for node in nodes]
        )

    def forward(self, x):
        return super().forward([x])[-1]


def nasbench201(code):
    """Dong and Yang 2020."""
    layers = [normalised(3, 16, 3)]
    for width in (16, 32, 64):
        layers += [Cell201(code, width) for _ in range(5)]
        if width < 64:
            wider = 2 * width
            branch = activated_first(width, wider, 3, 2), activated_first(wider, wider, 3)
            shortcut = nn.AvgPool2d(2), convolution(width, wider, 1)
            layers.append(Sum([nn.Sequential(*branch), nn.Sequential(*shortcut)]))
    return nn.Sequential(*layers, nn.BatchNorm2d(64), nn.ReLU(), *head(64))


def macro_block(digit, before, stride):
    after = before * stride
    if digit == "0":
        return normalised(before, after, 1, stride) if stride > 1 else nn.Identity()
    kernel, inner = (3, 3 * before) if digit == "1" else (5, 6 * before)
    block = nn.Sequential(
        *(normalised(before, inner, 1), nn.ReLU()),
        *(normalised(inner, inner, kernel, stride, groups=inner), nn.ReLU()),
        normalised(inner, after, 1),
    )
    return block if stride > 1 else Sum([block, nn.Identity()])


def macro(code):
    """Su et al. 2021."""
    layers, width = [normalised(3, 32, 3), nn.ReLU()], 32
    for digit, stride in zip(code, [2, 1, 2, 1, 1, 2, 1, 1], strict=True):
        layers.append(macro_block(digit, width, stride))
        width *= stride
    return nn.Sequential(*layers, normalised(width, 1280, 1), nn.ReLU(), *head(1280))


def darts_operation(name, width, stride):
    def separable(stride, dilation):
        spatial = convolution(width, width, int(name[-1]), stride, dilation, groups=width)
        return nn.Sequential(nn.ReLU(), spatial, normalised(width, width, 1))

    if name.startswith("sep_conv"):
        return nn.Sequential(separable(stride, 1), separable(1, 1))
    if name.startswith("dil_conv"):
        return separable(stride, 2)
    if name == "max_pool_3x3":
        return nn.MaxPool2d(3, stride, 1)
    if name == "avg_pool_3x3":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    return nn.Identity() if stride == 1 else activated_first(width, width, 1, stride)


class DartsCell(Nodes):
    """A reduction cell, whose two inputs are both the image."""

    def __init__(self, code, width):
        edges = [(name, int(i)) for name, i in re.findall(r"'(\w+)', (\d)", code)[8:]]
        super().__init__(
            [
                [
                    (i, darts_operation(name, width, stride=2 if i < 2 else 1))
                    for name, i in edges[first : first + 2]
                    if name != "none"
                ]
                for first in range(0, 8, 2)
            ]
        )
        self.entries = nn.ModuleList(activated_first(3, width, 1) for _ in range(2))

    def forward(self, x):
        return torch.cat(super().forward([entry(x) for entry in self.entries], 2)[2:], dim=1)


def darts(code, width=6):
    """A cell of Liu et al. 2019, alone and narrow, as Peng et al. 2024 score their table."""
    return nn.Sequential(DartsCell(code, width), *head(4 * width))


SPACES = {"nasbench201": nasbench201, "macro": macro, "darts": darts}
