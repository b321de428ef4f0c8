"""Tell whether two sources define the same protocol, on any machine and Python version."""

import ast
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from analysis import fingerprints
from analysis.resume.code import names_in


def fingerprint(folder: Path, experiment: str) -> str:
    """Of its protocol and all that this reaches in a replication, without claims and figure."""
    defined = defaultdict(list)
    for file in folder.glob("*.py"):
        for name, text, uses in _definitions(file.read_text("utf-8")):
            defined[name].append((text, uses))
    defined.pop("study", None)
    waiting, texts = [f"{experiment}_" if f"{experiment}_" in defined else experiment], {}
    while waiting:
        if (name := waiting.pop()) in defined and name not in texts:
            texts[name] = sorted(text for text, _ in defined[name])
            waiting += [f"{name}.finish", *(used for _, uses in defined[name] for used in uses)]
    return fingerprints.of_values(texts)


@lru_cache(maxsize=256)
def _definitions(source: str) -> list[tuple[str, str, list[str]]]:
    """The name and the text of each, and the globals that it uses."""
    found = []
    for statement in ast.parse(source).body:
        for name in _bound_by(statement):
            code = compile(
                ast.fix_missing_locations(ast.Module([_bare(statement)], [])), "", "exec"
            )
            found.append((name, ast.unparse(statement), names_in(code)[0]))
    return found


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
