"""The hash of a function's source, with all of your own code and constants that it reaches."""

import ast
import builtins
import copy
import dis
import importlib.util
import inspect
import linecache
import os
import pkgutil
from collections import defaultdict
from collections.abc import Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from analysis.cache import keys
from analysis.cache.watching import codes_in, imported_in, is_own

_PLAIN = (str, bytes, int, float, complex, range, slice, os.PathLike, torch.dtype)
_ALWAYS_THERE = {*vars(builtins), "__annotations__"}

Definition = ast.FunctionDef | ast.Lambda

known_sources: dict[CodeType, str | None] = {}  # A worker is told them, as it has no cells.


class Reach:
    """All that `thing` depends on. An object with a `__depends_on__` method says so itself.

    The `hash` is the same on every machine. The `parameters` are globals of a notebook that its
    functions must not use.
    """

    def __init__(self, thing: object, parameters: Collection[str] = ()) -> None:
        self.undefined: set[str] = set()  # The notebook's globals that no cell has set yet.
        self.imports: set[str] = set()  # The full names of what its functions import as they run.
        self.sources: dict[CodeType, str | None] = {}  # Of its functions.
        self._parameters = parameters
        self._seen: dict[int, tuple[object, str]] = {}  # Holding each thing keeps its id its own.
        self.hash = self._described(thing)

    def _described(self, thing: object) -> str:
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

    def _parts(self, thing: object) -> Iterable[object]:
        if depends_on := getattr(type(thing), "__depends_on__", None):
            return depends_on(thing)
        if isinstance(thing, list | tuple | Mapping | KeysView | ValuesView | ItemsView):
            items = thing.items() if isinstance(thing, Mapping) else thing
            return items if _is_fixed(type(thing)) else [type(thing), *items]
        if isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        if isinstance(thing, property):
            return filter(None, [thing.fget, thing.fset])
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
        if isinstance(thing, FunctionType) and _is_yours(thing):
            return self._of_your_function(thing)
        if isinstance(thing, type | ModuleType):
            if _is_fixed(thing):
                home = thing.__module__ if isinstance(thing, type) else thing.__name__
                return _library(home), thing.__name__
            return getattr(thing, "__bases__", ()), _members(thing)
        if isinstance(thing, FunctionType) and _is_made_for_you(thing):
            return thing.__code__.co_qualname, _captured(thing)
        if inspect.isroutine(thing) or hasattr(thing, "__wrapped__"):
            library = _library(getattr(thing, "__module__", None) or "")
            return library, getattr(thing, "__qualname__", ""), getattr(thing, "__wrapped__", None)
        if name := _name_in_library(thing):
            return type(thing), name
        try:
            reduced = thing.__reduce_ex__(4)  # As pickle sees it. Nothing is ever unpickled.
        except TypeError:
            return [type(thing)]
        return [[*part] if isinstance(part, Iterator) else part for part in reduced]

    def _of_your_function(self, function: FunctionType) -> list[object]:
        code = function.__code__
        if code not in known_sources:
            known_sources[code] = _source_of(code)
        self.sources[code] = known_sources[code]
        self.imports.update(imported := _imported_by(function))
        # Where Python has no source, as for a string given to exec, the compiled code serves.
        source = known_sources[code] or code
        defaults = function.__defaults__, function.__kwdefaults__
        outside = _captured(function), self._globals(function), *imported.values()
        return [source, *defaults, *outside, *vars(function).items()]

    def _globals(self, function: FunctionType) -> dict[str, object]:
        names = _names(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
        if function.__module__ == "__main__":
            needed = names - _names(function.__code__, "STORE_NAME")  # As a class's body does.
            self.undefined |= needed - function.__globals__.keys() - _ALWAYS_THERE
            for name in sorted(needed.intersection(self._parameters)):
                raise ValueError(
                    f"{function.__name__} uses the notebook's `{name}`, which Run cannot "
                    f"change. Write p.{name}."
                )
        found = sorted(names.intersection(function.__globals__) - {"__name__"})
        return {name: function.__globals__[name] for name in found}


def _captured(function: FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _imported_by(function: FunctionType) -> dict[str, object]:
    """All of yours that its own import statements name. It is imported now."""
    found = {}
    for name in imported_in(function.__code__, function.__globals__.get("__package__")):
        with suppress(Exception):  # Running it says what is wrong.
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and _may_change(spec.name, spec.origin, spec.submodule_search_locations):
                found[name] = pkgutil.resolve_name(name)
    return found


def _is_yours(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    is_generated = module.startswith("namedtuple_")
    return not is_generated and _may_change(module, function.__code__.co_filename)


def _is_made_for_you(function: FunctionType) -> bool:
    """Whether a library made it around something of yours, as torch.func.grad(loss) does."""
    if function.__module__ == "collections":  # A named tuple's methods vary with Python's version.
        return False
    is_named = getattr(inspect.getmodule(function), function.__name__, None) is function
    return bool(function.__closure__) and not (is_named and _is_fixed(function))


def _name_in_library(thing: object) -> str | None:
    """That of an object such as scipy.stats.norm, whose state includes a global generator."""
    home = inspect.getmodule(type(thing)) if _is_fixed(type(thing)) else None
    return next((name for name, own in vars(home).items() if own is thing), None) if home else None


def _is_fixed(thing: object) -> bool:
    """Whether it belongs to a library."""
    home = vars(module) if (module := inspect.getmodule(thing)) else {"__name__": "__main__"}
    return not _may_change(home["__name__"], home.get("__file__"), home.get("__path__"))


def _may_change(module: str, file: str | None, folders: Iterable[str] | None = None) -> bool:
    """A replication counts as yours wherever it lies, so that a copy of it finds the same work."""
    places = [file] if file else folders or ()  # A package may have no __init__.py.
    return module.partition(".")[0] in ("__main__", "replications") or any(map(is_own, places))


def _library(module: str) -> str:
    """Of ours only the public part counts, so that moving a function outdates no shipped result."""
    return ".".join(module.split(".")[:2]) if module.startswith("analysis.") else module


def _members(thing: type | ModuleType) -> dict[str, object]:
    """Without what Python adds to a class, which differs between its versions."""
    members = {}
    for name, value in vars(thing).items():
        function = inspect.unwrap(value) if callable(value) else None
        is_added = name.startswith("__") or name in vars(thing).get("_fields", ())
        if not is_added or (isinstance(function, FunctionType) and _is_yours(function)):
            members[name] = value
    return members


@lru_cache(maxsize=4096)
def _names(code: CodeType, *operations: str) -> set[str]:
    """Only the compiler knows for certain which names are global."""
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    return {step.argval for step in steps if step.opname in operations}


def _source_of(code: CodeType) -> str | None:
    """Its text, unless the file or cell is gone, or was edited after Python had read it."""
    linecache.checkcache(code.co_filename)
    definitions, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    # Lambdas can share a line, so the one is the innermost whose body has all its operations.
    places = [(row, column or 0) for row, _, column, end in code.co_positions() if row and end]
    found = [
        node
        for node in definitions[code.co_name, code.co_firstlineno]
        if isinstance(node, ast.FunctionDef) or all(_holds(node.body, place) for place in places)
    ]
    return _bare_text(found[-1]) if found and places and code in compiled else None


@lru_cache(maxsize=256)
def _parsed(source: str) -> tuple[Mapping[tuple[str, int], list[Definition]], set[CodeType]]:
    """Its functions by name and first line, and all the code that it compiles to."""
    definitions: dict[tuple[str, int], list[Definition]] = defaultdict(list)
    try:
        tree = ast.parse(source)
        # A kernel compiles one statement at a time, which can give other code than the whole does.
        modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        compiled = {code for module in modules for code in codes_in(compile(module, "", "exec"))}
    except SyntaxError:
        return definitions, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min((each.lineno for each in node.decorator_list), default=node.lineno)
            definitions[node.name, first].append(node)
        elif isinstance(node, ast.Lambda):
            definitions["<lambda>", node.lineno].append(node)
    return definitions, compiled


def _holds(node: ast.expr, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno, node.end_col_offset)


def _bare_text(function: Definition) -> str:
    """Comments, docstrings and types decide no number. Defaults and decorators count by value."""
    function = copy.deepcopy(function)
    function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
    if isinstance(function, ast.FunctionDef):
        function.decorator_list = []
    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
            if ast.get_docstring(node):
                node.body = node.body[1:] or [ast.Pass()]
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(function)
