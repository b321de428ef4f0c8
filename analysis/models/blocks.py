"""The parts that the zoo's models are made of."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "gelu": nn.GELU, "silu": nn.SiLU}
POOLS: dict[str, tuple[Any, Any]] = {
    "average": (nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    "max": (nn.MaxPool2d, nn.AdaptiveMaxPool2d),
}


@dataclass(frozen=True)
class Style:
    """The choices that run through a whole model."""

    normalised: bool = True
    pooling: str = "average"
    activation: str = "relu"

    def norm(self, kind: type[nn.Module], size: int) -> nn.Module:
        return kind(size) if self.normalised else nn.Identity()

    def activate(self) -> nn.Module:
        return ACTIVATIONS[self.activation]()

    def halve(self) -> nn.Module:
        return POOLS[self.pooling][0](2, ceil_mode=True)

    def pool_all(self) -> nn.Module:
        return POOLS[self.pooling][1](1)


_USUAL = Style()


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int, style: Style = _USUAL) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.norm1 = style.norm(nn.BatchNorm2d, after)
        self.act1 = style.activate()
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.norm2 = style.norm(nn.BatchNorm2d, after)
        self.skip = _shortcut(before, after, stride, style)
        self.act2 = style.activate()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.act1(self.norm1(self.conv1(x)))))
        return self.act2(branch + self.skip(x))


class Bottleneck(nn.Module):
    """ResNet-50's block, which works in a quarter of its channels."""

    def __init__(self, before: int, after: int, stride: int, style: Style, shortcut: bool) -> None:
        super().__init__()
        inner = after // 4
        self.conv1 = nn.Conv2d(before, inner, 1, bias=False)
        self.norm1 = style.norm(nn.BatchNorm2d, inner)
        self.act1 = style.activate()
        self.conv2 = nn.Conv2d(inner, inner, 3, stride, padding=1, bias=False)
        self.norm2 = style.norm(nn.BatchNorm2d, inner)
        self.act2 = style.activate()
        self.conv3 = nn.Conv2d(inner, after, 1, bias=False)
        self.norm3 = style.norm(nn.BatchNorm2d, after)
        self.skip = _shortcut(before, after, stride, style) if shortcut else None
        self.act3 = style.activate()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.act1(self.norm1(self.conv1(x)))
        branch = self.norm3(self.conv3(self.act2(self.norm2(self.conv2(branch)))))
        return self.act3(branch if self.skip is None else branch + self.skip(x))


def _shortcut(before: int, after: int, stride: int, style: Style) -> nn.Module:
    if stride == 1 and before == after:
        return nn.Identity()
    projection = nn.Conv2d(before, after, 1, stride, bias=False)
    return nn.Sequential(projection, style.norm(nn.BatchNorm2d, after))


class PreActivationBlock(nn.Module):
    """A residual block whose sum is left linear (He et al. 2016)."""

    def __init__(self, before: int, after: int, stride: int, style: Style = _USUAL) -> None:
        super().__init__()
        self.norm1 = style.norm(nn.BatchNorm2d, before)
        self.act1 = style.activate()
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.norm2 = style.norm(nn.BatchNorm2d, after)
        self.act2 = style.activate()
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        reshapes = stride != 1 or before != after
        self.projection = nn.Conv2d(before, after, 1, stride, bias=False) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.act1(self.norm1(x))
        skip = x if self.projection is None else self.projection(active)
        return skip + self.conv2(self.act2(self.norm2(self.conv1(active))))


class Tokens(nn.Module):
    """Turns a map of patches into a class token and a token per patch, with learned positions."""

    def __init__(self, n_patches: int, width: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, n_patches + 1, width))

    def forward(self, patches: Tensor) -> Tensor:
        first = self.class_token.expand(len(patches), -1, -1)
        return torch.cat([first, patches.flatten(2).mT], dim=1) + self.positions


class AttentionBlock(nn.Module):
    """Pre-norm. Torch's own encoder layer cannot do without its normalisation."""

    def __init__(self, width: int, heads: int, style: Style) -> None:
        super().__init__()
        self.norm1 = style.norm(nn.LayerNorm, width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm2 = style.norm(nn.LayerNorm, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), style.activate(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class FirstToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]
