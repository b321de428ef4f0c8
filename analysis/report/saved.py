"""Redraw a saved result with its experiments' own figures, and compute nothing."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import xarray as xr

from analysis import catalogue, results
from analysis.legacy import notebooks as legacy
from analysis.notebook import claims, definitions, tables

Source = str | os.PathLike[str]


class Saved:
    """The result of a notebook, a sweep, a tracker or `inspect`, or the path of one."""

    def __init__(self, result: Source | xr.DataTree, notebook: Source | None) -> None:
        self.tree = tree = result if isinstance(result, xr.DataTree) else results.load(result)
        children = getattr(tree, "children", {})
        self.is_tracked = (
            bool(children) and "parameters" not in tree.attrs and "step" in tree.coords
        )
        if not (self.is_tracked or (children and "parameters" in tree.attrs)):
            raise ValueError(
                f"{'This' if result is tree else result} is no notebook's result. Give a .nc file "
                "that a notebook or a tracker saved."
            )
        self.parameters = json.loads(tree.attrs.get("parameters", "{}"))
        self.groups = {name: node.to_dataset() for name, node in children.items()}
        self.claims = self.groups.pop("claims", claims.to_dataset([]))
        self.is_sweep, self.undrawn = "grid" in tree.attrs, list[str]()
        named = tree.attrs.get("notebook")
        known = named in catalogue.EVERY_NOTEBOOK
        self.original = named if known else catalogue.most_like(frozenset(self.parameters))
        # Never a notebook that lies beside the result: opening a file must not run its code.
        self.notebook = catalogue.find(str(notebook or self.original))

    def drawings(self) -> Iterator[tuple[str, Any]]:
        """The name and `Drawing` of each experiment in the result, and then of each view."""
        from analysis.plotting import note_names

        note_names([self.tree, self.parameters])
        if self.is_tracked:
            from analysis.tracking.plots import plot_group

            for name, group in self.groups.items():
                yield name, _drawing(partial(plot_group, name, group), "Along the training.")
        else:
            yield from self._of_sweep() if self.is_sweep else self._of_notebook()

    def _of_sweep(self) -> Iterator[tuple[str, Any]]:
        from analysis.report.plots import plot_effects

        grid = json.loads(self.tree.attrs["grid"])
        for name, group in self.groups.items():
            if (own := (self.claims.experiment == name).any([*grid])).any():
                caption = "Each claim's effect, with its 95% interval, at every point of the sweep."
                yield (
                    name,
                    _drawing(
                        partial(plot_effects, self.claims.isel(claim=own.values), grid), caption
                    ),
                )
            else:
                yield name, _plainly(group)

    def _of_notebook(self) -> Iterator[tuple[str, Any]]:
        from analysis.notebook.drawing import drawn
        from analysis.notebook.experiments import SkippedError
        from analysis.resume.reading import Reader
        from analysis.resume.store import Store

        cells = catalogue.cells(self.notebook)
        given = definitions.defaults(self.notebook, cells) | self.parameters
        if not catalogue.experiments(cells):
            yield from legacy.drawings(self.notebook, cells, self.groups, given)
            return
        # A plain Reader has no data and no model, and so never opens what a parameter names.
        study = definitions.load(self.notebook, cells, {})
        p = Reader(given | {"device": "cpu"}, Store())
        for name in [name for name in study.experiments | self.groups if name in self.groups]:
            self.undrawn += [name] * (name not in study.experiments)
            draw, group = getattr(study.experiments.get(name), "draw", None), self.groups[name]
            yield name, drawn(draw, group.copy(), p) if draw else _plainly(group)
        for name, view in study.views.items():
            with suppress(SkippedError):
                yield name, drawn(view.draw, self.groups, p)


def _drawing(draw: Callable[[], Any], caption: str) -> Any:
    from analysis.notebook.drawing import gathered

    def drawing() -> Iterator[Any]:
        yield draw()

    return gathered(drawing(), caption)


def _plainly(group: xr.Dataset) -> Any:
    from analysis.report.plots import plot_group

    return _drawing(partial(plot_group, group), "Its numbers, in a standard layout.")


def reopen(path: Source | xr.DataTree, notebook: Source | None = None) -> list[Any]:
    """In Jupyter, show a result's figures, explorers and claims. Returns the explorers.

    The result, or its file, is a notebook's, a sweep's, a tracker's or that of `inspect`. It needs
    neither the data nor the model. `notebook` names an edited copy that made the result.
    """
    from IPython.display import HTML, Image, display

    saved, explorers = Saved(path, notebook), _Quiet()
    for name, made in saved.drawings():
        if made.figures or made.findings or made.explorers:
            heading = tables.paragraphs([name], "font-weight:bold") + tables.findings(made.opening)
            pictures = map(Image, made.pictures())
            for thing in [
                HTML(tables.block(heading)),
                *pictures,
                *made.explorers,
                HTML(tables.block(made.html())),
            ]:
                display(thing)
            explorers += made.explorers
    notes = json.loads(saved.tree.attrs.get("notes", "[]"))
    if saved.claims.claim.size and not saved.is_sweep:
        display(HTML(claims.to_html(saved.claims, notes)))
    elif notes:
        tables.show([], notes)
    return explorers


class _Quiet(list[Any]):
    def _ipython_display_(self) -> None:
        """They have been shown already."""
