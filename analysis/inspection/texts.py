"""Give a model of texts its mask, its own padding and its token types."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import Tensor, nn

from analysis import probing
from analysis.data import Data
from analysis.models.building import Feed


def hook(model: Any, data: Data, tokenizer: Any, is_given: bool) -> bool:
    """Returns whether the model takes a mask. Tokens that are not `is_given` must be its own."""
    config, embedding = getattr(model, "config", None), probing.first_embedding(model)
    rows = len(model.get_parameter(f"{embedding}.weight")) if embedding else data.padding + 1
    are_our_words = (vocabulary := data.vocabulary or [])[:2] == ["<padding>", "<unknown>"]
    if are_our_words and not is_given and embedding and rows != len(vocabulary):
        raise ValueError(
            f"The model knows {rows:,} tokens, and the words of {data.name} make "
            f"{len(vocabulary):,}. Give its tokenizer, or the text_length that it was trained with."
        )
    vars(model)["padding_token"] = data.padding
    if "attention_mask" not in probing.arguments(model):
        return False
    if (filler := getattr(config, "pad_token_id", None)) is None:
        filler = data.padding if data.padding < rows else _ending_no_text(data)
        if config is not None:
            config.pad_token_id = filler  # A decoder finds the end of a text by it.
    model.register_forward_pre_hook(Feed(padding=data.padding, filler=filler), with_kwargs=True)
    encoded = tokenizer("a") if tokenizer else {}
    if any(types := encoded.get("token_type_ids", [])):
        special = {t: kind for t, kind in zip(encoded["input_ids"], types, strict=True) if kind}
        model.register_forward_pre_hook(_Types(special), with_kwargs=True)
    return True


def _ending_no_text(data: Data) -> int:
    ends = set()
    for x in (data.train.x, data.test.x):
        last = (x != data.padding).cumsum(1).argmax(1, keepdim=True)
        ends |= {*x.gather(1, last).flatten().tolist()}
    return next(token for token in count() if token not in ends)


@dataclass(frozen=True)
class _Types:
    """A forward pre-hook. In a single text, only special tokens can have a type other than 0."""

    special: dict[int, int]

    def __call__(self, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
        types = sum(kind * (args[0] == token) for token, kind in self.special.items())
        return args, {"token_type_ids": types} | kwargs
