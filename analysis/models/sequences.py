"""Models of token sequences, (example, position).

Each answers at every position, as (example, output, position), the layout that cross-entropy
takes. Given the `padding` token, it answers once for the whole sequence, as (example, output).
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from analysis import checks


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
        self.head = nn.Linear(width * (1 + bidirectional), outputs)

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
