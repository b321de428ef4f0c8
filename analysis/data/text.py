"""A text as one long sequence of tokens, for language modelling."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from analysis import checks
from analysis.data.request import reserve
from analysis.data.splits import Data, Split
from analysis.data.tokenizing import tokenizer_of, vocabulary_of
from analysis.files import read_text

BUILT_IN = "python-help"
TEST_SHARE = 0.1

_LINES_AT_ONCE = 10_000
_SHORTER = "Give a shorter text."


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
    train, test = _texts(source)
    reserve(12 * (len(train) + len(test)), f"Encoding {source}", _SHORTER)
    vocabulary, (train_tokens, test_tokens) = (
        _characters([train, test]) if tokens == "characters" else _pieces([train, test], tokens)
    )
    return Corpus(
        vocabulary, train_tokens, test_tokens, len(test_tokens) / (len(test.split()) or 1)
    )


def next_tokens(path: Path, context: int, tokens: Any) -> Data:
    """Runs of `context` tokens, each with the token after it as its class."""
    corpus = load_text(path, tokens=tokens or "characters")
    reserve(corpus.train.nbytes + corpus.test.nbytes, f"Cutting {path} into runs", _SHORTER)
    train, test = (Split(part.x + 1, part.y[:, -1]) for part in corpus.windows(context))
    return Data(str(path), corpus.vocabulary, train, test, ["<padding>", *corpus.vocabulary])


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


def _characters(texts: Sequence[str]) -> tuple[list[str], list[Tensor]]:
    vocabulary = sorted(set().union(*texts))
    known = np.array([*map(ord, vocabulary)], np.uint32)
    codes = (np.frombuffer(text.encode("utf-32-le"), "<u4") for text in texts)
    return vocabulary, [torch.from_numpy(np.searchsorted(known, part)) for part in codes]


def _pieces(texts: Sequence[str], tokens: str) -> tuple[list[str], list[Tensor]]:
    tokenizer = tokenizer_of(tokens)

    def encode(lines: list[str]) -> Tensor:
        parts = []
        for start in range(0, len(lines), _LINES_AT_ONCE):
            some = lines[start : start + _LINES_AT_ONCE]
            rows = tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]
            parts.append(np.array([token for row in rows for token in row], np.int64))
        return torch.from_numpy(np.concatenate(parts))

    return vocabulary_of(tokenizer), [encode(text.splitlines(keepends=True)) for text in texts]
