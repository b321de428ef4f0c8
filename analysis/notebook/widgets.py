"""Explorers and playgrounds, and the copy of a widget that stays in the saved notebook.

`draw(figure, **values)` fills an empty matplotlib figure. Each control is given as a list of its
options, as (options, first value), or as a ready widget.
"""

import gc
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from html import escape
from typing import Any
from uuid import uuid4

import ipywidgets
import numpy as np
from IPython.display import DisplayHandle, display
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from analysis import plotting
from analysis.notebook import lettering, tables
from analysis.notebook.turns import in_batch, turns

Draw = Callable[..., object]

_DOTS_PER_INCH = 100
_KEPT = 64
DIMMED = 0.3  # The opacity of what is out of date.
# JupyterLab and Jupyter Notebook put an error in the place of a widget whose kernel has gone. That
# is also why a widget and its saved copy cannot be two forms of one output.
_HUSH = """<style>
:is(.jp-OutputArea, .output):has(.lab-static):not(:has(.lab-live)) [class*=jupyter-widgets]
{ display: none }
</style>"""
_LOOK = f"""
.lab-live .widget-html-content {{ line-height: normal; overflow-x: auto }}
.lab-live .lab-control .widget-html-content {{ line-height: 28px; overflow: hidden }}
.lab-live td, .lab-live th {{ border-bottom: 1px solid #8883 }}
.lab-live [class*=Collapse-header] {{ border: none; background: none; font-weight: normal }}
.lab-live [class*=Collapse-contents] {{ border: none; padding: 0 }}
.lab-outdated {{ opacity: {DIMMED} }}
.lab-interrupt:not(.jp-Notebook *) {{ display: none }}
"""


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A figure's many objects would set off a full collection, which takes a third of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Explorer(ipywidgets.VBox):
    """Redraws whenever a control has moved, or if `live` even while a slider is dragged."""

    def __init__(
        self,
        draw: Draw,
        size: tuple[float, float] = (9, 3.4),
        /,
        live: bool = False,
        **controls: Any,
    ) -> None:
        self.draw, self.size = draw, size
        self.controls = {name: _control_for(name, spec) for name, spec in controls.items()}
        self.message = ipywidgets.HTML()
        self._renderer = lru_cache(1)(lettering.Renderer)  # Kept, since it remembers each text.
        # Without a width of its own, a box stretches and blurs the picture.
        width = f"{size[0] * _DOTS_PER_INCH:.0f}px"
        self.image = ipywidgets.Image(
            layout={"width": width, "max_width": "100%", "display": "none"}
        )
        self.row = ipywidgets.HBox(
            list(self.controls.values()), layout={"flex_flow": "row wrap", "grid_gap": "0 1em"}
        )
        super().__init__([self.row, self.message, self.image])
        self._pictures: dict[str, bytes] = {}
        self._layouts: dict[Any, list[Any]] = {}
        self.render()  # Unguarded, so that a broken explorer fails a batch run.
        self.first_picture = bytes(self.image.value)  # For the saved notebook.
        for control in self.controls.values():
            control.observe(self.refresh, "value")
            if live and control.has_trait("continuous_update"):
                control.continuous_update = True

    def render(self) -> None:
        """Recent pictures are kept, since people move a slider back and forth."""
        values = {name: control.value for name, control in self.controls.items()}
        with _without_collecting():
            picture = self._pictures.pop(repr(values), None) or self._picture(values)
            self.image.value, self.image.layout.display = picture, None
        self._pictures = dict([*self._pictures.items(), (repr(values), picture)][-_KEPT:])

    def refresh(self, event: object = None, first: Callable[[], None] = lambda: None) -> None:
        """Redraw. Jupyter would hide a callback's error in its log, so it is shown here."""
        try:
            first()
            self.render()
            self.message.value = ""
        except (Exception, KeyboardInterrupt) as error:
            text = escape(f"{type(error).__name__}: {error}")
            self.message.value = f'<pre style="color:#c62828;white-space:pre-wrap">{text}</pre>'
            self.image.layout.display = "none"  # It belongs to other values.

    def __repr__(self) -> str:
        return f"Run the notebook to choose {', '.join(self.controls)} here."

    def _picture(self, values: dict[str, Any]) -> bytes:
        figure = Figure(self.size, _DOTS_PER_INCH, layout="constrained")
        canvas: Any = FigureCanvasAgg(figure)
        canvas.get_renderer = lambda: self._renderer(*canvas.get_width_height(), figure.dpi)
        with rc_context({"axes.titley": 1.0}):  # Finding room for titles takes a tenth of the time.
            self.draw(figure, **values)
        for ax in figure.axes:  # So do the minor ticks of a logarithmic axis.
            ax.minorticks_off()
        plotting.finish(figure)
        self._lay_out(figure)
        canvas.draw()
        pixels = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pixels.save(picture := io.BytesIO(), "png", compress_level=1)
        return picture.getvalue()

    def _lay_out(self, figure: Figure) -> None:
        """Once for each choice in the menus, since it takes as long as all the drawing."""
        menus = [c.index for c in self.controls.values() if isinstance(c, ipywidgets.Dropdown)]
        if (key := (len(figure.axes), *menus)) not in self._layouts:
            engine = ConstrainedLayoutEngine(w_pad=0.1)  # With room for longer tick labels.
            engine.execute(figure)
            self._layouts[key] = [ax.get_position(original=True) for ax in figure.axes]
        figure.set_layout_engine("none")
        for ax, position in zip(figure.axes, self._layouts[key], strict=True):
            ax.set_position(position)


class Playground(Explorer):
    """`draw(figure, **controls)` redraws whenever a control moves.

    With `train`, the Train button calls train(**settings), and `draw` gets what that returned, as
    draw(figure, trained, **controls). Controls and settings are given as for an `Explorer`.
    """

    def __init__(
        self,
        draw: Draw,
        size: tuple[float, float] = (9, 3.4),
        /,
        *,
        train: Callable[..., Any] | None = None,
        settings: Mapping[str, Any] = {},
        **controls: Any,
    ) -> None:
        self._draw, self._train = draw, train
        self.settings = {name: _control_for(name, spec) for name, spec in settings.items()}
        self.button = ipywidgets.Button(description="Train", button_style="primary")
        self.status = ipywidgets.HTML()
        self._trained_at, self._trained = self._chosen(), train and train(**self._chosen())
        super().__init__(self._draw_trained if train else draw, size, **controls)
        if train:
            parts = [*self.settings.values(), self.button, self.status]
            top = ipywidgets.HBox(parts, layout=self.row.layout)
            self.children = [top, self.row, self.message, self.image]
            self.button.on_click(self.retrain)
            for setting in self.settings.values():
                setting.observe(self._mark, "value")

    def refresh(self, event: object = None, first: Callable[[], None] = lambda: None) -> None:
        """A toy may draw random numbers, so it takes turns with the experiments' runs."""
        turns().soon(partial(self._refresh, first), self._wait)

    def retrain(self, event: object = None) -> None:
        self.button.disabled, self.status.value = True, "Training…"
        self.refresh(first=self._train_anew)

    def show(self) -> None:
        """A saved notebook keeps the first picture, for readers without a kernel."""
        values = ", ".join(
            f"{name.replace('_', ' ')} {getattr(control, 'label', control.value)}"
            for name, control in (self.settings | self.controls).items()
        )
        about = f"Shown at {values}. Run the notebook to change these."
        picture, saved = Picture([bytes(self.image.value)]), Outputs()
        saved.put_around("", picture, tables.paragraphs([about], tables.QUIET))
        if not in_batch():
            display(Live(self, saved))

    def _refresh(self, first: Callable[[], None]) -> None:
        super().refresh(first=first)
        self.button.disabled = False
        self._mark()

    def _wait(self, text: str) -> None:
        self.message.value = tables.remarks([text])
        self.image.add_class("lab-outdated")

    def _train_anew(self) -> None:
        chosen = self._chosen()
        self._trained_at, self._trained = chosen, self._train and self._train(**chosen)
        self._pictures.clear()
        self._layouts.clear()

    def _draw_trained(self, figure: Figure, **values: Any) -> None:
        self._draw(figure, self._trained, **values)

    def _chosen(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self.settings.items()}

    def _mark(self, event: object = None) -> None:
        if self._chosen() == self._trained_at:
            self.status.value = ""
            self.image.remove_class("lab-outdated")
        else:
            self.status.value = "Press Train."
            self.image.add_class("lab-outdated")


class Live(ipywidgets.VBox):
    """Hides the saved copies of a widget, by rules that reach the page only with the widget."""

    def __init__(self, widget: ipywidgets.Widget, *copies: "Outputs") -> None:
        self._rules = ipywidgets.HTML(f"<style>{_LOOK}</style>", layout={"display": "none"})
        for copy in copies:
            self.hide(copy)
        super().__init__([self._rules, widget])
        self.add_class("lab-live")

    def hide(self, copy: "Outputs") -> None:
        """A picture can have no class, and is known by the outputs on either side of it."""
        picture = f":has(.{copy.name}):not(:has(.lab-live)) + :has(+ * .{copy.name}) img"
        self._rules.value += f"<style>.{copy.name}, {picture} {{ display: none }}</style>"

    def __repr__(self) -> str:
        return ""  # Without a kernel, the saved copy says it all.


@dataclass(repr=False)
class Picture:
    """Several, one below the other, since a cell's outputs can be replaced but not added to."""

    parts: list[bytes]
    is_dimmed: bool = False

    def _repr_png_(self) -> bytes:
        if len(self.parts) == 1 and not self.is_dimmed:
            return self.parts[0]
        images = [Image.open(io.BytesIO(part)) for part in self.parts]
        size = max(image.width for image in images), sum(image.height for image in images)
        blank = Image.new("RGB", size, "white")
        whole, top = blank.copy(), 0
        for image in images:
            whole.paste(image, (0, top))
            top += image.height
        if self.is_dimmed:
            whole = Image.blend(blank, whole, DIMMED)
        whole.save(file := io.BytesIO(), "png")
        return file.getvalue()

    def __repr__(self) -> str:
        return "<Figure>"


class Outputs:
    """Outputs of a cell, which later calls replace."""

    def __init__(self) -> None:
        self.name = f"lab-{uuid4().hex[:12]}"  # Earlier kernels' outputs may be on the same page.
        self._shown: list[Picture | tables.Shown] = []
        self._handles: list[DisplayHandle | None] = []

    def put_words(self, html: str, text: str = "") -> None:
        self._put([self._words(html + _HUSH, text)])

    def put_around(self, head: str, picture: Picture, words: str, text: str = "") -> None:
        """The picture is an output of its own, since an untrusted notebook shows none in HTML."""
        middle = picture if picture.parts else self._words("")
        self._put([self._words(head), middle, self._words(words + _HUSH, text)])

    def _words(self, html: str, text: str = "") -> tables.Shown:
        return tables.Shown(tables.block(html, f"lab-static {self.name}"), text)

    def _put(self, parts: list[Picture | tables.Shown]) -> None:
        if not self._handles:
            self._handles = [display(part, display_id=True) for part in parts]
        for handle, old, new in zip(self._handles, self._shown, parts, strict=False):
            if handle and new != old:  # Without a shell there is no handle.
                handle.update(new)
        self._shown = parts


def _control_for(name: str, spec: Any) -> Any:
    if isinstance(spec, ipywidgets.ValueWidget):
        return spec
    options, first = spec if isinstance(spec, tuple) else (spec, None)
    options = np.asarray(options).tolist()
    settings = {"description": name.replace("_", " "), "style": {"description_width": "initial"}}
    settings["value"] = options[0] if first is None else np.asarray(first).item()
    if isinstance(options[0], str | bool):
        return ipywidgets.Dropdown(options=options, layout={"width": "auto"}, **settings)
    labelled = [(f"{option:g}", option) for option in options]
    return ipywidgets.SelectionSlider(options=labelled, continuous_update=False, **settings)
