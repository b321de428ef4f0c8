"""Treat one layer's output as the model's input. Tokens cannot be moved, and embeddings can."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks
from analysis.probing.batches import batches
from analysis.probing.borrowing import EMBEDDINGS, borrowed, unwrap
from analysis.probing.calling import call, main_tensor, placed, placement, run
from analysis.probing.nested import MOVED, Batch, count_examples
from analysis.probing.padding import joined, real_positions
from analysis.probing.watching import Labels, Reached, check_layer_names, watching_layers


class FromLayer(nn.Module):
    """Runs `model` with the output of the layer `at` replaced by `moved`.

    The layers before it see `inputs`, which also give any mask, or else the one example `filler`.
    """

    filler: Tensor | None

    def __init__(self, model: nn.Module, at: str, filler: Tensor | None = None) -> None:
        super().__init__()
        self.model, self.at, self.reached = unwrap(model), at, False
        self.register_buffer("filler", filler, persistent=False)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of one example at the layer."""
        assert self.filler is not None
        return tuple(layer_output(self.model, self.filler[None], self.at).shape[1:])

    def forward(self, moved: Tensor, inputs: Any = None) -> Tensor:
        if not moved.is_floating_point():  # Tokens take their usual way.
            return main_tensor(self.model(moved))
        if inputs is None and self.filler is not None:
            inputs = self.filler.expand(len(moved), *self.filler.shape).clone()
        name, labels, self.reached = self.at.partition("#")[0], Labels(), False

        def substitute(module: nn.Module, args: Any, output: Any) -> Any:
            if labels.next(name) != self.at:
                return output
            self.reached = True
            return (moved.clone(), *output[1:]) if isinstance(output, tuple) else moved.clone()

        with self.model.get_submodule(name).register_forward_hook(substitute):
            output = main_tensor(call(self.model, inputs))
        if not self.reached:
            raise ValueError(_never_called(self.at))
        return output


def layer_output(model: nn.Module, data: Any, at: str, *, batch_size: int = 256) -> Tensor:
    """What the layer `at` puts out for each example."""
    with borrowed(model) as model:
        parts = _of_one_length(model, data, batch_size)
        return torch.cat([_output(model, batch.inputs, at) for batch in parts])


def from_layer(model: nn.Module, at: str, input_shape: Sequence[int]) -> FromLayer:
    """The rest of the model, as a module that takes the outputs of `at`. It shares the weights.

    `input_shape` is that of one of the model's own inputs. No position counts as padding.
    """
    shape = checks.shape("input_shape", input_shape)
    with borrowed(model) as inner:
        first, second = _fillers(inner, shape)
        moved = _output(inner, first[None], at)
        outputs = [FromLayer(inner, at, filler)(moved) for filler in (first, second)]
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-4, atol=1e-6, equal_nan=True):
        raise ValueError(
            f"Some of the input bypasses layer {at!r}, so its output does not settle the model's. "
            "Choose a layer that everything passes through, such as the embedding."
        )
    return FromLayer(
        model, at, first.to(placement(model)[1]) if first.is_floating_point() else first
    )


def at_layer(model: nn.Module, data: Any, at: str | None, size: int = 256) -> tuple[nn.Module, Any]:
    """A borrowed model and its data, moved to the layer `at`. Each example keeps its own mask."""

    def moved(layer: str) -> Iterator[Batch]:
        for inputs, labels in parts:
            yield Batch({MOVED: _output(model, inputs, layer), "inputs": inputs}, labels)

    parts = _of_one_length(model, data, size)
    return (model, parts) if at is None else (FromLayer(model, at), moved(at))


def own_names(labels: Sequence[str], at: str | None) -> list[str]:
    """The layers of a FromLayer, named as in the model inside it."""
    return [label if at is None else label.removeprefix("model.") for label in labels]


def first_embedding(model: nn.Module) -> str | None:
    names = [name for name, m in unwrap(model).named_modules() if isinstance(m, EMBEDDINGS)]
    # The `shared` embedding of BART or T5 only lends its weights, and is never called.
    encoders = [name for name in names if name.endswith("encoder.embed_tokens")]
    return next(iter(encoders or names), None)


def _of_one_length(model: nn.Module, data: Any, size: int) -> Iterator[Batch]:
    """A loader may pad each batch to its own length."""
    first = next(stream := batches(data, size, model))
    if real_positions(model, first.inputs) is None:
        yield from chain([first], stream)
    else:
        yield from batches([joined([first, *stream], model)], size)


@torch.no_grad()
def _output(model: nn.Module, inputs: Any, at: str) -> Tensor:
    check_layer_names(model, [at])
    caught = []

    def catch(label: str, output: Tensor) -> None:
        if label == at:
            caught.append(output.clone())
            raise Reached

    with suppress(Reached), watching_layers(model, [at.partition("#")[0]], catch):
        run(model, inputs)
    if not caught:
        raise ValueError(_never_called(at))
    if not caught[0].is_floating_point() or len(caught[0]) != count_examples(inputs):
        raise ValueError(
            f"Layer {at!r} gives {caught[0].dtype} of shape {tuple(caught[0].shape)}. Set `at` to "
            "a layer that gives floats, with the examples on its first axis."
        )
    return caught[0]


def _fillers(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Two different inputs. Tokens are from the vocabulary's middle, away from special ones."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ValueError(
            "A decoder reads tokens too, so no one layer settles this model's output. Give "
            "examples in place of a shape, or measure the encoder alone."
        )
    device, dtype = placement(model)
    both = torch.arange(2, device=device).reshape(2, *[1] * len(shape)).expand(2, *shape)
    if (name := first_embedding(model)) is not None:
        size = len(model.get_parameter(f"{name}.weight"))
        tokens = (size // 2 + both) % size
        with suppress(RuntimeError, IndexError, TypeError):  # It may only embed positions.
            model(tokens.clone())
            return tokens
    try:
        model(placed(both.to(dtype), model))
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"The model runs on neither tokens nor floats of shape {shape}: {error}. Give the "
            "shape of one of its own inputs, without the batch axis."
        ) from error
    return both.to(dtype)


def _never_called(at: str) -> str:
    return f"The model never calls layer {at!r}. Set `at` to a layer that it does call."
