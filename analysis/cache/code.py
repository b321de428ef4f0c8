"""The hash of a function's source, with all of your own code and constants that it reaches."""

import ast
import builtins
import copy
import dis
import inspect
import linecache
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from analysis.cache import keys
from analysis.cache.watching import is_own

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
        self.imports: set[str] = set()  # The modules that its functions import as they run.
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
        if isinstance(thing, list | tuple | Mapping):
            return thing.items() if isinstance(thing, Mapping) else thing
        if isinstance(thing, partial):
            return thing.func, thing.args, thing.keywords
        if isinstance(thing, MethodType):
            return thing.__func__, thing.__self__
        if isinstance(thing, property):
            return [thing.fget]
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
        if isinstance(thing, FunctionType) and _is_yours(thing):
            # Where Python has no source, as for a string given to exec, the compiled code serves.
            source = self._source(thing.__code__) or thing.__code__
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            return source, thing.__defaults__, thing.__kwdefaults__, cells, self._globals(thing)
        if isinstance(thing, type | ModuleType):
            home = inspect.getmodule(thing)
            if home and not _may_change(home.__name__, vars(home).get("__file__")):
                return _library(home.__name__), thing.__name__
            return getattr(thing, "__bases__", ()), _members(thing)
        if inspect.isroutine(thing) or hasattr(thing, "__wrapped__"):
            library = _library(getattr(thing, "__module__", None) or "")
            return library, getattr(thing, "__qualname__", ""), getattr(thing, "__wrapped__", None)
        try:
            reduced = thing.__reduce_ex__(4)  # As pickle sees it. Nothing is ever unpickled.
        except TypeError:
            return [type(thing)]
        return [[*part] if isinstance(part, Iterator) else part for part in reduced]

    def _source(self, code: CodeType) -> str | None:
        if code not in known_sources:
            known_sources[code] = _source_of(code)
        return self.sources.setdefault(code, known_sources[code])

    def _globals(self, function: FunctionType) -> dict[str, object]:
        code = function.__code__
        names = _names(code, "LOAD_GLOBAL", "LOAD_NAME") - _names(code, "STORE_NAME")
        self.imports |= _names(code, "IMPORT_NAME")
        if function.__module__ == "__main__":
            self.undefined |= names - function.__globals__.keys() - _ALWAYS_THERE
            for name in sorted(names.intersection(self._parameters)):
                raise ValueError(
                    f"{function.__name__} uses the notebook's `{name}`, which Run cannot "
                    f"change. Write p.{name}."
                )
        return {
            name: function.__globals__[name] for name in sorted(names & {*function.__globals__})
        }


def _is_yours(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    is_generated = module.startswith("namedtuple_")
    return not is_generated and _may_change(module, function.__code__.co_filename)


def _may_change(module: str, file: str | None) -> bool:
    """A replication counts as yours wherever it lies, so that a copy of it finds the same work."""
    return module.partition(".")[0] in ("__main__", "replications") or is_own(file)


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
    steps = (step for inner in _codes_in(code) for step in dis.get_instructions(inner))
    return {step.argval for step in steps if step.opname in operations}


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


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
        compiled = {code for module in modules for code in _codes_in(compile(module, "", "exec"))}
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
