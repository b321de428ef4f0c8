"""Redraw a saved result with its experiments' own figures, and compute nothing."""

import json
import os
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from IPython.display import HTML, Image, display
from matplotlib.axes import Axes

from analysis import catalogue, plotting, results
from analysis.cache.steps import Reader
from analysis.cache.store import Store
from analysis.notebook import claims, definitions, tables
from analysis.notebook.experiments import SkippedError
from analysis.notebook.live import LiveStudy
from analysis.notebook.parameters import Common
from analysis.notebook.sheets import Drawing, drawn, gathered
from analysis.notebook.widgets import Explorer
from analysis.tracking import plots

Source = str | os.PathLike[str]
Painter = Callable[[], Drawing]


class ForeignError(ValueError):
    """The file is whole, but is none of our results."""


class Saved:
    """The result of a notebook, a sweep, a tracker or `inspect`, or the path of one."""

    def __init__(self, result: Source | xr.DataTree, notebook: Source | None) -> None:
        self.tree = tree = result if isinstance(result, xr.DataTree) else results.load(result)
        children = getattr(tree, "children", {})
        self.is_tracked = "parameters" not in tree.attrs and "step" in tree.coords
        self.is_sweep = "grid" in tree.attrs
        if not (children and (self.is_tracked or "parameters" in tree.attrs)):
            raise ForeignError(
                f"{'This' if result is tree else result} is no notebook's result. Give a .nc file "
                "that a notebook or a tracker saved."
            )
        self.parameters = json.loads(tree.attrs.get("parameters", "{}"))
        self.groups = {name: node.to_dataset() for name, node in children.items()}
        self.claims = self.groups.pop("claims", claims.to_dataset([]))
        self.original = tree.attrs.get("notebook")
        if self.original not in catalogue.EVERY_NOTEBOOK:
            self.original = _notebook_with(frozenset(self.parameters))
        self.study, self.title = LiveStudy({}), ""
        self._defaults: dict[str, Any] = {}
        # Never a notebook that lies beside the result: opening a file must not run its code.
        if source := notebook or self.original:
            path = catalogue.find(str(source))
            cells = catalogue.runnable_cells(path)
            self.study, self.title = definitions.load(path, cells, {}), catalogue.title(cells)
            self._defaults = self.study.defaults or definitions.defaults(path, cells)
        unknown = [name for name in self.groups if name not in self.study.experiments]
        self.undrawn = [] if self.is_tracked or self.is_sweep else unknown

    @property
    def p(self) -> Reader:
        """Its parameters, and the defaults of those that the notebook has gained since.

        A plain Reader has no data and no model, and so never opens what a parameter names.
        """
        return Reader(self._defaults | self.parameters | {"device": "cpu"}, Store())

    def drawings(self, only: Collection[str] = ()) -> Iterator[tuple[str, Drawing]]:
        """The name and drawing of each experiment in the result, and then of each view."""
        for name, paint in self.painters():
            if name in only or not only:
                with suppress(SkippedError):
                    yield name, paint()

    def painters(self) -> Iterator[tuple[str, Painter]]:
        """As `drawings`, but each draws when it is called. A view may raise a SkippedError."""
        plotting.note_names([self.tree, self.parameters])
        for name in dict.fromkeys([*self.study.experiments, *self.groups]):
            if name in self.groups:
                yield name, partial(self._draw, name)
        if not self.is_sweep:
            for name, view in self.study.views.items():
                yield name, partial(drawn, view.draw, self.groups, self.p)

    def _draw(self, name: str) -> Drawing:
        group, experiment = self.groups[name], self.study.experiments.get(name)
        if self.is_tracked:
            return _drawing(lambda: plots.plot_group(name, group), plots.caption(name, group))
        if self.is_sweep:
            grid = json.loads(self.tree.attrs["grid"])
            own = self.claims.isel(claim=(self.claims.experiment == name).any([*grid]).values)
            if own.sizes["claim"]:
                caption = "Each claim's effect, with its 95% interval, at every point of the sweep."
                return _drawing(lambda: _plot_effects(own, grid), caption)
        elif experiment and experiment.draw:
            return drawn(experiment.draw, group.copy(), self.p)
        return self.plainly(name)

    def plainly(self, name: str) -> Drawing:
        caption = "Its numbers, in a standard layout."
        return _drawing(lambda: _plot_numbers(self.groups[name]), caption)


@cache
def _notebook_with(parameters: frozenset[str]) -> str | None:
    """For an older result, which names none: the shipped notebook that has most of these."""
    if not (own := parameters - Common.model_fields.keys()):
        return None
    paths = map(catalogue.find, catalogue.EVERY_NOTEBOOK)
    declared = {path.stem: {*catalogue.parameters(path, catalogue.cells(path))} for path in paths}
    best = max(
        declared, key=lambda n: len(declared[n] & parameters) / len(declared[n] | parameters)
    )
    return best if len(declared[best].intersection(own)) > len(own) / 2 else None


def _drawing(draw: Callable[[], object], caption: str) -> Drawing:
    def drawing() -> Iterator[object]:
        yield draw()

    return gathered(drawing(), caption)


def _plot_numbers(group: xr.Dataset) -> None:
    """Each number that varies along at most two dimensions, besides the repeats."""
    numbers = [v.squeeze(drop=True) for v in group.values() if v.dtype.kind in "biuf"]
    shown = [v.astype(float) for v in numbers if len({*v.dims} - {"repeat"}) <= 2]
    shown = [v for v in shown if v.ndim < 2 or min(v.shape) <= 20][:6]
    axes = plotting.panels(len(shown), across=3) if shown else ()
    for ax, values in zip(axes, shown, strict=True):
        if "repeat" not in values.dims:
            values = values.expand_dims("repeat")
        if values.ndim == 1:
            values = values.expand_dims(runs=["all"])
        others = [str(name) for name in values.dims if name != "repeat"]
        x, *hue = sorted(others, key=lambda name: -values.sizes[name])
        is_curve = values[x].dtype.kind in "iuf" and values.sizes[x] > 2
        draw: Callable[..., object] = plotting.curves if is_curve else plotting.dots
        draw(values, x, *hue, ax=ax)


def _plot_effects(found: xr.Dataset, grid: Mapping[str, list[Any]]) -> None:
    """A panel for each claim of a sweep, three to a figure."""
    each = [found.isel(claim=i) for i in range(found.sizes["claim"])]
    for start in range(0, len(each), 3):
        some = each[start : start + 3]
        for ax, claim in zip(plotting.panels(len(some)), some, strict=True):
            _plot_effect(ax, claim, grid)


def _plot_effect(ax: Axes, claim: xr.Dataset, grid: Mapping[str, list[Any]]) -> None:
    """The effect and its interval along the first parameter, for each value of the others."""
    across, *others = grid
    places = np.arange(len(grid[across]))
    lines = [*product(*(range(len(grid[name])) for name in others))]
    for i, line in enumerate(lines):
        chosen = dict(zip(others, line, strict=True))
        own, x = claim.isel(chosen), places + 0.5 * (i - (len(lines) - 1) / 2) / len(lines)
        label = ", ".join(f"{name} {grid[name][place]}" for name, place in chosen.items())
        (marks,) = ax.plot(x, own.effect, "o", label=plotting.literal(label) or None)
        ax.vlines(x, own.low, own.high, marks.get_color())
    if region := max(claim.region.values.flat):
        edges = claims.bounds(region)
        ax.update_datalim([(0, edge) for edge in edges if np.isfinite(edge)])
        ax.autoscale_view()
        limits = ax.get_ylim()
        ax.axhspan(*np.clip(edges, *limits), label="holds", **plotting.MARGIN)
        ax.set_ylim(limits)
    ax.set_title(textwrap.fill(str(claim.claim.item()), 42), parse_math=False)
    ax.set_xticks(places, [*map(str, grid[across])], parse_math=False)
    ax.set(xlabel=across, ylabel="effect", xlim=(-0.5, len(places) - 0.5))


def reopen(path: Source | xr.DataTree, notebook: Source | None = None) -> list[Any]:
    """In Jupyter, show a result's figures, explorers and claims. Returns the explorers.

    The result, or its file, is a notebook's, a sweep's, a tracker's or that of `inspect`. It needs
    neither the data nor the model. `notebook` names an edited copy that made the result.
    """
    saved, explorers = Saved(path, notebook), _Quiet()
    for name, made in saved.drawings():
        if made.figures or made.findings or made.explorers:
            heading = tables.paragraphs([name], "font-weight:bold") + tables.findings(made.opening)
            display(HTML(tables.block(heading)), *map(Image, made.pictures()), *made.explorers)
            display(HTML(tables.block(made.html())))
            explorers += made.explorers
    notes = json.loads(saved.tree.attrs.get("notes", "[]"))
    if saved.claims.claim.size and not saved.is_sweep:
        remarks = tables.paragraphs([claims.NOTE, *notes])
        display(HTML(tables.block(tables.of_claims(saved.claims) + remarks)))
    elif notes:
        tables.show([], notes)
    return explorers


class _Quiet(list[Explorer]):
    def _ipython_display_(self) -> None:
        """They have been shown already."""
