"""Look inside a forward pass, or start it from the output of one layer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from analysis import checks
from analysis.probing.batches import batches
from analysis.probing.model import (
    EMBEDDINGS,
    MOVED,
    Batch,
    borrowed,
    call,
    count_examples,
    main_tensor,
    placed,
    placement,
    run,
    take,
    tensors_in,
    unwrap,
)
from analysis.probing.padding import Record, joined, real_positions

_NEVER_CALLED = "The model never calls layer {!r}. Set `at` to a layer that it does call."


class Reached(BaseException):
    """Ends a forward pass early. Not an Exception, which the model's own code might catch."""


class Labels:
    """Tells apart the calls of one forward pass: `relu`, `relu#2`, `relu#3`."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()

    def next(self, name: str) -> str:
        self._calls[name] += 1
        return name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"


class FunctionCall(NamedTuple):
    """A torch function that is about to run, and the innermost module running it."""

    function: str  # Without the underscores of an in-place or operator form.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    module_name: str
    module: nn.Module

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def check_layer_names(model: nn.Module, labels: Iterable[str]) -> None:
    modules = dict(model.named_modules())
    for label in labels:
        name = str(label).partition("#")[0]
        if name in dict(model.named_parameters()):
            owner = name.rpartition(".")[0]
            raise ValueError(f"No layer {name!r}: that is a parameter. Did you mean {owner!r}?")
        if name not in modules:
            raise ValueError(checks.unknown("layer", label, filter(None, modules)))


@contextmanager
def watching_layers(
    model: nn.Module, names: Iterable[str], see: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Call see(label, output) as each named module returns, during one forward pass.

    A later in-place layer may overwrite the output: clone it or reduce it at once.
    """
    labels = Labels()

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, tuple) and isinstance(output[0], PackedSequence):
            output = pad_packed_sequence(output[0], batch_first=True)
        see(labels.next(name), main_tensor(output))

    with ExitStack() as hooks:
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def watching_functions(
    model: nn.Module,
    see: Callable[[FunctionCall], None],
    whole: Callable[[nn.Module], str | None] = lambda module: None,
) -> Iterator[None]:
    """Call `see` before each torch function, so that it reads the input of in-place ones too.

    A module to which `whole` gives a function name counts as one call of that function.
    """
    running: list[tuple[str, nn.Module, str | None]] = [("", model, None)]

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append((name, module, function := whole(module)))
        if function:
            see(FunctionCall(function, (*args, *kwargs.values()), {}, name, module))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if len(running) > 1:
            running.pop()

    def report(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, module, counted_whole = running[-1]
        if not counted_whole:
            see(FunctionCall(_plain_name(function), args, kwargs, name, module))
        return function(*args, **kwargs)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            before = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(leave))
        with Intercepting(report):
            yield


class Intercepting(TorchFunctionMode):
    """Within it, a call of a torch function becomes through(function, *args, **kwargs)."""

    def __init__(self, through: Callable[..., Any]) -> None:
        super().__init__()
        self._through = through

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._through(func, *args, **(kwargs or {}))


def _plain_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").strip("_")


def by_example(output: Tensor, axis: int, n_examples: int) -> Tensor:
    """(example, share, ...), where `share` is 1 unless the axis also holds positions, say."""
    return output.movedim(axis, 0).unflatten(0, (n_examples, -1))


def as_rows(output: Tensor, axis: int, n_examples: int) -> Tensor:
    """One row per example."""
    output = output.movedim(axis, 0) if axis else output
    return output if output.shape[:-1] == (n_examples,) else output.reshape(n_examples, -1)


def example_axes(record: Record, inputs: Any) -> dict[str, int]:
    """The example axis of each tensor that `record` takes from a forward pass in eval mode.

    Sizes alone mislead when a sequence is as long as the batch, so this runs two examples, then
    three, and sees which axis grows. Tensors that do not grow ignore the input and are left out.
    """
    two, three = record(take(inputs, [0, -1])), record(take(inputs, [0, -1, -1]))
    if list(two) != list(three):
        raise ValueError("The model calls other layers for other batches. Pass one fixed path.")
    axes = {}
    for label, output in two.items():
        sizes = list(zip(output.shape, three[label].shape, strict=True))
        grown = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        if not grown:
            continue
        axis = axes[label] = grown[0]
        if not output.isfinite().all():
            raise ValueError(
                f"Layer {label!r} gives NaN or infinity. Check the inputs and weights."
            )
        in_step = len(grown) == 1 and 3 * sizes[axis][0] == 2 * sizes[axis][1]
        if not in_step or _differ(as_rows(output, axis, 2), as_rows(three[label], axis, 3)[:2]):
            raise ValueError(
                f"At layer {label!r} an example's values depend on the rest of its batch or on "
                "chance. The model must take examples on its first axis and keep them apart in "
                "eval mode; wrap a time-first model in a module that transposes its input."
            )
    return axes


def _differ(a: Tensor, b: Tensor) -> bool:
    # Rounding differs with the batch size, and a deep network amplifies it.
    return bool((a - b).abs().max() > 1e-2 * a.abs().max())


class Origin(NamedTuple):
    """Where a tensor came from: which linear layer, and if through a sigmoid or softmax since."""

    order: int = 0  # Later layers have higher ones.
    received: Tensor | None = None  # By the last linear layer on the way to the output.
    weight: Tensor | None = None  # That layer's.
    is_squashed: bool = False


def traced(model: nn.Module, inputs: Any) -> tuple[Tensor, Origin]:
    """The main output of a borrowed model, and its origin."""
    origins, orders = WeakIdKeyDictionary(), count(1)

    def inherit(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A result has the latest origin among its arguments."""
        result = function(*args, **kwargs)
        if made := tensors_in(result):
            given = tensors_in([args, kwargs])
            earlier = (origins.get(tensor, Origin()) for tensor in given)
            origin = max(earlier, key=lambda o: (o.order, o.is_squashed), default=Origin())
            if _plain_name(function) == "linear":
                origin = Origin(next(orders), given[0], given[1])
            elif _plain_name(function) in ("sigmoid", "softmax", "special_expit"):
                origin = origin._replace(is_squashed=True)
            elif any(isinstance(tensor, nn.Parameter) for tensor in given):
                origin = origin._replace(is_squashed=False)
            for tensor in made:
                origins[tensor] = origin
        return result

    with Intercepting(inherit):
        output = run(model, inputs)
    return output, origins.get(output, Origin())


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
            raise ValueError(_NEVER_CALLED.format(self.at))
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
    return FromLayer(model, at, placed(first, model))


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
        raise ValueError(_NEVER_CALLED.format(at))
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
        model(both.to(dtype, copy=True))
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"The model runs on neither tokens nor floats of shape {shape}: {error}. Give the "
            "shape of one of its own inputs, without the batch axis."
        ) from error
    return both.to(dtype)
