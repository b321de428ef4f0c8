"""Explorers, which move through a computed result.

`draw(figure, **values)` fills an empty matplotlib figure. Each control is given as a list of its
options, as (options, first value), or as a ready widget.
"""

import gc
import html
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets
import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from analysis import plotting

Draw = Callable[..., object]

_DOTS_PER_INCH = 100
_KEPT = 64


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
        self.controls = {name: control_for(name, spec) for name, spec in controls.items()}
        self.message = ipywidgets.HTML()
        self._canvas = FigureCanvasAgg()  # Kept, since its renderer remembers each text's layout.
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
        self._pictures = dict([*self._pictures.items(), (repr(values), picture)][-_KEPT:])
        self.image.value, self.image.layout.display = picture, None

    def refresh(self, event: object = None, first: Callable[[], None] = lambda: None) -> None:
        """Redraw. Jupyter would hide a callback's error in its log, so it is shown here."""
        try:
            first()
            self.render()
            self.message.value = ""
        except (Exception, KeyboardInterrupt) as error:
            text = html.escape(f"{type(error).__name__}: {error}")
            self.message.value = f'<pre style="color:#c62828;white-space:pre-wrap">{text}</pre>'
            self.image.layout.display = "none"  # It belongs to other values.

    def __repr__(self) -> str:
        return f"Run the notebook in JupyterLab to choose {', '.join(self.controls)} here."

    def _picture(self, values: dict[str, Any]) -> bytes:
        figure = Figure(self.size, _DOTS_PER_INCH, layout="constrained")
        self._canvas.figure = figure
        figure.set_canvas(self._canvas)
        with rc_context({"axes.titley": 1.0}):  # Finding room for titles takes a tenth of the time.
            self.draw(figure, **values)
        for ax in figure.axes:  # So do the minor ticks of a logarithmic axis.
            ax.minorticks_off()
        plotting.finish(figure)
        self._lay_out(figure)
        self._canvas.print_png(picture := io.BytesIO(), pil_kwargs={"compress_level": 1})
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


def control_for(name: str, spec: Any) -> Any:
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
