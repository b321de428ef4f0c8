"""Redraw a saved result with its experiments' own figures, and compute nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis import catalogue, results
from analysis.legacy import notebooks as legacy
from analysis.notebook import claims, definitions, tables


class Saved:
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
        self.original = definitions.original(frozenset(self.parameters))
        # Never a notebook that lies beside the result: opening a file must not run its code.
        self.notebook = catalogue.find(str(notebook or self.original))

    def drawings(self) -> Iterator[tuple[str, Any]]:
        """The name and `Drawing` of each experiment in the result, and then of each view."""
        from analysis.notebook.drawing import drawn
        from analysis.notebook.experiments import SkippedError
        from analysis.resume.reading import Reader
        from analysis.resume.store import Store

        cells = catalogue.cells(self.notebook)
        given = definitions.defaults(self.notebook, cells) | self.parameters
        found = {name: node.to_dataset() for name, node in self.tree.children.items()}
        del found["claims"]
        if not catalogue.experiments(cells):
            yield from legacy.drawings(self.notebook, cells, found, given)
            return
        # A plain Reader has no data and no model, and so never opens what a parameter names.
        study, p = (
            definitions.load(self.notebook, cells, {}),
            Reader(given | {"device": "cpu"}, Store()),
        )
        for name in [name for name in study.experiments if name in found]:
            yield name, drawn(study.experiments[name].draw, found[name].copy(), p)
        for name, view in study.views.items():
            with suppress(SkippedError):
                yield name, drawn(view.draw, found, p)


def reopen(
    path: str | os.PathLike[str], notebook: str | os.PathLike[str] | None = None
) -> list[Any]:
    """In Jupyter, show a saved result's figures, explorers and claims. Returns the explorers.

    It needs neither the data nor the model. `notebook` names an edited copy that made the result.
    """
    from IPython.display import HTML, Image, display

    saved, explorers = Saved(path, notebook), _Quiet()
    if saved.is_sweep:
        raise ValueError(
            f"{path} is a whole sweep. Reopen a point, from {Path(path).with_suffix('')}."
        )
    for name, made in saved.drawings():
        if made.figures or made.findings or made.explorers:
            heading, words = (
                tables.paragraphs([name], "font-weight:bold"),
                tables.block(made.html()),
            )
            for thing in [
                HTML(heading),
                *map(Image, made.pictures()),
                *made.explorers,
                HTML(words),
            ]:
                display(thing)
            explorers += made.explorers
    notes = json.loads(saved.tree.attrs.get("notes", "[]"))
    display(HTML(claims.to_html(saved.tree["claims"].to_dataset(), notes)))
    return explorers


class _Quiet(list[Any]):
    def _ipython_display_(self) -> None:
        """They have been shown already."""
