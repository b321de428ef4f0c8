"""Load a notebook's definitions without running or showing anything."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from analysis import catalogue
from analysis.cache import keys
from analysis.catalogue import Cell
from analysis.notebook.live import LiveStudy
from analysis.notebook.parameters import Cells

_DEFINING = ("check", "definitions", "explorer")


def defaults(notebook: Path, cells: list[Cell]) -> dict[str, Any]:
    """Of every parameter, whether it stands in the parameters cell or in the replication."""
    namespace = _parameters(notebook, cells)
    assigned = catalogue.assigned("\n".join(catalogue.tagged(cells, "parameters")))
    found = {name: namespace[name] for name in assigned if not name.startswith("_")}
    if catalogue.replication(cells):
        found = load(notebook, cells, {}).defaults | found
    if missing := [name for name in ("output_dir", "result_name") if name not in found]:
        raise ValueError(f"{notebook} must define {' and '.join(missing)} among its parameters.")
    return found


def load(notebook: Path, cells: list[Cell], parameters: Mapping[str, Any]) -> LiveStudy:
    """Its `LiveStudy`. The last expression of a cell is what the cell shows, and is left out."""
    tags = [*_DEFINING, *(f"experiment:{name}" for name in catalogue.experiments(cells))]
    namespace: dict[str, Any] = _parameters(notebook, cells) | {
        **parameters,
        "__cells__": Cells(cells),
    }
    defined = _needed_first(cells)
    with _importing(catalogue.replications_of(notebook)):
        for source in catalogue.tagged(cells, *tags):
            if source not in defined:
                _define(notebook, source, namespace)
    if "__study__" not in namespace:
        raise ValueError(f"{notebook} has no cell tagged 'check' that begins a study.")
    return namespace["__study__"]


def _parameters(notebook: Path, cells: list[Cell]) -> dict[str, Any]:
    if not (sources := catalogue.tagged(cells, "parameters")):
        raise ValueError(f"{notebook} has no cell tagged 'parameters'. Start from `analysis copy`.")
    namespace = {"__name__": "__main__"}
    for source in [*_needed_first(cells), *sources]:
        _define(notebook, source, namespace)
    return namespace


def _needed_first(cells: list[Cell]) -> list[str]:
    """The cells above the parameters that define something for them, such as a model's class."""
    tags = [cell["metadata"]["tags"] for cell in cells]
    end = next((i for i, own in enumerate(tags) if "parameters" in own), 0)
    used = catalogue.used(cells[end]["source"]) if end else set()
    return [
        cell["source"]
        for cell, own in zip(cells[:end], tags, strict=False)
        if cell["cell_type"] == "code" and catalogue.TOY not in own
        if "definitions" in own or used & catalogue.bound(cell["source"])
    ]


def _define(notebook: Path, source: str, namespace: dict[str, Any]) -> None:
    # As a kernel does, so that the source of its functions can be hashed.
    name = f"<cell {keys.of_values(source)[:12]} of {notebook.name}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    try:
        module = ast.parse(source)
        if module.body and isinstance(module.body[-1], ast.Expr):
            module.body.pop()
        exec(compile(module, name, "exec"), namespace)
    except Exception as error:
        message = f"{notebook.stem}: a defining cell fails with {error!r}."
        if isinstance(error, NameError):
            message += " Tag the cell that defines it 'definitions', and put it above."
        raise ValueError(message) from error


@contextmanager
def _importing(folder: Path) -> Iterator[None]:
    """In the block, `replications` is a new import of this folder.

    So each study is its own, as in a kernel of its own, and one that is live here is not touched.
    """

    def take_out() -> dict[str, Any]:
        names = [name for name in sys.modules if catalogue.is_replication(name)]
        return {name: sys.modules.pop(name) for name in names}

    before = take_out()
    try:
        if spec := spec_from_file_location("replications", folder / "__init__.py"):
            sys.modules["replications"] = module_from_spec(spec)
        yield
    finally:
        take_out()
        sys.modules.update(before)
