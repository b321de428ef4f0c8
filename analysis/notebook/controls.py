"""A control for each parameter, made from its declaration."""

import math
from collections.abc import Callable, Collection
from functools import cache
from html import escape
from typing import Any

import ipywidgets
from pydantic import BaseModel, TypeAdapter, ValidationError

from analysis.notebook import kinds, parameters
from analysis.notebook.parameters import spelt
from analysis.notebook.study import Study

_ROW = {"flex_flow": "row wrap", "grid_gap": "0 1.5em"}


@cache
def _layout(width: str, **more: str) -> Any:
    """Shared, since each widget costs the browser a message."""
    return ipywidgets.Layout(width=width, **more)


class Control(ipywidgets.HBox):
    """A menu, or a box to type in. For a number, a slider offers values near the first."""

    def __init__(self, declared: type[BaseModel], name: str, value: Any, meaning: str) -> None:
        schema = parameters.schemas(declared)[name]
        self.name, self._kind = name, TypeAdapter(declared.model_fields[name].rebuild_annotation())
        label = ipywidgets.HTML(
            f'<span title="{escape(meaning)}" style="cursor:help">{name}</span>',
            layout=_layout("auto", min_width="9em", flex="none"),
        )
        options = ["False", "True"] if schema.get("type") == "boolean" else schema.get("enum")
        look = {
            "value": spelt(value),
            "tooltip": meaning,
            "layout": _layout("4.5em", flex="1 0 auto"),
        }
        self.box = (
            ipywidgets.Dropdown(options=options, **look) if options else ipywidgets.Text(**look)
        )
        is_number = type(value) in (int, float)
        sliders = [self._slider(value)] if is_number else []
        super().__init__([label, *sliders, self.box], layout=_layout("22.5em"))
        self.add_class("lab-control").add_class(f"parameter-{name}")

    def read(self, value: Any = ...) -> Any:
        try:
            return self._kind.validate_python(self.box.value if value is ... else value)
        except ValidationError as error:
            raise parameters.ParameterError(kinds.problems(error, self.name)) from None

    def _slider(self, first: float) -> Any:
        decade = math.floor(math.log10(first or 0.01))
        rounds = [float(f"{m}e{e}") for e in range(decade - 2, decade + 3) for m in (1, 2, 3, 5)]
        near = [v for v in rounds if not first or first / 30 <= v <= first * 10]
        near = [*range(max(0, int(first) - 8), 13)] if type(first) is int and first < 9 else near
        options = [spelt(v) for v in sorted({*filter(self._allows, [0, *near]), first})]
        slider = ipywidgets.SelectionSlider(
            options=options, value=spelt(first), readout=False, layout=_layout("3em", flex="3")
        )
        ipywidgets.dlink((slider, "value"), (self.box, "value"))
        ipywidgets.dlink(
            (self.box, "value"), (slider, "value"), lambda v: v if v in options else slider.value
        )
        return slider

    def _allows(self, value: float) -> bool:
        try:
            return self.read(value) == value
        except ValueError:
            return False


class Controls(ipywidgets.VBox):
    """Those of the parameters cell are in view. The others are made when they are unfolded."""

    def __init__(self, study: Study, on_change: Callable[[], None]) -> None:
        self._study, self._on_change = study, on_change
        self.each: dict[str, Control] = {}
        self._own: dict[str, Any] = {}  # The notebook's values.
        self._in_view, self._folded = list[str](), list[str]()
        self._top, self._inside = ipywidgets.HBox(layout=_ROW), ipywidgets.HBox(layout=_ROW)
        self.fold = ipywidgets.Accordion([self._inside])
        self.fold.observe(lambda _: self._arrange(), "selected_index")
        super().__init__([self._top, self.fold])

    def follow(self, values: dict[str, Any], names: Collection[str], *, is_folded: bool) -> None:
        """Offer these names, and take over each value that the notebook has changed."""
        before, self._own = self._own, values
        for name, control in self.each.items():
            if values[name] != before[name]:
                control.box.value = spelt(values[name])
        in_view = [] if is_folded else self._study.in_view
        self._in_view = [name for name in in_view if name in names]
        self._folded = [name for name in values if name in names and name not in in_view]
        self._arrange()

    def changes(self) -> dict[str, Any]:
        """The values that differ from the notebook's."""
        values = {name: control.read() for name, control in self.each.items()}
        return {name: value for name, value in values.items() if value != self._own[name]}

    def reset(self) -> None:
        for name, control in self.each.items():
            control.box.value = spelt(self._own[name])

    def _arrange(self) -> None:
        is_open = self.fold.selected_index is not None
        folded = [name for name in self._folded if is_open or name in self.each]
        self.each = {name: self._control(name) for name in [*self._in_view, *folded]}
        self._top.children = [self.each[name] for name in self._in_view]
        self._inside.children = [self.each[name] for name in folded]
        self.fold.titles = ["More parameters" if self._in_view else "Parameters"]
        self.fold.layout.display = None if self._folded else "none"

    def _control(self, name: str) -> Control:
        if name in self.each:
            return self.each[name]
        meaning = self._study.cells.meanings.get(name) or self._study.meanings.get(name, "")
        control = Control(self._study.declared, name, self._own[name], meaning)
        control.box.observe(lambda _: self._on_change(), "value")
        return control
