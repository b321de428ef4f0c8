"""The hash of a function, with all of your own code and constants that it reaches."""

import builtins
import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from analysis import catalogue
from analysis.cache import keys

_PLAIN = (str, bytes, int, float, complex, range, slice, os.PathLike, torch.dtype)
_ALWAYS_THERE = {*vars(builtins), "__annotations__"}
_INSTALLED = (
    f"{Path(__file__).resolve().parents[1]}{os.sep}",
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "platstdlib")),
    "<frozen",
)


def is_own(file: object) -> bool:
    """Whether this file or cell is yours, and so may change while the packages do not."""
    return isinstance(file, str) and not file.startswith(_INSTALLED) and "-packages" not in file


def _may_change(module: str | None, file: object) -> bool:
    """A replication counts as yours wherever it lies, so that a copy of it finds the same work."""
    return is_own(file) or catalogue.is_replication(module)


class Reach:
    """All that `thing` depends on. An object with a `__depends_on__` method says so itself.

    The `parameters` are globals of a notebook that its functions must not use.
    """

    def __init__(self, thing: Any, parameters: Collection[str] = ()) -> None:
        self.mentions: set[str] = set()  # Each x that is written as `p.x`, run or not.
        self.undefined: set[str] = set()  # The notebook's globals that no cell has set yet.
        self._parameters = parameters
        self._seen: dict[int, tuple[Any, str]] = {}  # Holding each thing keeps its id its own.
        self.hash = self._described(thing)

    def _described(self, thing: Any) -> str:
        if isinstance(thing, np.ndarray | np.generic):
            return self._described(thing.tolist())
        if thing is None or isinstance(thing, _PLAIN):
            return repr(thing)
        if isinstance(thing, torch.Tensor):
            return keys.of_tensors([thing])
        if isinstance(thing, set | frozenset):
            return keys.of_values(*sorted(map(self._described, thing)))
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"
            parts = map(self._described, self._parts(thing))
            self._seen[id(thing)] = thing, keys.of_values(*parts)
        return self._seen[id(thing)][1]

    def _parts(self, thing: Any) -> Any:
        if hasattr(type(thing), "__depends_on__"):
            return thing.__depends_on__()
        if isinstance(thing, list | tuple | Mapping):
            return thing.items() if isinstance(thing, Mapping) else thing
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
        if isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        if isinstance(thing, property):
            return [thing.fget]
        if isinstance(thing, staticmethod | classmethod):
            return [thing.__func__]
        if isinstance(thing, FunctionType) and _may_change(
            thing.__globals__.get("__name__"), thing.__code__.co_filename
        ):
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            defaults = thing.__defaults__, thing.__kwdefaults__
            return thing.__code__, defaults, cells, dict(self._globals(thing))
        if isinstance(thing, type | ModuleType):
            home = inspect.getmodule(thing) or sys.modules["__main__"]
            if home.__name__ != "__main__" and not _may_change(
                home.__name__, vars(home).get("__file__")
            ):
                return home.__name__, thing.__name__
            members = {k: v for k, v in vars(thing).items() if k[:2] != "__" or callable(v)}
            return getattr(thing, "__bases__", ()), members
        if inspect.isroutine(thing) or hasattr(thing, "__wrapped__"):
            wrapped = getattr(thing, "__wrapped__", None)
            return getattr(thing, "__module__", None), getattr(thing, "__qualname__", ""), wrapped
        try:
            reduced = thing.__reduce_ex__(4)  # As pickle sees it. Nothing is ever unpickled.
        except TypeError:
            return [type(thing)]
        return [[*part] if isinstance(part, Iterator) else part for part in reduced]

    def _globals(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        names, mentions = names_in(function.__code__)
        self.mentions |= mentions
        for name in names:
            if name in self._parameters and function.__module__ == "__main__":
                raise ValueError(
                    f"{function.__name__} uses the notebook's `{name}`, which Run cannot "
                    f"change. Write p.{name}."
                )
            if name in function.__globals__:
                yield name, function.__globals__[name]
            elif function.__module__ == "__main__" and name not in _ALWAYS_THERE:
                self.undefined.add(name)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that it loads, and the attributes that it takes of `p`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names -= {step.argval for step in steps if step.opname == "STORE_NAME"}  # A class's own.
    mentions = {
        step.argval
        for before, step in pairwise(steps)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and before.argrepr.split(", ")[-1] == "p"
    }
    if "pick" in mentions:
        words = (x for item in code.co_consts for x in (item if type(item) is tuple else [item]))
        mentions |= {word for word in words if isinstance(word, str)}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= {*names_in(inner)[0]}
            mentions |= names_in(inner)[1]
    return sorted(names), mentions
