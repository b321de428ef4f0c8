"""Read a model's layers with one row for each example, and pair them with another's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.probing import torch_internals

Reduce = Callable[[Tensor], Tensor]
Layers = dict[str, Tensor]
Pairs = list[tuple[str, str]]  # Of (guide layer, target layer).

COLLISIONS = ["sum", "last"]

_TAPPED = (
    *(nn.Linear, torch_internals.Convolution, nn.AdaptiveAvgPool2d, nn.RNNBase, nn.LayerNorm),
    *(nn.MultiheadAttention, nn.TransformerDecoderLayer),
)
_UNTAPPED = (torch_internals.BatchOrInstanceNorm, nn.Embedding, nn.EmbeddingBag, nn.PReLU)


def tapped_layers(model: nn.Module, x: Any) -> list[str]:
    """The layers that are read by default, in the order in which the batch x reaches them."""
    with probing.borrowed(model):
        return list(Taps(model, None).read(x, lambda rows: rows[:0]))


class Taps:
    """Reads layers of one model as (example, feature) rows.

    With `labels=None`, those are the layers of the usual kinds, and each batch must reach the same.
    Padding is `probing.filled`, or without `fill` left blank.
    """

    def __init__(
        self, model: nn.Module, labels: Sequence[str] | None, batch_axis: int = 0, fill: bool = True
    ) -> None:
        self.model, self._fill = probing.unwrap(model), fill
        self._batch_axis = checks.whole("batch_axis", batch_axis, least=0)
        # Names taken from a compiled or parallel wrapper carry its prefix.
        prefix = next(f"{name}." for name, module in model.named_modules() if module is self.model)
        asked = [labels] if isinstance(labels, str) else labels or []
        self.asked = {str(label).removeprefix(prefix): label for label in asked}
        probing.check_layer_names(self.model, self.asked)
        if labels is None:
            self.modules = {name for name, module in self.model.named_modules() if _is_tap(module)}
        else:
            self.modules = {label.partition("#")[0] for label in self.asked}
        if not self.modules:
            raise ValueError("There is no layer to read. Name at least one from named_modules().")
        self._first_calls: list[str] | None = None
        self._axes: dict[str, int] | None = None
        self._positions: probing.Positions | None = None

    def keep_only(self, labels: Sequence[str]) -> None:
        """Stop reading the usual layers other than these."""
        self.asked = {label: label for label in labels}
        self.modules = {label.partition("#")[0] for label in labels}

    def count(self, inputs: Any) -> int:
        return probing.count_examples(self._examples_first(inputs))

    def real_positions(self, inputs: Any) -> Tensor | None:
        return probing.real_positions(self.model, self._examples_first(inputs))

    @contextmanager
    def reading(self, inputs: Any, reduce: Reduce, real: Tensor | None) -> Iterator[Layers]:
        """Around one forward pass. Afterwards the yielded mapping holds each tap's reduced rows."""
        n, learning = self.count(inputs), torch.is_grad_enabled()
        seen: Layers = {}
        postponed, calls = [], []
        if real is not None and self._positions is None:
            self._find_positions(self._examples_first(inputs), real)

        def take(label: str, output: Tensor) -> None:
            axis = 0 if self._axes is None else self._axes.get(label)
            if axis is None:  # It does not depend on the examples.
                seen.pop(label, None)
            elif real is None or self._positions is None:
                seen[label] = reduce(probing.as_rows(output, axis, n))
            else:
                rows = self._positions.blanked(label, probing.by_example(output, axis, n), real)
                seen[label] = reduce(probing.filled(rows) if self._fill else rows)

        def see(label: str, output: Tensor) -> None:
            if not self.asked:
                calls.append(label)
            elif label not in self.asked:
                return
            output = _real(output)
            if learning and not torch.is_grad_enabled():
                raise ValueError(
                    f"Layer {label!r} runs without gradients, so it cannot be guided. If it is "
                    "checkpointed, pass use_reentrant=False there. If it is frozen, leave it out "
                    "of `pairs`."
                )
            is_plain = not self._batch_axis and _plainly_batch_first(output, n)
            # Arithmetic inside a hook would upset activation checkpointing.
            if (self._axes is None and not is_plain) or (learning and real is not None):
                seen[label] = output.clone()
                postponed.append(label)
            else:
                take(label, output)

        taps: Layers = {}
        with probing.watching_layers(self.model, self.modules, see):
            yield taps
        if postponed and self._axes is None:
            with probing.borrowed(self.model):
                self._axes = probing.example_axes(self._outputs, self._examples_first(inputs))
        for label in postponed:
            take(label, seen[label])
        if missing := [label for label in self.asked if label not in seen]:
            raise ValueError(
                f"Layer {missing[0]!r} gave no output for the examples in this forward pass. "
                "Name a module that the model calls, and no more calls than it makes."
            )
        if not seen:
            raise ValueError("None of the usual layers was called. Name the layers to read.")
        if self.asked:
            taps |= {given: seen[label] for label, given in self.asked.items()}
        elif self._first_calls in (None, calls):
            self._first_calls = calls
            taps |= seen
        else:
            raise ValueError("A model calls other layers for other batches. Name the layers.")

    def read(self, inputs: Any, reduce: Reduce, real: Tensor | None = None) -> Layers:
        """Run the model, which the caller has borrowed, and return its taps."""
        with self.reading(inputs, reduce, real) as taps:
            probing.call(self.model, probing.placed(inputs, self.model))
        return taps

    def _find_positions(self, examples: Any, real: Tensor) -> None:
        def record(two: Any) -> Layers:
            outputs = self._outputs(two)
            return {label: probing.by_example(outputs[label], a, 2) for label, a in axes.items()}

        # Not any two: one may be all padding and give NaN, and packing drops what all lack.
        longest = probing.mapped(lambda x: x[[int(real.sum(1).argmax())]], examples)
        with probing.borrowed(self.model):
            axes = self._axes = self._axes or probing.example_axes(self._outputs, longest)
            self._positions = probing.Positions(record, self.model, examples, real)

    def _examples_first(self, inputs: Any) -> Any:
        if not self._batch_axis:
            return inputs
        if any(0 < x.ndim <= self._batch_axis for x in probing.tensors_in(inputs)):
            raise ValueError(f"An input has no axis {self._batch_axis}. Lower batch_axis.")
        return probing.mapped(lambda x: x.movedim(self._batch_axis, 0) if x.ndim else x, inputs)

    def _outputs(self, examples: Any) -> Layers:
        inputs = probing.mapped(lambda x: x.movedim(0, self._batch_axis), examples)
        outputs = {}

        def keep(label: str, output: Tensor) -> None:
            outputs[label] = _real(output).clone()

        with probing.watching_layers(self.model, self.modules, keep):
            probing.call(self.model, probing.placed(inputs, self.model))
        return outputs


def masks(a: Taps, b: Taps, x_a: Any, x_b: Any) -> tuple[Tensor | None, Tensor | None]:
    """Each side's real positions. On the same inputs, one may know the padding for both."""
    real_a, real_b = a.real_positions(x_a), b.real_positions(x_b)
    if x_a is x_b and (real_a is None or real_b is None):
        real_a = real_b = real_b if real_a is None else real_a
    return real_a, real_b


def _real(output: Tensor) -> Tensor:
    return torch.view_as_real(output.resolve_conj()) if output.is_complex() else output


def _plainly_batch_first(output: Tensor, n: int) -> bool:
    return output.shape[:1] == (n,) and (output.ndim < 3 or output.shape[1] != n)


def _is_tap(module: nn.Module) -> bool:
    """The authors' layer types, and other libraries' weighted layers such as GPT-2's Conv1D."""
    weighted_leaf = bool(torch_internals.tensor_tables(module)[0]) and not list(module.children())
    return isinstance(module, _TAPPED) or (weighted_leaf and not isinstance(module, _UNTAPPED))


def layer_pairs(
    target: nn.Module, guide: nn.Module, x: Any, *, collisions: str = "sum", guide_input: Any = None
) -> Pairs:
    """The (guide layer, target layer) pairs that Guidance would use, to look at or to edit."""
    theirs = tapped_layers(guide, x if guide_input is None else guide_input)
    return default_pairs(theirs, tapped_layers(target, x), collisions)


def spread_pairs(guide: Sequence[str], target: Sequence[str]) -> Pairs:
    """Spread the guide's layers evenly over the target's, first to first and last to last."""
    if not guide or not target:
        raise ValueError("A model has no hidden layer to pair. Name the layers in `pairs`.")
    stride = (len(target) - 1) / max(len(guide) - 1, 1)
    return [(name, target[round(i * stride)]) for i, name in enumerate(guide)]


def default_pairs(guide: Sequence[str], target: Sequence[str], collisions: str) -> Pairs:
    """Each model's last layer gives the logits, and is left out."""
    return checked_pairs(spread_pairs(guide[:-1], target[:-1]), collisions)


def checked_pairs(pairs: Sequence[tuple[str, str]], collisions: str) -> Pairs:
    """If `collisions` is "last", each target layer keeps only its last guide layer."""
    pairs = list(pairs)
    if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise ValueError("pairs must be a list of (guide layer, target layer) tuples.")
    if checks.one_of("collisions", collisions, COLLISIONS) == "last":
        return list({t: (g, t) for g, t in pairs}.values())
    return [(g, t) for g, t in pairs]
