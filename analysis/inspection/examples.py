"""Examples from Python stay as they are, where `data.load` would rescale and renumber them."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.data import Data, Split

NAME = "your examples"

_MOST_NUMBERS = 2**29  # That are copied out of a Dataset or loader.
_MOST_STREAMED = 10_000  # Examples, where their number is not known.


def as_data(given: Any, model: nn.Module, like: Data | None = None) -> Data:
    x, y = probing.sample(given, _affordable(given, model), model=model)
    if y is None and like is None:
        raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
    embedding = probing.first_embedding(model)
    n_tokens = len(model.get_parameter(f"{embedding}.weight")) if embedding else 0
    inputs, padding = _one_input(x, model, like.padding if like else n_tokens)
    if like is not None:
        y = torch.full((len(inputs),), probing.UNSCORED, device="cpu") if y is None else y
        split = _split(inputs, y, like.targets)
        return replace(like, train=split, test=split, has_test_split=True)
    with probing.borrowed(model) as inner:
        some = probing.rows_of(probing.Batch(x, y), slice(64))
        output = probing.run(inner, some.inputs)
        task = probing.infer_task(inner, some.inputs, output, probing.placed(some.labels, inner))
    if task.kind not in ("classes", "regression") or output.ndim > 2:
        raise ValueError(f"It takes one class or real targets for each example, not {task.kind}.")
    targets, classes = None, []
    if task.kind == "regression":
        targets = [f"target {i}" for i in range(output[0].numel())]
    else:
        classes = [*map(str, range(task.logits(output).shape[1]))]
    words = [*map(str, range(n_tokens))] if n_tokens and not inputs.is_floating_point() else None
    split = _split(inputs, y, targets)
    return Data(NAME, classes, split, split, words, padding, targets=targets)


def n_unread(given: Any, data: Data, model: nn.Module) -> int:
    """How many of the examples did not fit into memory."""
    is_cut = len(data.test) == _affordable(given, model)
    return max(probing.known_size(given) - len(data.test), 0) if is_cut else 0


def _affordable(given: Any, model: nn.Module) -> int:
    if isinstance(given, Iterator) or not isinstance(given, Sized):
        return _MOST_STREAMED
    first = probing.sample(given, 1, model=model).inputs
    return max(1, _MOST_NUMBERS // sum(part.numel() for part in probing.tensors_in(first)))


def _one_input(x: Any, model: nn.Module, spare: int) -> tuple[Tensor, int]:
    """The inputs as one tensor, and the token that marks its padding, such as the `spare`."""
    if len(parts := probing.tensors_in(x)) == 1:
        padding = probing.padding.padding_token(model)
        takes_mask = "attention_mask" in probing.arguments(model)
        return parts[0], spare if padding is None or takes_mask else padding
    others = {*x} - {"input_ids", "attention_mask"} if isinstance(x, Mapping) else set()
    is_real = probing.real_positions(model, x)
    has_more = len(parts) - len(others) > 2 or any(x[name].any() for name in others)
    if is_real is None or has_more or "attention_mask" not in probing.arguments(model):
        raise ValueError(
            "Give a model of one input, which may be input_ids with their attention_mask."
        )
    tokens = x["input_ids"] if isinstance(x, Mapping) else parts[0]
    return tokens.where(is_real, spare), spare


def _split(x: Tensor, y: Tensor, targets: Any) -> Split:
    y = y.cpu().reshape(len(y), -1)
    if targets:
        return Split(x.cpu(), y.float().squeeze(1))
    return Split(x.cpu(), y[:, 0].long() if y.shape[1] == 1 else y.argmax(1))
