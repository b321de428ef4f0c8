"""Which positions of sequences are padding, in a batch and in what a layer puts out for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis.probing.model import (
    ARRAYS,
    EMBEDDINGS,
    LENGTHS,
    MASKS,
    MOVED,
    PADDED,
    REAL,
    UNSCORED,
    Batch,
    arguments,
    as_tensor,
    mapped,
    take,
    tensors_in,
)

Record = Callable[[Any], Mapping[str, Tensor]]

# What Hugging Face's decoders take, which has a length of its own.
DECODED = ("decoder_input_ids", "decoder_attention_mask")


def real_positions(model: nn.Module | None, inputs: Any) -> Tensor | None:
    """(example, position): false at the padding. None if nothing tells of any.

    That is a mask or lengths among the inputs, or else the model's `padding_token`. A decoder's
    own mask goes along as the attribute `decoded`, for `Positions`.
    """
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return None
    named: list[tuple[str, Tensor]] = []
    _by_name(lambda *entry: named.append(entry), model, inputs)
    others = [x for name, x in named if name not in (*MASKS, *DECODED, MOVED)]
    if (sequence := next(filter(is_sequence, others), None)) is None:
        return None
    real = _marked(model, named, sequence)
    if (decoded := dict(named).get("decoder_attention_mask")) is not None:
        real = sequence.new_ones(sequence.shape[:2], dtype=torch.bool) if real is None else real
        vars(real)["decoded"] = decoded != 0
    return real


def _marked(
    model: nn.Module | None, named: list[tuple[str, Tensor]], sequence: Tensor
) -> Tensor | None:
    for name, x in named:
        if name in REAL + PADDED and x.shape == sequence.shape[:2]:
            is_inverted = name in PADDED or (name == "mask" and _marks_padding(x != 0, sequence))
            return (x == 0) if is_inverted else (x != 0)
        if name in LENGTHS and x.shape == sequence.shape[:1]:
            places = torch.arange(sequence.shape[1], device=sequence.device)
            return places < x.to(sequence.device)[:, None]
    if model is None or sequence.ndim != 2 or (token := padding_token(model)) is None:
        return None
    # Without a mask, a language model's end token is text, even if it also serves as padding.
    is_text = token in special_tokens(model, "eos_token_id") and is_causal(model)
    return None if is_text and "padding_token" not in vars(model) else sequence != token


def _marks_padding(mask: Tensor, sequence: Tensor) -> bool:
    """A plain `mask` is used both ways. Padding is the side that holds one value throughout."""
    marked, others = sequence[mask], sequence[~mask]
    return bool((marked == marked[:1]).all() and (others != others[:1]).any())


def padding_token(model: nn.Module) -> int | None:
    """The model's attribute of that name, or its config's, or its embedding's `padding_idx`."""
    for module in model.modules():
        if (token := vars(module).get("padding_token")) is not None:
            return token
        if (token := getattr(vars(module).get("config"), "pad_token_id", None)) is not None:
            return token
        if isinstance(module, EMBEDDINGS):
            return module.padding_idx
    return None


def special_tokens(model: nn.Module, role: str) -> list[int]:
    """Those that a Hugging Face config names, as under `eos_token_id`."""
    for module in model.modules():
        if (stated := getattr(vars(module).get("config"), role, None)) is not None:
            return list(stated) if isinstance(stated, Sequence) else [stated]
    return []


def is_causal(model: nn.Module) -> bool:
    """Whether it is, or holds, a Hugging Face model that predicts the next token."""
    return any(
        module.can_generate() and not module.config.is_encoder_decoder  # type: ignore[operator, union-attr]
        for module in model.modules()
        if hasattr(type(module), "can_generate")
    )


def is_sequence(x: Tensor) -> bool:
    """Tokens (example, position), or vectors (example, position, unit)."""
    return x.ndim == 3 or (x.ndim == 2 and not x.is_floating_point())


def is_mask(x: Tensor) -> bool:
    """Zeros and ones, which change at most once along each row."""
    return x.ndim == 2 and bool(
        ((x == 0) | (x == 1)).all() and ((x[:, 1:] != x[:, :-1]).sum(1) <= 1).all()
    )


def cut(model: nn.Module, inputs: Any, size: int, kept: list[int], *, decoded: bool = False) -> Any:
    """The inputs, whose sequences have this size, at the kept positions only.

    With `decoded`, that is done to the decoder's inputs and to no others.
    """

    def part(name: str, x: Tensor) -> Tensor:
        if decoded:
            return x[:, kept] if name in DECODED else x
        if name in LENGTHS:
            return x.clamp(max=len(kept))
        is_along = name not in DECODED and (is_sequence(x) or name in REAL + PADDED)
        return x[:, kept] if is_along and x.shape[1:2] == (size,) else x

    return _by_name(part, model, inputs)


def can_join(a: Batch, b: Batch, model: nn.Module | None) -> bool:
    are_alike = [x.shape[1:] for x in tensors_in(a)] == [x.shape[1:] for x in tensors_in(b)]
    return are_alike or real_positions(model, a.inputs) is not None


def joined(batches: Sequence[Batch], model: nn.Module | None = None) -> Batch:
    """As one batch. Sequences whose padding is known are first padded to one length."""

    def join(first: Tensor, name: str | None, *others: Any) -> Tensor:
        parts = [first, *map(as_tensor, others)]
        if any(x.shape[1:] != first.shape[1:] for x in parts):
            masks = [real_positions(model, batch.inputs) for batch in batches]
            parts = _padded(name, parts, [real for real in masks if real is not None], model)
        return torch.cat(parts) if first.ndim else first

    inputs, labels = batches[0]
    names = _by_name(lambda name, _: name, model, inputs), mapped(lambda _: None, labels)
    return Batch(*mapped(join, batches[0], names, *batches[1:]))


def _padded(
    name: str | None, parts: list[Tensor], masks: list[Tensor], model: nn.Module | None
) -> list[Tensor]:
    """One input of several batches, or without a name their labels, padded to one length."""
    is_decoded = name in (None, *DECODED) and any(hasattr(real, "decoded") for real in masks)
    is_along = [x.shape[:2] for x in parts] == [real.shape for real in masks]
    if not (is_along or is_decoded) or len({x.shape[2:] for x in parts}) > 1:
        raise ValueError(
            "The examples differ in shape. Resize them to one, or give an attention_mask."
        )
    if name is None:
        filler: float = 0 if parts[0].is_floating_point() else UNSCORED
    else:
        filler = 0 if is_decoded or parts[0].ndim > 2 else _filler(name, parts, masks, model)
    on_left = not is_decoded and not all(real[:, 0].all() for real in masks)
    longest, padded = max(x.shape[1] for x in parts), []
    for x in parts:
        sides = (longest - x.shape[1], 0) if on_left else (0, longest - x.shape[1])
        padded.append(pad(x, (0, 0) * (x.ndim - 2) + sides, value=filler))
    return padded


def _filler(name: str, parts: list[Tensor], masks: list[Tensor], model: nn.Module | None) -> float:
    """What this input already holds at its padding, since a model may look for that token."""
    for x, real in zip(parts, masks, strict=True):
        if not real.all():
            return x[~real][0].item()
    if name in REAL + PADDED:
        return not parts[0].any()
    is_text = name not in ("token_type_ids", "position_ids")
    return (padding_token(model) or 0) if is_text and model is not None else 0


def _by_name(
    function: Callable[[str, Tensor], Any], model: Any, inputs: Any, name: str = ""
) -> Any:
    """Like `mapped`, but the function also gets the name under which `forward` takes the tensor."""
    if isinstance(inputs, ARRAYS):
        return function(name, as_tensor(inputs))
    if isinstance(inputs, Mapping):
        inner = model.model if MOVED in inputs and model is not None else model
        return {key: _by_name(function, inner, inputs[key], key) for key in inputs}
    if isinstance(inputs, tuple | list):
        names = [*(() if model is None else arguments(model)), *[""] * len(inputs)]
        return tuple(_by_name(function, None, x, n) for x, n in zip(inputs, names, strict=False))
    return inputs


class Stretch(NamedTuple):
    """An axis of positions. A sequence of `length` gives `size`, and each `stride` `gain` more."""

    length: int
    size: int
    stride: int = 1
    gain: int = 1
    is_decoded: bool = False

    def at(self, length: Any) -> Any:
        return self.size + self.gain * ((length - self.length) // self.stride)

    def mask(self, real: Tensor) -> Tensor:
        return vars(real)["decoded"] if self.is_decoded else real


class Positions:
    """`record` runs the model, and gives tensors that each have the examples on the first axis.

    Sizes alone mislead when a sequence is as long as a layer is wide, so this runs one example at
    several lengths, and sees how the axes shrink. A model of fixed length is judged by its sizes.
    """

    def __init__(self, record: Record, model: nn.Module, inputs: Any, real: Tensor) -> None:
        self._record, self._model = record, model
        self.axes: dict[str, dict[int, Stretch]] = {}  # By label, with axes counted from the end.
        self._unclear: set[str] = set()
        if not self._follow(inputs, real, decoded=False):
            for label, x in record(take(inputs, [0, -1])).items():
                self._judge_by_size(label, x, real.shape[1])
        if (decoded := getattr(real, "decoded", None)) is not None:
            self._follow(inputs, decoded, decoded=True)

    def real_entries(self, label: str, x: Tensor, real: Tensor) -> Tensor | None:
        """A mask that broadcasts against x, or None if the layer has no positions."""
        if label in self._unclear and not real.all():
            raise _untold(label)
        found = None
        for axis, stretch in self.axes.get(label, {}).items():
            along = stretch.mask(real).to(x.device)
            if (stretch.stride, stretch.gain) != (1, 1) or stretch.size != stretch.length:
                start = along.byte().argmax(1, keepdim=True)
                is_cropped = stretch.stride == stretch.gain and stretch.size < stretch.length
                if not is_cropped and start.any():  # Padding on the left shifts the windows.
                    raise _untold(label)
                places = torch.arange(x.shape[axis], device=x.device) - start
                along = (places >= 0) & (places < stretch.at(along.sum(1, keepdim=True)))
            shape = [len(x), *[1] * (x.ndim - 1)]
            shape[axis] = x.shape[axis]
            along = along[:, : x.shape[axis]].reshape(shape)
            found = along if found is None else found & along
        return found

    def blanked(self, label: str, x: Tensor, real: Tensor) -> Tensor:
        """As rows, with NaN at the padding for `filled`. Any NaN of its own becomes infinite."""
        for axis, stretch in self.axes.get(label, {}).items():
            missing = stretch.at(stretch.mask(real).shape[1]) - x.shape[axis]
            if missing > 0:  # A packed sequence.
                x = pad(x, (0, 0) * (-1 - axis) + (0, missing))
        x = x.nan_to_num(torch.inf, torch.inf, -torch.inf) if x.is_floating_point() else x.float()
        if (entries := self.real_entries(label, x, real)) is not None:
            x = x.where(entries, torch.nan)
        return x.reshape(len(x), -1)

    def _follow(self, inputs: Any, real: Tensor, *, decoded: bool) -> bool:
        """Note the axes that shrink with the longest example. False if it cannot be shortened."""
        row = int(real.sum(1).argmax())
        two = take(inputs, [row, row])
        places = real[row].nonzero()[:, 0].tolist() or [0]
        length = places[-1] + 1 - places[0]
        shapes: dict[int, dict[str, torch.Size]] = {}

        def runs_at(n: int) -> bool:
            kept = [*range(places[0], places[0] + n - 1), places[-1]]  # BART needs its end token.
            with suppress(Exception):  # Models refuse a length in many ways.
                seen = self._record(cut(self._model, two, real.shape[1], kept, decoded=decoded))
                shapes[n] = {label: x.shape for label, x in seen.items()}
            return n in shapes

        shorter = [n for n in (length // 2, length - 4, length - 1) if n > 0]
        if not runs_at(length) or not any(map(runs_at, shorter)):
            return False
        short = min(shapes)
        for label, shape in shapes[length].items():
            for axis in range(1 - len(shape), 0):
                change = shape[axis] - shapes[short].get(label, shape)[axis]
                stretch: Stretch | None = Stretch(length, shape[axis])
                if change and change != length - short:
                    tried = (n for n in range(length, 0, -1) if n in shapes or runs_at(n))
                    stretch = _strided((n, shapes[n][label][axis]) for n in tried)
                if stretch is None:
                    self._unclear.add(label)
                elif change:
                    self.axes.setdefault(label, {})[axis] = stretch._replace(is_decoded=decoded)
        return True

    def _judge_by_size(self, label: str, x: Tensor, size: int) -> None:
        axes = [axis for axis in range(1 - x.ndim, 0) if x.shape[axis] == size]
        if axes and x.squeeze(1).ndim > 2:
            self.axes[label] = {axes[0]: Stretch(size, size)}
            if len(axes) > 1:
                self._unclear.add(label)


def _strided(falling: Iterable[tuple[int, int]]) -> Stretch | None:
    """From an axis's size at ever shorter lengths, if those fall in even steps."""
    sizes: dict[int, int] = {}
    shortest: dict[int, int] = {}  # The shortest length that gives each size.
    for length, size in falling:
        sizes[length], shortest[size] = size, length
        if len(shortest) > 3:
            break
    (size, length), (smaller, shorter), *_ = shortest.items()
    found = Stretch(length, size, length - shorter, size - smaller)
    return found if all(found.at(n) == sizes[n] for n in sizes) else None


def _untold(label: str) -> ValueError:
    return ValueError(
        f"It cannot be told which entries of layer {label!r} are padding. Give sequences without "
        "padding, or pad on the right and to another length, or leave that layer out."
    )


def filled(rows: Tensor, n_fit: int | None = None) -> Tensor:
    """Blank entries get their column's mean over the first rows, and so add nothing once centred.

    Zeros would not do: they make any two layers alike, by telling both the examples' lengths.
    """
    known = ~rows.isnan()
    means = rows.where(known, 0)[:n_fit].sum(0) / known[:n_fit].sum(0).clamp_min(1)
    return rows.where(known, means)
