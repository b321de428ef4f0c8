"""Tell whether two sets of cells define the same protocol, on any machine and Python version."""

import ast
from collections.abc import Iterable
from functools import lru_cache

from analysis import fingerprints
from analysis.resume.code import names_in


def fingerprint(cells: Iterable[str], experiment: str) -> str:
    """Of its protocol and all definitions that this reaches, without comments, claims and figure.

    `cells` are sources in the order of running, so the last definition of a name counts.
    """
    defined = {name: found for cell in cells for name, found in _definitions(cell).items()}
    defined.pop("study", None)  # It would bring in every parameter's declaration.
    waiting, texts = [f"{experiment}_" if f"{experiment}_" in defined else experiment], {}
    while waiting:
        if (name := waiting.pop()) in defined and name not in texts:
            texts[name], uses = defined[name]
            waiting += [*uses, f"{name}.finish"]
    return fingerprints.of_values(texts)


@lru_cache(maxsize=256)
def _definitions(cell: str) -> dict[str, tuple[str, list[str]]]:
    """By name: the text, and the globals that it uses."""
    found = {}
    try:
        for statement in ast.parse(cell).body:
            for name in _bound_by(statement):
                code = compile(ast.Module([_bare(statement)], []), "", "exec")
                found[name] = ast.unparse(statement), names_in(code)[0]
    except SyntaxError:  # A kernel's history holds failed cells too.
        return {}
    return found


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef) and statement.name == "_":
        return [*map(ast.unparse, statement.decorator_list)]
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [node.id for t in targets for node in ast.walk(t) if isinstance(node, ast.Name)]


def _bare(statement: ast.stmt) -> ast.stmt:
    """Docstrings and a `cost` decide no number."""
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:] or node.body
        elif isinstance(node, ast.Call):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "cost"]
    return statement
