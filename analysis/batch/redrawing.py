"""Redraw a saved result with its notebook's `figure` and `explorer` cells, and compute nothing."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import results
from analysis.batch import catalogue
from analysis.batch.planning import defaults


class Saved:
    """Stands in for the Study. `last` is the first experiment that the present cell found."""

    def __init__(
        self, path: str | os.PathLike[str], notebook: str | os.PathLike[str] | None
    ) -> None:
        self.tree = results.load(path)
        if "parameters" not in self.tree.attrs or "claims" not in getattr(
            self.tree, "children", ()
        ):
            raise ValueError(
                f"{path} is no notebook's result. Give a .nc file that a notebook saved."
            )
        self.parameters = json.loads(self.tree.attrs["parameters"])
        self.is_sweep = "grid" in self.tree.attrs
        self.original = _origin(self.parameters)
        # Never a notebook that lies beside the result: opening a file must not run its code.
        self.notebook = catalogue.find(str(notebook or self.original))
        self.last: str | None = None

    def get(self, experiment: str) -> xr.Dataset | None:
        if experiment not in self.tree.children:
            return None
        self.last = self.last or experiment
        return self.tree[experiment].to_dataset()

    def replay(self, *tags: str, **names: Any) -> Iterator[str | None]:
        """Run the cells with these tags, and after each yield the experiment that it drew."""
        cells = catalogue.cells(self.notebook)
        namespace = defaults(self.notebook, cells) | self.parameters | names | {"study": self}
        for source in catalogue.tagged(cells, *tags):
            self.last = None
            exec(compile(source, f"<cell of {self.notebook.name}>", "exec"), namespace)
            yield self.last


def reopen(
    path: str | os.PathLike[str], notebook: str | os.PathLike[str] | None = None
) -> list[Any]:
    """In Jupyter, show a saved result's figures, explorers and claims. Returns the explorers.

    It needs neither the data nor the model. `notebook` names an edited copy that made the result.
    """
    import matplotlib.pyplot as plt
    from IPython.display import HTML, display

    from analysis.notebook import claims, widgets

    saved, explorers = Saved(path, notebook), _Quiet()
    if saved.is_sweep:
        raise ValueError(
            f"{path} is a whole sweep. Reopen a point, from {Path(path).with_suffix('')}."
        )

    def show(thing: Any) -> None:
        explorers.extend([thing] * isinstance(thing, widgets.Explorer))
        display(thing)

    before = plt.get_fignums()
    for _ in saved.replay("figure", "explorer", display=show):
        for number in {*plt.get_fignums()} - {*before}:
            display(plt.figure(number))
            plt.close(number)
    notes = json.loads(saved.tree.attrs.get("notes", "[]"))
    display(HTML(claims.to_html(saved.tree["claims"].to_dataset(), notes)))
    return explorers


class _Quiet(list[Any]):
    def _ipython_display_(self) -> None:
        """They have been shown already."""


def _origin(parameters: dict[str, Any]) -> str:
    """The shipped notebook whose parameters are most like these."""

    def likeness(name: str) -> float:
        path = catalogue.find(name)
        declared = defaults(path, catalogue.cells(path)).keys()
        return len(declared & parameters.keys()) / len(declared | parameters.keys())

    return max(catalogue.EVERY_NOTEBOOK, key=likeness)
