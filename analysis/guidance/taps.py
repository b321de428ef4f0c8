"""Read a model's layers, with one row for each example."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks, probing

Reduce = Callable[[Tensor], Tensor]

_TAPPED = (
    *(nn.Linear, nn.modules.conv._ConvNd, nn.AdaptiveAvgPool2d, nn.RNNBase, nn.LayerNorm),
    *(nn.MultiheadAttention, nn.TransformerDecoderLayer),
)
_UNTAPPED = (nn.modules.batchnorm._NormBase, nn.Embedding, nn.EmbeddingBag, nn.PReLU)
_NO_GRADIENT = (
    "Layer {!r} runs without gradients, so its penalty teaches nothing. If it is checkpointed, "
    "pass use_reentrant=False there. Or, in a call of Guidance, leave it out of `pairs`."
)


def tapped_layers(model: nn.Module, x: Any) -> list[str]:
    """The layers that are read by default, in the order in which the batch x reaches them."""
    with probing.borrowed(model):
        return list(Taps(model, None).read(x, lambda rows: rows[:0]))


class Taps:
    """Reads layers of one model as (example, feature) rows. `labels=None` taps the usual layers."""

    def __init__(self, model: nn.Module, labels: Sequence[str] | None, batch_axis: int = 0) -> None:
        self.model = probing.unwrap(model)
        self._batch_axis = checks.whole("batch_axis", batch_axis, least=0)
        # Names taken from a compiled or parallel wrapper carry its prefix.
        prefix = next(f"{name}." for name, module in model.named_modules() if module is self.model)
        asked = [labels] if isinstance(labels, str) else labels or []
        self._asked = {str(label).removeprefix(prefix): label for label in asked}
        probing.check_layer_names(self.model, self._asked)
        if labels is None:
            self._modules = {name for name, module in self.model.named_modules() if _is_tap(module)}
        else:
            self._modules = {label.partition("#")[0] for label in self._asked}
        if not self._modules:
            raise ValueError("There is no layer to read. Name at least one from named_modules().")
        self._axes: dict[str, int] | None = None

    def keep_only(self, labels: Sequence[str]) -> None:
        """Stop reading the usual layers other than these."""
        self._asked = {label: label for label in labels}
        self._modules = {label.partition("#")[0] for label in labels}

    def count(self, inputs: Any) -> int:
        return probing.count_examples(self._examples_first(inputs))

    @contextmanager
    def reading(self, inputs: Any, reduce: Reduce) -> Iterator[dict[str, Tensor]]:
        """Around one forward pass. Afterwards the yielded mapping holds each tap's reduced rows."""
        n, learning = self.count(inputs), torch.is_grad_enabled()
        seen: dict[str, Tensor] = {}
        unclear = []

        def take(label: str, output: Tensor) -> None:
            if self._axes is None:
                seen[label] = reduce(probing.as_rows(output, 0, n))
            elif label in self._axes:
                seen[label] = reduce(probing.as_rows(output, self._axes[label], n))
            else:  # It does not depend on the examples.
                seen.pop(label, None)

        def see(label: str, output: Tensor) -> None:
            if self._asked and label not in self._asked:
                return
            if learning and not torch.is_grad_enabled():
                warnings.warn(_NO_GRADIENT.format(label), stacklevel=2)
            if self._axes is None and (self._batch_axis or not _plainly_batch_first(output, n)):
                seen[label] = output.clone()
                unclear.append(label)
            else:
                take(label, output)

        taps: dict[str, Tensor] = {}
        with probing.watching_layers(self.model, self._modules, see):
            yield taps
        if unclear:
            with probing.borrowed(self.model):
                self._axes = probing.example_axes(self._outputs, self._examples_first(inputs))
            for label in unclear:
                take(label, seen[label])
        if missing := [label for label in self._asked if label not in seen]:
            raise ValueError(
                f"Layer {missing[0]!r} gave no output for the examples in this forward pass. "
                "Name a module that the model calls, and no more calls than it makes."
            )
        if not seen:
            raise ValueError("None of the usual layers was called. Name the layers to read.")
        taps |= {given: seen[label] for label, given in self._asked.items()} or seen

    def read(self, inputs: Any, reduce: Reduce) -> dict[str, Tensor]:
        """Run the model, which the caller has borrowed, and return its taps."""
        with self.reading(inputs, reduce) as taps:
            probing.call(self.model, probing.placed(inputs, self.model))
        return taps

    def _examples_first(self, inputs: Any) -> Any:
        if not self._batch_axis:
            return inputs
        if any(0 < x.ndim <= self._batch_axis for x in probing.tensors_in(inputs)):
            raise ValueError(f"An input has no axis {self._batch_axis}. Lower batch_axis.")
        return probing.mapped(lambda x: x.movedim(self._batch_axis, 0) if x.ndim else x, inputs)

    def _outputs(self, examples: Any) -> dict[str, Tensor]:
        inputs = probing.mapped(lambda x: x.movedim(0, self._batch_axis), examples)
        outputs = {}

        def keep(label: str, output: Tensor) -> None:
            outputs[label] = output.clone()

        with probing.watching_layers(self.model, self._modules, keep):
            probing.call(self.model, probing.placed(inputs, self.model))
        return outputs


def _plainly_batch_first(output: Tensor, n: int) -> bool:
    return output.shape[:1] == (n,) and (output.ndim < 3 or output.shape[1] != n)


def _is_tap(module: nn.Module) -> bool:
    """The authors' layer types, and other libraries' weighted layers such as GPT-2's Conv1D."""
    weighted_leaf = bool(module._parameters) and not module._modules
    return isinstance(module, _TAPPED) or (weighted_leaf and not isinstance(module, _UNTAPPED))
