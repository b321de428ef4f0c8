"""Sliders over a toy problem, with a Train button for the choices that need a new network."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets
from IPython.display import display

from analysis.notebook import tables
from analysis.notebook.outputs import Live, Outputs, Picture
from analysis.notebook.study import in_batch
from analysis.notebook.turns import turns
from analysis.notebook.widgets import Draw, Explorer, control_for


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
        self.settings = {name: control_for(name, spec) for name, spec in settings.items()}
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
        about = f"Shown at {values}. Run the notebook in JupyterLab to change these."
        picture = Picture([bytes(self.image.value)])
        Outputs().put_around("", picture, tables.paragraphs([about], tables.QUIET))
        if not in_batch():
            display(Live(self))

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

    def _draw_trained(self, figure: Any, **values: Any) -> None:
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
