"""Describe notebooks from their source, without the seconds that running a cell would take."""

import ast
import re
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.batch import catalogue


def describe(notebook: Path, *, in_full: bool) -> str:
    """Its question, experiments, presets and parameters; `in_full` with their values and help."""
    cells = catalogue.cells(notebook)
    lines = "\n".join(catalogue.tagged(cells, "parameters")[:1]).splitlines()
    found = filter(None, (re.match(r"(\w+)(?::[^=]+)? = (.*?)(?:  # (.*))?$", x) for x in lines))
    parameters = {match[1]: (match[2], match[3] or "") for match in found}
    original = parameters.get("result_name", [notebook.stem])[0].strip("\"'")
    title = next((c["source"] for c in cells if c["source"].startswith("# ")), "")
    parts = [f"{notebook.stem}: {title.splitlines()[0][2:]}" if title else notebook.stem]
    listed = {
        "experiments": _experiments("\n".join(catalogue.tagged(cells, "check"))),
        "presets": catalogue.presets(notebook, original),
        "parameters": [] if in_full else parameters,
    }
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "    "}
    parts += [textwrap.fill(f"{k}: {', '.join(v)}", 100, **indents) for k, v in listed.items()]
    for name, (value, meaning) in parameters.items() if in_full else ():
        parts.append(f"    {name} = {value}".ljust(40) + f"  {meaning}")
    return "\n".join(parts)


def _experiments(source: str) -> list[str]:
    """The `experiments` of the Study, which may use lists defined above it."""
    known: dict[str, Any] = {"__builtins__": {}}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign):
            with suppress(ValueError):
                known[ast.unparse(node.targets[0])] = ast.literal_eval(node.value)
        if isinstance(node, ast.keyword) and node.arg == "experiments":
            with suppress(NameError):
                return list(eval(ast.unparse(node.value), known))
    return []
