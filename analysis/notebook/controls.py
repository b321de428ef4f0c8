"""A control for each parameter, made from its declaration."""

import math
from collections.abc import Callable, Collection
from functools import cache
from html import escape
from typing import Any

import ipywidgets
from pydantic import BaseModel, TypeAdapter, ValidationError

from analysis.notebook import kinds, parameters

_FOLDED = {"device", "labels", "image_size", "text_length", "tokenizer", "weights", "at"}
_FOLDED |= {"task", "series", "missing", "drop", "input_scale"}
_ROW = {"flex_flow": "row wrap", "grid_gap": "0 1.5em"}


def spelt(value: Any) -> str:
    """As it would be typed, in a control or after -p."""
    if isinstance(value, list):
        return ",".join(f'"{v}"' if "," in str(v) else spelt(v) for v in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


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
    """Those for the names that are `offered`. One that was not touched follows the notebook."""

    def __init__(self, study: Any, on_change: Callable[[], None]) -> None:
        super().__init__()
        self.study, self._on_change = study, on_change
        self.each: dict[str, Control] = {}
        self._own: dict[str, Any] = {}

    def offer(self, names: Collection[str]) -> None:
        self._own, meanings = self.study.values(), self.study.cells.help
        if (wanted := [name for name in meanings if name in names]) == [*self.each]:
            return
        for name in {*wanted} - {*self.each}:
            control = Control(self.study.declared, name, self._own[name], meanings[name])
            control.box.observe(lambda _: self._on_change(), "value")
            self.each[name] = control
        self.each = {name: self.each[name] for name in wanted}
        usual, rare = (
            [control for name, control in self.each.items() if (name in _FOLDED) is is_folded]
            for is_folded in (False, True)
        )
        title = ", ".join(control.name for control in rare)
        folded = [ipywidgets.Accordion([ipywidgets.HBox(rare, layout=_ROW)], titles=[title])]
        self.children = [ipywidgets.HBox(usual, layout=_ROW), *folded[: len(rare)]]

    def changes(self) -> dict[str, Any]:
        """The values that differ from the notebook's."""
        values = {name: control.read() for name, control in self.each.items()}
        return {name: value for name, value in values.items() if value != self._own[name]}

    def follow(self, values: dict[str, Any], *, always: bool = False) -> None:
        before, self._own = self._own, values
        for name, control in self.each.items():
            if always or control.box.value == spelt(before[name]):
                control.box.value = spelt(values[name])
