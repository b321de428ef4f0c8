"""Load a notebook's definitions without running or showing anything."""

import ast
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from analysis import catalogue
from analysis.catalogue import Cell

_DEFINING = ("check", "definitions", "explorer")


def defaults(notebook: Path, cells: list[Cell]) -> dict[str, Any]:
    namespace = run(notebook, cells, "parameters", {})
    if missing := [name for name in ("output_dir", "result_name") if name not in namespace]:
        raise ValueError(f"{notebook} must define {' and '.join(missing)} among its parameters.")
    return {name: value for name, value in namespace.items() if not name.startswith("_")}


@cache
def original(parameters: frozenset[str]) -> str:
    """The shipped notebook whose parameters are most like these."""

    def likeness(name: str) -> float:
        path = catalogue.find(name)
        declared = defaults(path, catalogue.cells(path)).keys()
        return len(declared & parameters) / len(declared | parameters)

    return max(catalogue.EVERY_NOTEBOOK, key=likeness)


def load(notebook: Path, cells: list[Cell], parameters: Mapping[str, Any]) -> Any:
    """Its `LiveStudy`. The last expression of a cell is what the cell shows, and is left out."""
    history = catalogue.tagged(cells, "parameters")
    namespace = defaults(notebook, cells) | {**parameters, "__name__": "__main__", "In": history}
    tags = [*_DEFINING, *(f"experiment:{name}" for name in catalogue.experiments(cells))]
    for source in catalogue.tagged(cells, *tags):
        try:
            module = ast.parse(source)
            if module.body and isinstance(module.body[-1], ast.Expr):
                module.body.pop()
            exec(compile(module, f"<cell of {notebook.name}>", "exec"), namespace)
        except Exception as error:
            raise ValueError(f"{notebook.stem}: a defining cell fails with {error!r}") from error
    if "__study__" not in namespace:
        raise ValueError(f"{notebook} has no cell tagged 'check' that begins a study.")
    return namespace["__study__"]


def run(notebook: Path, cells: list[Cell], tag: str, namespace: dict[str, Any]) -> dict[str, Any]:
    if not (sources := catalogue.tagged(cells, tag)):
        raise ValueError(f"{notebook} has no cell tagged {tag!r}. Start from `analysis copy`.")
    try:
        exec(compile("\n".join(sources), f"<{tag} cell>", "exec"), namespace)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{notebook.stem}: {error}") from None
    except Exception as error:
        raise ValueError(f"{notebook.stem}: its {tag} cell fails with {error!r}") from None
    return namespace
