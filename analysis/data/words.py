"""Labelled texts as rows of token numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from analysis import checks
from analysis.data import tokenizing
from analysis.data.labels import Labels
from analysis.data.request import Request, reserve
from analysis.data.splits import Data

PADDING, UNKNOWN = 0, 1

_MOST_WORDS = 30_000
_STRAIGHT = str.maketrans("‘’“”–—", "''\"\"--")
_WORD = r"\w+|[^\w\s]"
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


def words_of(text: str, word: str = _WORD) -> list[str]:
    return re.findall(word, unicodedata.normalize("NFKC", text).translate(_STRAIGHT).lower())


def labelled(request: Request, texts: Sequence[str], found: Labels) -> Data:
    """The first tokens of each."""
    terms, tokens = request.terms, request.tokens
    length = terms.length = terms.length or checks.whole("text_length", request.text_length)
    texts = [texts[row] for row in found.order]

    def padded(rows: list[list[int]], vocabulary: list[str], padding: int, side: str) -> Data:
        longest = max(map(len, rows))
        width = max(longest, request.like.shape[0]) if request.like else longest
        x = np.full((len(rows), width), padding, np.int64)
        for slots, row in zip(x, rows, strict=True):
            start = width - len(row) if side == "left" else 0
            slots[start : start + len(row)] = row
        if longest == length:
            full = sum(len(row) == length for row in rows)
            request.note(f"Texts are cut to {length} tokens, which {full:,} of them reach.")
        return found.with_inputs(request.name, x, vocabulary=vocabulary, padding=padding)

    if tokens is not None and not isinstance(tokens, list):
        return padded(*_encoded(request, texts, length))
    sample = texts[:: 1 + len(texts) // 1000]
    word = terms.word = terms.word or _word(request, sample)
    sizes = [min(len(words_of(entry, word)), length) for entry in sample]
    n_bytes = len(texts) * (16 * max(sizes) + 9 * fmean(sizes) + 100)
    reserve(n_bytes, f"Encoding {len(texts):,} texts", "Keep fewer, or lower text_length.")
    numbers = {w: i for i, w in enumerate(tokens or ["<padding>", "<unknown>"])}
    rows = [
        [numbers.get(w, UNKNOWN) if tokens else numbers.setdefault(w, len(numbers)) for w in words]
        for words in (words_of(entry, word)[:length] for entry in texts)
    ]
    data = padded(rows, tokens or [*numbers], PADDING, "right")
    data = data if tokens else _with_common_words(data, [*numbers])
    if (share := (data.test.x == UNKNOWN).sum() / (data.test.x != PADDING).sum()) > 0.5:
        request.warn(f"{share:.0%} of the test tokens are unknown. Give a tokenizer as `tokens`.")
    return data


def _encoded(
    request: Request, texts: Sequence[str], length: int
) -> tuple[list[list[int]], list[str], int, str]:
    """The tokenizer's rows and vocabulary, and the token and the side for padding."""
    tokenizer, like = tokenizing.tokenizer_of(request.tokens), request.like
    rows = tokenizer([*texts], truncation=True, max_length=length)["input_ids"]
    vocabulary = tokenizing.vocabulary_of(tokenizer)
    padding = like.padding if like else tokenizing.padding_for(tokenizer, rows)
    if padding is None or padding == len(vocabulary):
        return rows, [*vocabulary, "<padding>"], len(vocabulary), tokenizer.padding_side
    if any(padding in row for row in rows):
        raise ValueError(f"a text holds {vocabulary[padding]}, which is the padding. Remove it.")
    return rows, vocabulary, padding, tokenizer.padding_side


def _word(request: Request, texts: Sequence[str]) -> str:
    """The pattern of a token. Where no spaces part the words, it is a character."""
    runs = re.findall(f"[{_UNSPACED}]+", everything := "\n".join(texts))
    if sum(len(run) for run in runs if len(run) > 4) > sum(map(len, runs)) / 2:
        request.note("Scripts without spaces, such as Chinese, are read character by character.")
        return rf"[^\W{_UNSPACED}]+|\S"
    are_codes = not re.search(r"[^\w\n]", everything) and len({*texts}) > max(20, len(texts) / 2)
    if are_codes:
        request.note("The texts have no spaces, so they are read character by character.")
    return r"\S" if are_codes else _WORD


def _with_common_words(data: Data, spelling: list[str]) -> Data:
    """Only the words that the training texts use twice, commonest first."""
    counts = Counter(n for row in data.train.x.numpy() for n in row[row > UNKNOWN].tolist())
    kept = [PADDING, UNKNOWN, *(n for n, count in counts.most_common(_MOST_WORDS) if count > 1)]
    renumbered = data.train.x.new_full((len(spelling),), UNKNOWN)
    renumbered[kept] = renumbered.new_tensor(range(len(kept)))
    return replace(data.transformed(renumbered.take), vocabulary=[spelling[n] for n in kept])
