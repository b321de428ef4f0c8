"""Texts as a Hugging Face tokenizer encodes them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def tokenizer_of(given: Any) -> Any:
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


def vocabulary_of(tokenizer: Any) -> list[str]:
    spelling = {number: token for token, number in tokenizer.get_vocab().items()}
    return [spelling.get(number, "") for number in range(max(spelling) + 1)]


def padding_for(tokenizer: Any, rows: Sequence[Sequence[int]]) -> int | None:
    """Its pad token, or else another special one. It makes the mask, so no text may hold it."""
    special = {n: token.content for n, token in tokenizer.added_tokens_decoder.items()}
    named_so = [number for number, token in special.items() if "pad" in token.lower()]
    used = {None}.union(*rows)
    options = [tokenizer.pad_token_id, *named_so, tokenizer.eos_token_id]
    return next((number for number in [*options, *special] if number not in used), None)
