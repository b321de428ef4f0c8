"""Find the function that builds your own model, and call it with what it asks for."""

import inspect
import math
import sys
from collections.abc import Callable
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from analysis import checks, probing
from analysis.cache import keys, watching
from analysis.models.zoo import READERS, ZOO

Factory = Callable[..., Any]

FORMS = "Or give a torchvision name, package.module:factory or path/to/file.py:factory."
IN_NOTEBOOK = ("notebook:", "__main__:")  # Such a name has no file behind it.
_ARGUMENTS = {
    "outputs": ("num_classes", "n_classes", "num_labels", "n_outputs", "outputs"),
    "shape": ("input_shape",),
    "inputs": ("in_features", "input_dim", "input_size"),
    "channels": ("in_channels", "in_chans"),
    "side": ("image_size", "img_size"),
    "vocabulary": ("vocab_size", "vocabulary"),
    "padding": ("padding_idx", "pad_token_id"),
}

in_notebook: dict[str, Factory] = {}  # The classes and functions that a notebook has as models.


def is_own(name: str) -> bool:
    """Whether the model comes from outside the zoo."""
    return name not in ZOO and name not in READERS


@watching.noted()
def find(name: str) -> Factory:
    """The factory for a torchvision name, `package.module:factory` or `file.py:factory`."""
    if name in in_notebook:
        return in_notebook[name]
    where, _, attribute = name.rpartition(":")
    if where in ("", "torchvision"):
        return _from_torchvision(attribute)
    path = Path(where).expanduser()
    if path.suffix == ".py" and not path.is_file():
        raise ValueError(f"There is no model file at {path.absolute()}. Check the path.")
    try:
        if path.suffix == ".py":
            module = _from_file(path.resolve(), path.stat().st_mtime_ns, watching.generation)
        else:
            _make_importable(Path.cwd())
            module = import_module(where)
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"Importing {where} fails with {error!r}. Fix that, or install what it needs."
        ) from error
    try:
        factory: Any = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise ValueError(f"{where}: {checks.unknown('factory', attribute, known)}") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ValueError(f"{name} must be a function or class that builds a new model each time.")
    return factory


def for_data(
    factory: Factory,
    name: str,
    shape: tuple[int, ...],
    outputs: int,
    vocabulary: int | None,
    padding: int,
) -> Factory:
    """The factory with those of its arguments filled in that describe the data."""
    offered = {"outputs": outputs, "shape": shape, "inputs": math.prod(shape)}
    offered |= {"channels": shape[0], "side": shape[-1]} if len(shape) == 3 else {}
    offered |= {"vocabulary": vocabulary, "padding": padding} if vocabulary else {}
    known = {
        a: offered[key] for key in offered for a in _ARGUMENTS[key] if offered[key] is not None
    }
    declared = inspect.signature(factory).parameters
    for argument in declared.values():
        is_named = argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        if is_named and argument.default is argument.empty and argument.name not in known:
            raise ValueError(
                f"{name} needs the argument {argument.name!r}. Give it a default, or wrap it in a "
                f"function that takes any of {', '.join(known)}."
            )
    given = {key: value for key, value in known.items() if key in declared}
    return watching.noted()(partial(factory, **given))


def called(make: Factory, name: str) -> nn.Module:
    try:
        model = make()
    except Exception as error:
        raise ValueError(f"Calling {name} fails with {error!r}. Fix that.") from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    probing.refuse_opaque(model := probing.unwrap(model))
    return model


@cache
def _from_torchvision(name: str) -> Factory:
    import torchvision  # Slow to import.

    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise ValueError(f"{checks.unknown('model', name, [*ZOO, *READERS, *known])} {FORMS}")
    return lambda num_classes: torchvision.models.get_model(name, num_classes=num_classes)


@cache
def _from_file(path: Path, modified: int, generation: int) -> ModuleType:
    """Run anew after an edit, and from its source, since cached bytecode can miss a quick one."""
    _make_importable(path.parent)
    name = f"{path.stem}_{keys.of_values(path)[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
