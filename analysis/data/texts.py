"""Texts as token numbers: one long one for language modelling, or many short ones with labels."""

import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analysis import checks
from analysis.data.containers import Data, Request, Split, reserve
from analysis.data.labels import Labels
from analysis.files import read_text

BUILT_IN = "python-help"
TEST_SHARE = 0.1
PADDING, UNKNOWN = 0, 1

_LINES_AT_ONCE = 10_000
_SHORTER = "Give a shorter text."
_MOST_WORDS = 30_000
_STRAIGHT = str.maketrans("‘’“”–—", "''\"\"--")
_WORD = r"\w+|[^\w\s]"
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Token i is `vocabulary[i]`. `tokens_per_word`, of the test text, converts a perplexity."""

    vocabulary: list[str]
    train: Tensor
    test: Tensor
    tokens_per_word: float

    def windows(self, context: int) -> tuple[Split, Split]:
        """Both texts cut into runs of `context` tokens, each labelled with the token after it."""
        shortest = min(len(self.train), len(self.test))
        if shortest <= checks.whole("context", context):
            raise ValueError(
                f"A part of the text has only {shortest} tokens, too few for a context of "
                f"{context}. Give a longer text or lower context."
            )
        train, test = (text.unfold(0, context + 1, context) for text in (self.train, self.test))
        return Split(train[:, :-1], train[:, 1:]), Split(test[:, :-1], test[:, 1:])


def load_text(source: str | os.PathLike[str], *, tokens: str = "characters") -> Corpus:
    """Read a text file, or a folder with a training and a test file; see docs/your-data.md.

    `tokens` is "characters", or the path of a Hugging Face tokenizer.json.
    """
    texts = _texts(source)
    reserve(12 * sum(map(len, texts)), f"Encoding {source}", _SHORTER)
    if tokens == "characters":
        vocabulary = sorted(set().union(*texts))
        known = np.array([*map(ord, vocabulary)], np.uint32)
        codes = [known.searchsorted(np.frombuffer(t.encode("utf-32-le"), "<u4")) for t in texts]
    else:
        tokenizer = _tokenizer(tokens)
        vocabulary, codes = _vocabulary(tokenizer), [_pieces(tokenizer, text) for text in texts]
    train, test = map(torch.from_numpy, codes)
    return Corpus(vocabulary, train, test, len(test) / (len(texts[1].split()) or 1))


def next_tokens(request: Request, path: Path) -> Data:
    """Runs of `text_length` tokens, each with the token after it as its class."""
    if request.like:
        raise ValueError("a single text has no labelled examples to read `like` others.")
    corpus = load_text(path, tokens=request.tokens or "characters")
    reserve(corpus.train.nbytes + corpus.test.nbytes, f"Cutting {path} into runs", _SHORTER)
    train, test = (Split(runs.x + 1, runs.y[:, -1]) for runs in corpus.windows(request.text_length))
    vocabulary = ["<padding>", *corpus.vocabulary]
    return Data(request.name, corpus.vocabulary, train, test, vocabulary, has_test_split=False)


def _texts(source: str | os.PathLike[str]) -> tuple[str, str]:
    path = Path(source).expanduser()
    if source == BUILT_IN:
        from pydoc_data.topics import topics

        whole = "\n".join(topics.values())
    elif path.is_dir():
        return _read(_file_of(path, "train")), _read(_file_of(path, "test"))
    elif path.is_file():
        whole = _read(path)
    else:
        raise ValueError(f"There is no text at {path.absolute()}. Give a path, or {BUILT_IN!r}.")
    cut = round((1 - TEST_SHARE) * len(whole))
    return whole[:cut], whole[cut:]


def _file_of(folder: Path, split: str) -> Path:
    found = [p for p in folder.glob("[!.]*") if split in p.name.lower() and p.is_file()]
    if len(found) != 1:
        raise ValueError(
            f"{folder} has {len(found)} files with {split!r} in their name, and needs one, such as "
            f"wiki.{split}.tokens. Or give the path of a single text file."
        )
    return found[0]


def _read(path: Path) -> str:
    reserve(2.2 * path.stat().st_size, f"Reading {path}", _SHORTER)
    return read_text(path)


def labelled(request: Request, texts: Sequence[str], found: Labels) -> Data:
    """The first tokens of each, padded to one width."""
    terms, like = request.terms, request.like
    terms.length = terms.length or checks.whole("text_length", request.text_length)
    texts = [texts[row] for row in found.order]
    if request.tokens is None:
        rows = _as_words(request, texts, found.n_train)
        vocabulary, padding, side = terms.words, PADDING, "right"
    else:
        tokenizer = _tokenizer(request.tokens)
        rows = tokenizer(texts, truncation=True, max_length=terms.length)["input_ids"]
        vocabulary, side = _vocabulary(tokenizer), tokenizer.padding_side
        padding = like.padding if like else _padding(tokenizer, rows, len(vocabulary))
        if padding == len(vocabulary):
            vocabulary.append("<padding>")
        if any(padding in row for row in rows):
            raise ValueError(f"a text holds the padding token {vocabulary[padding]}. Remove it.")
    width = max(like.shape[0] if like else 0, *map(len, rows))
    x = np.full((len(rows), width), padding, np.int64)
    for slots, row in zip(x, rows, strict=True):
        start = width - len(row) if side == "left" else 0
        slots[start : start + len(row)] = row
    if n_full := sum(len(row) == terms.length for row in rows):
        request.note(f"Texts are cut to {terms.length} tokens, which {n_full:,} of them reach.")
    return found.with_inputs(x, vocabulary=vocabulary, padding=padding)


def words_of(text: str, word: str = _WORD) -> list[str]:
    return re.findall(word, unicodedata.normalize("NFKC", text).translate(_STRAIGHT).lower())


def _as_words(request: Request, texts: list[str], n_train: int) -> list[list[int]]:
    """The vocabulary is the words that training uses twice, commonest first."""
    terms, sample = request.terms, texts[:: 1 + len(texts) // 1000]
    terms.word = terms.word or _word(request, sample)
    sizes = [min(len(words_of(text, terms.word)), terms.length) for text in sample]
    n_bytes = len(texts) * (8 * max(sizes) + 10 * fmean(sizes) + 200)
    reserve(n_bytes, f"Encoding {len(texts):,} texts", "Keep fewer, or lower text_length.")
    rows: list[Any] = [[*map(sys.intern, words_of(t, terms.word)[: terms.length])] for t in texts]
    common = Counter(chain(*rows[:n_train])).most_common(_MOST_WORDS)
    terms.words = terms.words or ["<padding>", "<unknown>", *(w for w, n in common if n > 1)]
    numbers = {word: i for i, word in enumerate(terms.words)}
    for row in rows:  # In place, so that the texts are not held twice.
        row[:] = [numbers.get(word, UNKNOWN) for word in row]
    test = Counter(chain(*rows[n_train:]))
    if (share := test[UNKNOWN] / (test.total() or 1)) > 0.5:
        request.warn(f"{share:.0%} of the test tokens are unknown. Give a tokenizer as `tokens`.")
    return rows


def _word(request: Request, texts: Sequence[str]) -> str:
    """The pattern of a token. Where no spaces part the words, it is a character."""
    everything = "\n".join(texts)
    runs = re.findall(f"[{_UNSPACED}]+", everything)
    if sum(len(run) for run in runs if len(run) > 4) > sum(map(len, runs)) / 2:
        request.note("Scripts without spaces, such as Chinese, are read character by character.")
        return rf"[^\W{_UNSPACED}]+|\S"
    if not re.search(r"[^\w\n]", everything) and len({*texts}) > max(20, len(texts) / 2):
        request.note("The texts have no spaces, so they are read character by character.")
        return r"\S"
    return _WORD


def _tokenizer(given: Any) -> Any:
    """From a tokenizer.json or the folder of `save_pretrained`. A tokenizer stays as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    is_saved = file.name == "tokenizer.json" and file.with_name("tokenizer_config.json").is_file()
    if not (is_saved or file.is_file()):
        raise ValueError(f"tokens must name a tokenizer here, and there is no file {file}.")
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
    except ImportError:
        raise ValueError("A tokenizer needs one more package: pip install transformers") from None
    try:
        if is_saved:
            return AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False)
        return PreTrainedTokenizerFast(tokenizer_file=str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path} is no tokenizer ({error}). Give a tokenizer.json.") from None


def _vocabulary(tokenizer: Any) -> list[str]:
    spelling = {number: token for token, number in tokenizer.get_vocab().items()}
    return [spelling.get(number, "") for number in range(max(spelling) + 1)]


def _pieces(tokenizer: Any, text: str) -> np.ndarray:
    lines, parts = text.splitlines(keepends=True), []
    for start in range(0, len(lines), _LINES_AT_ONCE):
        some = lines[start : start + _LINES_AT_ONCE]
        rows = tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]
        parts.append(np.fromiter(chain(*rows), np.int64))
    return np.concatenate(parts)


def _padding(tokenizer: Any, rows: list[list[int]], new: int) -> int:
    """Its pad token, another special one, or a `new` one. No text may hold what makes the mask."""
    special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items()}
    named_so = [number for number, token in special.items() if "pad" in token.lower()]
    options = [tokenizer.pad_token_id, *named_so, tokenizer.eos_token_id, *special]
    used = {None, *chain(*rows)}
    return next((number for number in options if number not in used), new)
