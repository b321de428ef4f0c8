"""Redraw a saved result with its experiments' own figures, and compute nothing."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import xarray as xr

from analysis import catalogue, results
from analysis.notebook import claims, definitions, tables
from analysis.notebook.parameters import Common

if TYPE_CHECKING:  # These bring torch and matplotlib, which a finished run does without.
    from analysis.cache.steps import Reader
    from analysis.notebook.drawing import Drawing
    from analysis.notebook.live import LiveStudy

Source = str | os.PathLike[str]
Painter = Callable[[], "Drawing"]


class ForeignError(ValueError):
    """The file is whole, but is none of our results."""


class Saved:
    """The result of a notebook, a sweep, a tracker or `inspect`, or the path of one."""

    def __init__(self, result: Source | xr.DataTree, notebook: Source | None) -> None:
        self.tree = tree = result if isinstance(result, xr.DataTree) else results.load(result)
        children = getattr(tree, "children", {})
        self.is_tracked = "parameters" not in tree.attrs and "step" in tree.coords
        if not (children and (self.is_tracked or "parameters" in tree.attrs)):
            raise ForeignError(
                f"{'This' if result is tree else result} is no notebook's result. Give a .nc file "
                "that a notebook or a tracker saved."
            )
        self.parameters = json.loads(tree.attrs.get("parameters", "{}"))
        self.groups = {name: node.to_dataset() for name, node in children.items()}
        self.claims = self.groups.pop("claims", claims.to_dataset([]))
        self.is_sweep, self.undrawn = "grid" in tree.attrs, list[str]()
        named = tree.attrs.get("notebook")
        self.original = named if named in catalogue.EVERY_NOTEBOOK else _guessed(self.parameters)
        # Never a notebook that lies beside the result: opening a file must not run its code.
        source = notebook or self.original
        self.notebook = catalogue.find(str(source)) if source else None
        self.cells = catalogue.cells(self.notebook) if self.notebook else []

    @cached_property
    def study(self) -> "LiveStudy":
        """It is empty without a notebook, and for a notebook of version 0.1."""
        from analysis.notebook.live import LiveStudy

        if self.notebook and catalogue.experiments(self.cells):
            return definitions.load(self.notebook, self.cells, {})
        return LiveStudy({})

    @cached_property
    def values(self) -> dict[str, Any]:
        """Its parameters, and the defaults of those that the notebook has gained since."""
        if self.notebook and not self.study.defaults:
            return definitions.defaults(self.notebook, self.cells) | self.parameters
        return self.study.defaults | self.parameters

    @property
    def p(self) -> "Reader":
        """A plain Reader has no data and no model, and so never opens what a parameter names."""
        from analysis.cache.steps import Reader
        from analysis.cache.store import Store

        return Reader(self.values | {"device": "cpu"}, Store())

    def drawings(self) -> Iterator[tuple[str, "Drawing"]]:
        """The name and drawing of each experiment in the result, and then of each view."""
        from analysis.notebook.experiments import SkippedError

        for name, paint in self.painters():
            with suppress(SkippedError):
                yield name, paint()

    def painters(self) -> Iterator[tuple[str, Painter]]:
        """As `drawings`, but each draws when it is called. A view may raise a SkippedError."""
        from analysis.notebook.drawing import drawn
        from analysis.plotting import note_names
        from analysis.tracking import plots

        note_names([self.tree, self.parameters])
        if self.is_tracked:
            for name, group in self.groups.items():
                plot = partial(plots.plot_group, name, group)
                yield name, partial(_drawing, plot, plots.caption(name, group))
        elif self.is_sweep:
            yield from ((name, partial(self._along_grid, name)) for name in self.groups)
        else:
            experiments = self.study.experiments
            self.undrawn = [name for name in self.groups if name not in experiments]
            for name in [*(name for name in experiments if name in self.groups), *self.undrawn]:
                if name in experiments and (draw := experiments[name].draw):
                    yield name, partial(drawn, draw, self.groups[name].copy(), self.p)
                else:
                    yield name, partial(self.plainly, name)
            for name, view in self.study.views.items():
                yield name, partial(drawn, view.draw, self.groups, self.p)

    def plainly(self, name: str) -> "Drawing":
        from analysis.report.plots import plot_group

        plot = partial(plot_group, self.groups[name])
        return _drawing(plot, "Its numbers, in a standard layout.")

    def _along_grid(self, name: str) -> "Drawing":
        from analysis.report.plots import plot_effects

        grid = json.loads(self.tree.attrs["grid"])
        if not (is_own := (self.claims.experiment == name).any([*grid])).any():
            return self.plainly(name)
        caption = "Each claim's effect, with its 95% interval, at every point of the sweep."
        return _drawing(partial(plot_effects, self.claims.isel(claim=is_own.values), grid), caption)


def _guessed(parameters: dict[str, Any]) -> str | None:
    """The shipped notebook that has most of these parameters, besides those that all have."""
    if not (own := parameters.keys() - Common.model_fields.keys()):
        return None
    notebook = catalogue.find(catalogue.most_like(frozenset(parameters)))
    declared = catalogue.parameters(notebook, catalogue.cells(notebook))
    return notebook.stem if len(own & declared.keys()) > len(own) / 2 else None


def _drawing(draw: Callable[[], object], caption: str) -> "Drawing":
    from analysis.notebook.drawing import gathered

    def drawing() -> Iterator[object]:
        yield draw()

    return gathered(drawing(), caption)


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
        remarks = tables.paragraphs([claims.NOTE, *notes])
        display(HTML(tables.block(tables.of_claims(saved.claims) + remarks)))
    elif notes:
        tables.show([], notes)
    return explorers


class _Quiet(list[Any]):
    def _ipython_display_(self) -> None:
        """They have been shown already."""
