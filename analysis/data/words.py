"""Labelled texts as rows of token numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from analysis import checks
from analysis.data import text
from analysis.data.arrays import from_arrays
from analysis.data.splits import Data

PADDING, UNKNOWN = 0, 1

_MOST_WORDS = 30_000
_STRAIGHT = str.maketrans("‘’“”–—", "''\"\"--")


@dataclass(frozen=True)
class Reading:
    """`tokens` is None for words, a vocabulary of words to reuse, or a tokenizer.json."""

    length: int
    tokens: Any = None


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).translate(_STRAIGHT).lower()
    return re.findall(r"\w+|[^\w\s]", plain)


def from_texts(
    name: str,
    texts: Sequence[Sequence[str]],
    labels: Sequence[Sequence[np.ndarray]],
    reading: Reading,
) -> Data:
    """The first tokens of each. As in `from_arrays`, `texts` is [train, test] or [all]."""
    length, everything = checks.whole("text_length", reading.length), [*chain(*texts)]

    def labelled(rows: Sequence[Sequence[int]], vocabulary: list[str], padding: int) -> Data:
        x = np.full((len(rows), max(map(len, rows))), padding, np.int64)
        for slots, row in zip(x, rows, strict=True):
            slots[: len(row)] = row
        parts = np.split(x, [len(texts[0])])[: len(texts)]
        data = from_arrays(name, parts, labels, tokens=True)
        return replace(data, vocabulary=vocabulary, padding=padding)

    if reading.tokens is not None and not isinstance(reading.tokens, list):
        return labelled(*text.encoded_texts(everything, reading.tokens, length))
    cut = [words_of(entry)[:length] for entry in everything]
    spelling = reading.tokens or ["<padding>", "<unknown>", *dict.fromkeys(chain(*cut))]
    numbers = {word: i for i, word in enumerate(spelling)}
    data = labelled([[numbers.get(w, UNKNOWN) for w in words] for words in cut], spelling, PADDING)
    return data if reading.tokens else _with_common_words(data, spelling)


def _with_common_words(data: Data, spelling: list[str]) -> Data:
    """Only the words that the training texts use twice, commonest first."""
    counts = Counter(data.train.x[data.train.x > UNKNOWN].tolist())
    kept = [PADDING, UNKNOWN, *(n for n, count in counts.most_common(_MOST_WORDS) if count > 1)]
    renumbered = data.train.x.new_full((len(spelling),), UNKNOWN)
    renumbered[kept] = renumbered.new_tensor(range(len(kept)))
    return replace(data.transformed(renumbered.take), vocabulary=[spelling[n] for n in kept])
