"""Where a study is defined: in a replication, or in cells, which are loaded without a run."""

import ast
import linecache
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import create_model

from analysis import catalogue, files
from analysis.cache import keys
from analysis.catalogue import Cell
from analysis.notebook.live import LiveStudy
from analysis.notebook.parameters import Common, ParameterError
from analysis.notebook.study import Cells, cells_of

_DEFINING = ("check", "definitions", "explorer")
_COMMON_KINDS = get_type_hints(Common, include_extras=True)


class Replication(LiveStudy):
    """Its experiments run at their defaults, until a notebook calls `begin`.

    `name` is that of its notebook and of its folder, and `key` that of the experiment whose figure
    opens the report. `takes` is as for `begin`.
    """

    name: str

    def __init__(self, name: str, *, key: str, takes: Collection[str] = ()) -> None:
        super().__init__({})
        self.name, self.key, self.takes = name, key, takes
        self._fields: dict[str, Any] = {}
        self._model: Any = None
        home = getattr(sys.modules.get("replications"), "__path__", [catalogue.REPLICATIONS])
        self.folder = Path(home[0], name)
        self._as_imported = files.digest(self.folder)
        self.parameter("result_name", name, "The result's file name, without .nc.")

    def parameter(self, name: str, default: Any, meaning: str, kind: Any = None) -> None:
        """Declare a parameter. One that every notebook has, such as `steps`, needs no `kind`."""
        if kind is None and name not in _COMMON_KINDS:
            raise ValueError(f"Give the parameter {name} a kind, such as kinds.Positive.")
        self._fields[name] = kind or _COMMON_KINDS[name], ...
        self.defaults[name], self.meanings[name] = default, meaning
        self._model = None

    def answer(self, function: Callable[..., str]) -> None:
        """function(results, p) answers the notebook's question in a sentence or two of numbers.

        `results` holds the finished experiments by name, and the `key` one is among them.
        """
        self.summarise = function

    def begin(self, namespace: MutableMapping[str, Any]) -> None:
        """From now on, take the parameters from the notebook with these `globals()`."""
        self.namespace, namespace["__study__"] = namespace, self
        self.store = namespace.get("__store__") or self.store

    @property
    def declared(self) -> Any:  # type: ignore[override]
        self._model = self._model or create_model("Parameters", **self._fields)
        return self._model

    @property
    def cells(self) -> Cells:
        """Where the kernel's own notebook is unknown, the shipped one stands in for it."""
        found = super().cells
        if found.is_own or self.name not in catalogue.EVERY_NOTEBOOK:
            return found
        return cells_of(catalogue.find(self.name), is_own=False)

    def values(self, **changes: Any) -> dict[str, Any]:
        if self.namespace.get("get_ipython") and files.digest(self.folder) != self._as_imported:
            raise ParameterError(
                f"A file in {self.folder} was edited, and this kernel still has the old code. "
                "Restart the kernel. Finished work that the edit does not reach is kept."
            )
        return super().values(**changes)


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
