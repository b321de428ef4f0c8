"""A study whose parameters and experiments are declared in modules, outside its notebook."""

import sys
from collections.abc import Callable, Collection, MutableMapping
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import create_model

from analysis import catalogue, files
from analysis.notebook import parameters
from analysis.notebook.live import LiveStudy
from analysis.notebook.parameters import Common, ParameterError

_COMMON_KINDS = get_type_hints(Common, include_extras=True)


class Replication(LiveStudy):
    """Its experiments run at their defaults, until a notebook calls `begin`.

    `name` is that of its notebook and of its folder, and `key` that of the experiment whose figure
    opens the report. `takes` is as for `begin`.
    """

    name: str
    folder: Path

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
    def cells(self) -> parameters.Cells:
        in_view = catalogue.in_view(self.name) or self.defaults
        return parameters.Cells(self.namespace, self.declared, in_view, self.meanings)

    def values(self, **changes: Any) -> dict[str, Any]:
        if self.namespace.get("get_ipython") and self._is_edited():
            raise ParameterError(
                f"A file in {self.folder} was edited, and this kernel still has the old code. "
                "Restart the kernel. Finished work that the edit does not reach is kept."
            )
        return super().values(**changes)

    def _is_edited(self) -> bool:
        return files.digest(self.folder) != self._as_imported
