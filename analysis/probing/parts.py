"""Which parts of a batch are the model's inputs, and which the labels."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from analysis.probing.borrowing import borrowed, unwrap
from analysis.probing.calling import LENGTHS, MASKS, PADDED, REAL, SEVERAL_LABELS, arguments, run
from analysis.probing.nested import ARRAYS, UNSCORED, Batch, as_tensor, mapped, rows_of, tensors_in
from analysis.probing.padding import is_mask, real_positions

_LABEL_NAMES = ("labels", "label", "target", "targets", "y")


class Parts:
    """Turns each item of one stream into a Batch, as its first item and `forward` suggest.

    After the inputs comes the label. A mask goes to the argument that is named like one. A second
    view or an index is left out, and named in a warning. If several parts may be the label, the
    labels are all of those, which only a loss of your own can take.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else unwrap(model)
        self._plan: tuple[dict[str, int], list[int]] | None = None
        self._takes_first_view: bool | None = None
        self._keys: Any = None  # Those of a mapping that the model takes, or ... for all.
        # Hugging Face's encoder-decoder models make these from the labels, which they do not get.
        self._decoder_inputs = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        self._wanted: list[str] | None = None  # The arguments for the tokens and their targets.

    def __call__(self, item: Any) -> Batch:
        x, y = batch = self._split(item)
        if self._decoder_inputs and isinstance(y, ARRAYS) and y.ndim == 2:
            return Batch(self._with_decoder_inputs(x, as_tensor(y)), y)
        if self._wanted is None:
            self._wanted = _wanting_targets(self._model, x, y) if self._model is not None else []
        return Batch(_with_targets(self._wanted, x, y), y) if self._wanted else batch

    def _split(self, item: Any) -> Batch:
        if isinstance(item, Mapping):
            key = next((key for key in _LABEL_NAMES if key in item), None)
            inputs = {name: item[name] for name in item if name != key and tensors_in(item[name])}
            labels = _as_labels(item[key]) if key else None
            self._keys = self._keys or self._taken_keys(inputs)
            return Batch(
                inputs if self._keys is ... else {k: inputs[k] for k in self._keys}, labels
            )
        if isinstance(item, Batch):
            return item
        if not isinstance(item, tuple | list):
            return Batch(item, None)
        places, labels = self._plan = self._plan or self._planned(item)
        x = {name: item[i] for name, i in places.items()} if len(places) > 1 else item[0]
        if isinstance(x, tuple | list) and self._has_spare_views(x):
            x = x[0]
        y = tuple(_as_labels(item[i]) for i in labels)
        return Batch(x, y[0] if len(y) == 1 else y or None)

    def _with_decoder_inputs(self, x: Any, y: Tensor) -> dict[str, Any]:
        assert self._decoder_inputs is not None
        # A decoder looks only backwards, so masking what follows the last label changes no score.
        real = (y != UNSCORED).flip(1).cumsum(1).flip(1) > 0
        real[:, 0] = True
        made = {"decoder_input_ids": self._decoder_inputs(y), "decoder_attention_mask": real.long()}
        return made | (dict(x) if isinstance(x, Mapping) else {"input_ids": x})

    def _planned(self, item: Sequence[Any]) -> tuple[dict[str, int], list[int]]:
        places, left = {"": 0}, list(range(1, len(item)))
        if self._model is not None and isinstance(item[0], ARRAYS):
            taken = arguments(self._model)
            if len(taken) > 1:
                places = _fed(taken, [as_tensor(p) if isinstance(p, ARRAYS) else p for p in item])
                left = [i for i in left if i not in places.values()]
        labels = left
        x = {name: item[i] for name, i in places.items()} if len(places) > 1 else item[0]
        if len(left) > 1:  # In (x, y) a y that is shaped like x is a target, as of an autoencoder.
            labels = [i for i in left if _is_data(item[i]) and not self._is_view(item, i, x)]
        if len(labels) > 1 and self._model is not None:
            labels = [i for i in labels if not _is_index(item[i], self._model, x)] or labels
        if spare := [i + 1 for i in left if i not in labels]:
            labelled = f", part {labels[0] + 1} is the label," if len(labels) == 1 else ""
            _warn(
                f"A batch has {len(item)} parts. The model's forward takes {len(places)}{labelled} "
                f"and part {' and '.join(map(str, spare))} is left out."
            )
        return places, labels

    def _is_view(self, item: Sequence[Any], i: int, x: Any) -> bool:
        """Shaped like the input, and not like the output, as a denoiser's target would be."""
        if not _are_views([item[0], item[i]]):
            return False
        return self._model is None or _on_two(self._model, x).shape[1:] != item[i].shape[1:]

    def _taken_keys(self, inputs: dict[str, Any]) -> Any:
        model = self._model
        if model is None or len(inputs) < 2 or inputs.keys() <= (named := arguments(model)).keys():
            return ...
        if not _fails(model, inputs):
            return ...
        taken = [key for key in inputs if key in named]
        if next(iter(named), None) not in taken:
            fitting = [key for key in inputs if not _fails(model, inputs[key], Exception)]
            taken = fitting if len(fitting) == 1 and not taken else []
        elif not MASKS & named.keys():
            taken += [key for key in inputs if key in MASKS]
        spare, unfilled = inputs.keys() - taken, named.keys() - {*taken, *_LABEL_NAMES}
        if spare & {*_LABEL_NAMES}:
            raise ValueError(SEVERAL_LABELS)
        # A spare entry may be an optional input under another name. Hugging Face's are fixed.
        is_open = not hasattr(model, "config") and any(named[name] is None for name in unfilled)
        loses_mask = real_positions(None, inputs) is not None and not MASKS & {*taken}
        if not taken or is_open or loses_mask:
            raise ValueError(
                f"A batch has {[*inputs]}, and the model's forward takes {[*named]}. Give the "
                "batch's entries the names of those arguments, and leave out the others."
            )
        _warn(f"The model cannot take all of a batch, so {sorted(spare)} is left out.")
        return taken

    def _has_spare_views(self, x: Sequence[Any]) -> bool:
        if self._takes_first_view is None:
            model = self._model
            self._takes_first_view = bool(model is not None and _are_views(x) and _fails(model, x))
            if self._takes_first_view:
                _warn(f"Each example has {len(x)} views, and the model takes one: the first.")
        return self._takes_first_view


def _fed(taken: Mapping[str, Any], item: Sequence[Any]) -> dict[str, int]:
    """Which part each argument gets. `taken` has their defaults, and ... where there is none."""
    names = [name for name in taken if name not in _LABEL_NAMES] or [*taken]
    places = {names[0]: 0}
    rest = [i for i, part in enumerate(item) if i and isinstance(part, Tensor)]
    masks = [i for i in rest if item[i].shape == item[0].shape[:2] and is_mask(item[i])]
    if masks and (name := next((n for n in names if n in REAL + PADDED), None)):
        # Token types look like a mask too, but mark fewer positions.
        place = (min if name in PADDED else max)(masks, key=lambda i: int(item[i].sum()))
        places[name] = rest.pop(rest.index(place))
    for name in [name for name in names if name not in places]:
        is_before_label = len(rest) > 1 and (item[rest[0]].ndim > 1 or name in LENGTHS)
        if not (rest and (taken[name] is ... or (taken[name] is None and is_before_label))):
            break
        places[name] = rest.pop(0)
    return places


def _wanting_targets(model: nn.Module, x: Any, y: Any) -> list[str]:
    """The tokens' and the targets' argument, if only with both is there an answer at each position.

    nanoGPT's forward(idx, targets=None) otherwise answers only at the last.
    """
    taken, given = arguments(model), tensors_in(x)
    name = next((name for name in taken if name in _LABEL_NAMES and taken[name] is None), None)
    if not (name and given and isinstance(y, Tensor) and y.ndim == 2 and len(y)):
        return []
    if given[0].shape != y.shape or given[0].is_floating_point() or isinstance(x, tuple | list):
        return []
    names, (x, y) = [next(iter(taken)), name], rows_of(Batch(x, y), [0, -1])
    # A model that fails here is called as usual, and then says what is wrong.
    with suppress(Exception), borrowed(model, batch_statistics=True):
        if (alone := run(model, x)).shape[1:-1].numel() == 1:
            both = run(model, _with_targets(names, x, y))
            return names if both.shape == (*y.shape, alone.shape[-1]) != alone.shape else []
    return []


def _with_targets(names: list[str], x: Any, y: Tensor) -> dict[str, Any]:
    return {**(x if isinstance(x, Mapping) else {names[0]: x}), names[1]: y}


def _are_views(parts: Sequence[Any]) -> bool:
    tensors = [as_tensor(part) for part in parts if isinstance(part, ARRAYS)]
    alike = len({(t.shape, t.dtype) for t in tensors}) == 1
    return len(tensors) == len(parts) > 1 and alike and tensors[0].is_floating_point()


def _is_data(part: Any) -> bool:
    """Not names, such as those of the examples' files."""
    return not (isinstance(part, list | tuple) and all(isinstance(x, str) for x in part))


def _is_index(part: Any, model: nn.Module, inputs: Any) -> bool:
    """Whole numbers that all differ, and that a classifier has too few outputs for."""
    if not isinstance(part, ARRAYS) or (numbers := as_tensor(part)).is_floating_point():
        return False
    if numbers.ndim != 1 or len(numbers.unique()) < len(numbers):
        return False
    return 1 < _on_two(model, inputs)[0].numel() <= int(numbers.max())


def _on_two(model: nn.Module, inputs: Any) -> Tensor:
    with borrowed(model, batch_statistics=True):
        return run(model, mapped(lambda x: x[[0, -1]] if x.ndim else x, inputs))


def _fails(model: nn.Module, inputs: Any, errors: Any = (TypeError, AttributeError)) -> bool:
    try:
        _on_two(model, inputs)
    except errors:
        return True
    return False


def _as_labels(labels: Any) -> Any:
    is_plain_list = isinstance(labels, list | tuple) and not tensors_in(labels)
    return as_tensor(labels, "Labels") if is_plain_list else labels


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
