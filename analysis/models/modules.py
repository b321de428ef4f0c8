"""The zoo's own modules: blocks for images, and readers of token sequences.

A reader takes (example, position) and answers at every position, as (example, output, position),
the layout that cross-entropy takes. Given the `padding` token, it answers once for the whole
sequence, as (example, output).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from analysis import checks

ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "gelu": nn.GELU, "silu": nn.SiLU}
POOLS: dict[str, tuple[Callable[..., nn.Module], Callable[..., nn.Module]]] = {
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

    def __init__(
        self, before: int, after: int, stride: int, style: Style, shortcut: bool = True
    ) -> None:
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


class Stretches(nn.Module):
    """Torch's adaptive pooling over time, which MPS gets right only for lengths that divide."""

    def __init__(self, count: int, pooling: str) -> None:
        super().__init__()
        self.count, self.pooling = count, pooling

    def forward(self, x: Tensor) -> Tensor:
        pool: Callable[..., Tensor] = torch.amax if self.pooling == "max" else torch.mean
        edges = pairwise(i * x.shape[-1] / self.count for i in range(self.count + 1))
        return torch.cat([pool(x[..., int(a) : math.ceil(b)], -1, True) for a, b in edges], -1)


class MeanEmbedding(nn.EmbeddingBag):
    """The mean over a text's real tokens, without the kernel that MPS lacks in torch 2.9."""

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        assert self.padding_idx is not None
        real = (tokens != self.padding_idx).to(self.weight.dtype)[:, None]
        total = real @ nn.functional.embedding(tokens, self.weight)  # (example, 1, width)
        return total[:, 0] / real.sum(2).clamp_min(1)


class Recurrent(nn.Module):
    """Stacked RNNs, "tanh" or "relu". A whole sequence is answered from its last real position."""

    def __init__(
        self,
        vocabulary: int,
        outputs: int,
        *,
        width: int = 64,
        depth: int = 2,
        embedding: int | None = None,
        activation: str = "tanh",
        padding: int | None = None,
    ) -> None:
        super().__init__()
        sizes = [embedding or width] + [checks.whole("width", width)] * checks.whole("depth", depth)
        self.padding = self.padding_token = padding
        self.embedding = nn.Embedding(vocabulary, sizes[0])
        self.rnn = nn.ModuleList(
            nn.RNN(size, width, nonlinearity=activation, batch_first=True) for size in sizes[:-1]
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens)
        for layer in self.rnn:
            # From zero. Starting from the final state of the layer below would reveal the future.
            states = layer(states)[0]
        if self.padding is None:
            return self.head(states).mT
        last = (tokens != self.padding).cumsum(1).argmax(1)
        return self.head(states.take_along_dim(last[:, None, None], dim=1)[:, 0])


class LSTM(nn.Module):
    """Stacked LSTMs. A whole sequence is answered from the mean over its real positions."""

    def __init__(
        self,
        vocabulary: int,
        outputs: int,
        *,
        width: int = 32,
        depth: int = 1,
        bidirectional: bool = False,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        self.padding = self.padding_token = padding
        self.embedding = nn.Embedding(vocabulary, checks.whole("width", width))
        layers = checks.whole("depth", depth)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(2 * width if bidirectional else width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens)
        # An estimate's meta tensors have no lengths to pack by.
        if self.padding is None or not self.lstm.bidirectional or tokens.is_meta:
            return _answer(self.head, self.lstm(states)[0], tokens, self.padding)
        # Packed, or the backward reading would start in the padding.
        lengths = (tokens != self.padding).sum(1).clamp_min(1).cpu()
        packed = pack_padded_sequence(states, lengths, batch_first=True, enforce_sorted=False)
        states = pad_packed_sequence(self.lstm(packed)[0], True, total_length=tokens.shape[1])[0]
        return _answer(self.head, states, tokens, self.padding)


class Transformer(nn.Module):
    """Post-norm encoder layers on sinusoidal positions. A whole sequence is answered from its mean.

    With `shared`, one layer is applied `depth` times. With `causal`, none sees later positions.
    """

    def __init__(
        self,
        vocabulary: int,
        outputs: int,
        *,
        width: int = 32,
        depth: int = 2,
        heads: int = 4,
        feedforward: int | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        shared: bool = False,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        if checks.whole("width", width) % (2 * checks.whole("heads", heads)):
            raise ValueError(f"With {heads} heads, width must be a multiple of {2 * heads}.")
        self.depth, self.causal = checks.whole("depth", depth), causal
        self.padding = self.padding_token = padding
        self.embedding = nn.Embedding(vocabulary, width)
        self.block = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, feedforward or 2 * width, dropout, batch_first=True
            )
            for _ in range(1 if shared else depth)
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens)
        states = states + _sinusoids(states)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        future = places > places[:, None] if self.causal else None
        padded = None if self.padding is None else tokens == self.padding
        for i in range(self.depth):
            states = self.block[i % len(self.block)](states, future, padded, is_causal=self.causal)
        return _answer(self.head, states, tokens, self.padding)


def _answer(head: nn.Module, states: Tensor, tokens: Tensor, padding: int | None) -> Tensor:
    if padding is None:
        return head(states).mT
    real = (tokens != padding)[..., None]
    return head((states * real).sum(1) / real.sum(1))


def _sinusoids(states: Tensor) -> Tensor:
    _, length, width = states.shape
    rates = 10_000 ** -(torch.arange(0, width, 2, device=states.device) / width)
    angles = torch.arange(length, device=states.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).to(states.dtype)
