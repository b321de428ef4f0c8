"""Two tasks on sequences, one hard for an RNN and the other for a transformer."""

import torch
from torch import Tensor

from analysis import checks
from analysis.runtime import CPU, generator
from analysis.training import UNSCORED

COPY_TOKENS, _RECALL, _END = 13, 11, 12
PARITY_TOKENS, PARITY_PADDING = 3, 2


def copy_paste(n: int, shortest: int, longest: int, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    """L digits, a recall token, L zeros and an end token. The answer is the digits, then the end.

    Zero also pads, so as in the paper a digit 0 is never scored. Guessing scores
    (1 + L/10) / (1 + 9L/10).
    """
    lengths, digits = _draw(n, shortest, longest, 10, seed)
    place = torch.arange(2 * longest + 2, device=CPU)
    digits = torch.nn.functional.pad(digits.where(place[:longest] < lengths, 0), (0, longest + 2))
    end = _END * (place == 2 * lengths + 1)
    answers = digits.gather(1, (place - lengths - 1) % len(place)) + end
    return digits + _RECALL * (place == lengths) + end, answers.where(answers > 0, UNSCORED)


def parity(n: int, shortest: int, longest: int, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Bits, padded with PARITY_PADDING. The answer is 1 if the number of ones is odd."""
    lengths, bits = _draw(n, shortest, longest, 2, seed)
    real = torch.arange(longest, device=CPU) < lengths
    return bits.where(real, PARITY_PADDING), (bits * real).sum(1) % 2


def _draw(n: int, shortest: int, longest: int, symbols: int, seed: int) -> tuple[Tensor, Tensor]:
    checks.whole("longest", longest, least=checks.whole("shortest", shortest))
    source, n = generator(seed, "sequences"), checks.whole("n", n)
    lengths = torch.randint(shortest, longest + 1, (n, 1), generator=source, device=CPU)
    return lengths, torch.randint(symbols, (n, longest), generator=source, device=CPU)
