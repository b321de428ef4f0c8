"""Check and redraw a notebook that is built on `Study`, by the tags of its cells."""

import ast
import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from analysis import catalogue
from analysis.catalogue import Cell
from analysis.notebook import definitions


def experiments(cells: list[Cell]) -> list[str]:
    """The Study's `experiments`, which may use lists defined above it."""
    known: dict[str, Any] = {"__builtins__": {}}
    for node in ast.walk(ast.parse("\n".join(catalogue.tagged(cells, "check")))):
        if isinstance(node, ast.Assign):
            with suppress(ValueError):
                known[ast.unparse(node.targets[0])] = ast.literal_eval(node.value)
        if isinstance(node, ast.keyword) and node.arg == "experiments":
            with suppress(NameError):
                return list(eval(ast.unparse(node.value), known))
    return []


def plan(
    notebook: Path, cells: list[Cell], given: dict[str, Any]
) -> tuple[Any, list[str], list[str]]:
    """Its checked parameters, the experiments that will run, and its notes."""
    with redirect_stdout(io.StringIO()):
        namespace = definitions.run(notebook, cells, "check", given)
    study = namespace.get("study")
    values = namespace | getattr(study, "parameters", {})
    return values, namespace.get("experiments", []), getattr(study, "notes", [])


def drawings(
    notebook: Path, cells: list[Cell], results: Mapping[str, Any], given: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """What each `figure` or `explorer` cell makes, with the first experiment that it asks for."""
    from analysis.notebook.drawing import gathered

    def get(experiment: str) -> Any:
        asked.extend({experiment} & results.keys())
        return results.get(experiment)

    def replay(source: str) -> Iterator[Any]:
        with redirect_stdout(printed := io.StringIO()):
            exec(compile(source, f"<cell of {notebook.name}>", "exec"), namespace)
        yield from [*shown, *printed.getvalue().splitlines()]

    namespace = given | {"study": SimpleNamespace(get=get, parameters=given)}
    for source in catalogue.tagged(cells, "figure", "explorer"):
        asked: list[str] = []
        shown: list[Any] = []
        namespace["display"] = shown.append
        made = gathered(replay(source), "")
        yield next(iter(asked), "overview"), made
