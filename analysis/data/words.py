"""Labelled texts as rows of word numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analysis import checks
from analysis.data.arrays import from_arrays
from analysis.data.splits import Data

PADDING, UNKNOWN = 0, 1

_MOST_WORDS = 30_000
_STRAIGHT = str.maketrans("‘’“”–—", "''\"\"--")


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).translate(_STRAIGHT).lower()
    return re.findall(r"\w+|[^\w\s]", plain)


def from_texts(name: str, texts: Sequence[str], labels: Sequence[np.ndarray], length: int) -> Data:
    """The first `length` words of each. The vocabulary is what the training texts use twice."""
    cut = [words_of(text)[: checks.whole("text_length", length)] for text in texts]
    numbers = {
        word: i for i, word in enumerate(dict.fromkeys(w for words in cut for w in words), 1)
    }
    rows = np.zeros((len(cut), max(map(len, cut))), np.int64)
    for row, words in zip(rows, cut, strict=True):
        row[: len(words)] = [numbers[word] for word in words]
    data = from_arrays(name, [rows], [[column] for column in labels], tokens=True)

    counts = Counter(data.train.x[data.train.x > 0].tolist())
    common = [number for number, count in counts.most_common(_MOST_WORDS) if count > 1]
    renumbered = data.train.x.new_full((len(numbers) + 1,), UNKNOWN)
    renumbered[[0, *common]] = renumbered.new_tensor([PADDING, *range(2, len(common) + 2)])
    spelling = ["", *numbers]
    vocabulary = ["<padding>", "<unknown>", *(spelling[number] for number in common)]
    return replace(data.transformed(lambda x: renumbered[x]), vocabulary=vocabulary)
