"""Tell whether two sources define the same protocol, on any machine and Python version."""

import ast
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from analysis.cache import keys
from analysis.cache.code import names_in


def fingerprint(folder: Path, experiment: str) -> str:
    """Of its protocol and all that this reaches in a replication, without claims and figure."""
    modules = {file.stem: _Module.of(file.read_text("utf-8")) for file in folder.glob("*.py")}
    waiting = [("__init__", experiment), ("__init__", f"{experiment}_")]
    texts, seen = defaultdict(list), set()
    while waiting:
        home, name = place = waiting.pop()
        if place in seen or home not in modules or name == "study":
            continue
        seen.add(place)
        if name in modules[home].imported:
            waiting.append(modules[home].imported[name])
        for text, uses in modules[home].defined.get(name, []):
            texts[name].append(text)
            waiting += [(home, used) for used in [f"{name}.finish", *uses]]
    return keys.of_values({name: sorted(own) for name, own in texts.items()})


class _Module(NamedTuple):
    defined: dict[str, list[tuple[str, list[str]]]]  # Each name's texts, and the globals they use.
    imported: dict[str, tuple[str, str]]  # The module that a name comes from, and its name there.

    @staticmethod
    @lru_cache(maxsize=256)
    def of(source: str) -> "_Module":
        module = _Module(defaultdict(list), {})
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.ImportFrom) and _is_from_a_sibling(statement):
                home = (statement.module or "").rpartition(".")[2]
                for alias in statement.names:
                    module.imported[alias.asname or alias.name] = home, alias.name
            for name in _bound_by(statement):
                alone = ast.fix_missing_locations(ast.Module([_bare(statement)], []))
                uses = names_in(compile(alone, "", "exec"))[0]
                module.defined[name].append((ast.unparse(statement), uses))
        return module


def _is_from_a_sibling(statement: ast.ImportFrom) -> bool:
    return statement.level == 1 or (statement.module or "").startswith("replications.")


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        decorators = map(ast.unparse, statement.decorator_list)
        return [name for name in decorators if name.endswith(".finish")] or [statement.name]
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else []
    targets = getattr(statement, "targets", targets)
    return [node.id for t in targets for node in ast.walk(t) if isinstance(node, ast.Name)]


def _bare(statement: ast.stmt) -> ast.stmt:
    """Docstrings, the types of a function and a `cost` decide no number."""
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or node.body
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "cost"]
    return statement
