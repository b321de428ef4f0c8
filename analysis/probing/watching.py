"""See the module calls and torch functions inside a forward pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from analysis import checks
from analysis.probing.calling import main_tensor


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
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(hook, name))
            )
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

    def report(function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        name, module, counted_whole = running[-1]
        if not counted_whole:
            see(FunctionCall(function, args, kwargs, name, module))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            before = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(leave))
        with _Reporting(report):
            yield


class _Reporting(TorchFunctionMode):
    def __init__(self, report: Callable[[str, tuple[Any, ...], Mapping[str, Any]], None]) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.report(getattr(func, "__name__", "").strip("_"), args, kwargs or {})
        return func(*args, **(kwargs or {}))
