"""The panel under an experiment, which runs it at the notebook's values or tries others."""

import math
import shlex
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from html import escape
from typing import Any

import ipywidgets
from pydantic import BaseModel, TypeAdapter, ValidationError

from analysis.notebook import estimates, kinds, parameters, tables
from analysis.notebook.experiments import Experiment
from analysis.notebook.outputs import Face, Standing
from analysis.notebook.parameters import listed, spelt
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Sheet
from analysis.notebook.study import Study
from analysis.notebook.turns import Progress, turns

ADOPT = "Use in the whole notebook"

_ROW = {"flex_flow": "row wrap", "grid_gap": "0 1.5em"}
_ERROR = "color:#c62828;white-space:pre-wrap"
# A kernel in which a cell waits hears no widget. JupyterLab and Notebook 7 act on this button
# themselves, and only they show it.
_INTERRUPT = (
    '<button class="jupyter-widgets jupyter-button widget-button lab-interrupt" '
    'style="width:auto;margin:0" data-commandlinker-command="notebook:interrupt-kernel">'
    "Stop</button>"
)


@dataclass
class Trial:
    sheet: Sheet
    changes: dict[str, Any]


class Panel(ipywidgets.VBox):
    """Shows the notebook's `own` output, or in its place a trial, which is never saved.

    If `is_folded`, no control is in view until the experiment has run.
    """

    def __init__(self, experiment: Experiment, own: Standing, *, is_folded: bool) -> None:
        self.experiment, self.study, self.own = experiment, own.study, own
        self.trial: Trial | None = None
        self._is_folded = is_folded
        self._progress: Progress | None = None
        self._ending = ""  # Why the last run ended early. It stays until a control is used.
        self._cost, self._cost_reads = "", dict[str, Any]()
        if own.sheet.basis.awaited:
            self._estimate_cost()

        self.face, self.status = Face(), ipywidgets.HTML()
        self.which = ipywidgets.ToggleButtons(options=["This trial", "The notebook's own"])
        self.which.style.button_width = "auto"
        self.which.observe(lambda _: self._update(), "value")
        self.controls = Controls(self.study, self._start_afresh)
        actions = {"Run": self.start, "Stop": self.stop, "Reset": self.reset, ADOPT: self.adopt}
        self.buttons = {name: _button(name, action) for name, action in actions.items()}
        self.buttons["Run"].button_style = "primary"
        self._interrupt = ipywidgets.HTML(_INTERRUPT, layout={"flex": "none", "display": "none"})
        run, *others = self.buttons.values()
        row = ipywidgets.HBox([run, self._interrupt, *others, self.status])
        title = ipywidgets.HTML(tables.block(own.title))
        super().__init__([title, self.which, self.face, self.controls, row])
        self.add_class("lab-panel")
        self._follow()
        own.watchers.append(self._follow)

    def start(self) -> threading.Thread | None:
        return self._in_thread(self._run)

    def adopt(self) -> threading.Thread | None:
        return self._in_thread(self._run_everywhere)

    def stop(self) -> None:
        if progress := self._progress:
            progress.stop()

    def reset(self) -> None:
        """Back to the notebook's values and its own output."""
        self.trial = None
        self.controls.reset()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._ending = ""
        self._update()

    def _in_thread(self, work: Callable[[Progress], None]) -> threading.Thread | None:
        if self._progress:  # The second click of a double click.
            return None
        progress = Progress(self.experiment.name, self._tell, self._hold_up)

        def guarded() -> None:
            self._ending = ""
            try:
                turns().run(lambda: work(progress), progress)
            except KeyboardInterrupt:
                self._ending = tables.remarks(["Stopped. Finished work is kept, and Run goes on."])
            except Exception as error:
                kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
                self._ending = tables.paragraphs([f"{kind}{error}"], _ERROR)
            self._progress = None
            self._update()

        self._progress = progress
        self._update("Running…")
        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread

    def _run(self, progress: Progress) -> None:
        changes = self.controls.changes()
        p = self.study.now(**changes)
        outcome = self.experiment.outcome(p, compute=True)
        if changes:
            self.trial = Trial(Sheet.of(self.study, self.experiment, p, outcome), changes)
            self.which.index = 0
        else:
            self.trial = None
            self.own.redraw(p)
        self.own.board.follow()

    def _run_everywhere(self, progress: Progress) -> None:
        """Make the controls' values the notebook's, and run its `experiments` at them."""
        self.study.adopt(**self.controls.changes())
        self.own.board.follow()
        self._run(progress)
        p = self.study.now()
        for name in self.study.asked(p):
            progress.turn_to(name)
            self.study.outcome(name, p, compute=True)
            self.own.board.follow()

    def _follow(self) -> None:
        with suppress(ValueError):  # The notice says what is wrong with the notebook's values.
            values = self.study.values()
            if self.trial and self.trial.changes.items() <= values.items():
                self.trial = None
            sheets = [self.own.sheet, self.trial.sheet] if self.trial else [self.own.sheet]
            names = {name for sheet in sheets for name in sheet.basis.reads}
            has_run = any(sheet.has_result for sheet in sheets)
            if not has_run:
                names |= {*self.own.sheet.may_read}
            self.controls.follow(values, names, is_folded=self._is_folded and not has_run)
        self._update()

    def _update(self, status: str | None = None) -> None:
        """Show the trial or the notebook's own, dimmed unless it is for the controls' values."""
        own, trial = self.own, self.trial
        try:
            changes = self.controls.changes()
            p = self.study.unchecked(**changes)
            moved = (trial or own).sheet.basis.changes(p)
            is_dimmed, line = bool(moved), self._advice(p, moved if trial or changes else [])
        except ValueError as error:
            changes, is_dimmed, line = {}, True, tables.paragraphs([str(error)], _ERROR)

        if trial and self.which.index == 0:
            beside = own.sheet if own.sheet.has_result and not own.outdated else None
            self.face.show(trial.sheet, self._about(trial), is_dimmed, beside)
        else:
            self.face.show(own.sheet, own.notice, bool(own.outdated) or (is_dimmed and not trial))
        self.which.layout.display = None if trial and own.sheet.has_result else "none"

        is_running = bool(self._progress)
        self.buttons["Run"].disabled = self.buttons["Reset"].disabled = is_running
        self.buttons["Stop"].disabled = not is_running
        self.buttons[ADOPT].layout.display = None if changes and not is_running else "none"
        if status or not is_running:
            self._tell(status or self._ending or line)

    def _advice(self, p: Setting, moved: list[str]) -> str:
        if moved:
            return tables.remarks([f"Press Run, since {' and '.join(moved)}."])
        advice = tables.remarks(self.study.about_strays())
        if self.own.sheet.basis.awaited and not (self.trial or p.differences(self._cost_reads)):
            advice += tables.paragraphs([self._cost])
        return advice

    def _about(self, trial: Trial) -> str:
        given = {"experiments": self.experiment.name} | trial.changes
        options = shlex.join(word for k, v in given.items() for word in ("-p", k, spelt(v)))
        about = f"A trial with {listed(trial.changes)}, which is not saved."
        return tables.remarks([f"{about} To repeat it with analysis run: {options}"])

    def _estimate_cost(self) -> None:
        p = self.study.unchecked()
        try:
            if seconds := self.experiment.seconds(p):
                self._cost = f"It is likely to take {estimates.in_words(seconds)}."
        except (RuntimeError, ValueError):
            self._cost = "Its cost cannot be estimated for this model."
        self._cost_reads = p.record.reads

    def _hold_up(self, is_waiting: bool) -> None:
        self._interrupt.layout.display = None if is_waiting else "none"
        self.buttons["Stop"].layout.display = "none" if is_waiting else None

    def _tell(self, html: str) -> None:
        self.status.value = tables.block(html)


def _button(name: str, action: Callable[[], object]) -> ipywidgets.Button:
    button = ipywidgets.Button(description=name, layout={"width": "auto", "flex": "none"})
    button.on_click(lambda _: action())
    return button


class Control(ipywidgets.HBox):
    """Made from a declaration: a menu, or a box to type in. A number also gets a slider."""

    def __init__(self, declared: type[BaseModel], name: str, value: Any, meaning: str) -> None:
        schema = parameters.schemas(declared)[name]
        self.name, self._kind = name, TypeAdapter(declared.model_fields[name].rebuild_annotation())
        label = ipywidgets.HTML(
            f'<span title="{escape(meaning)}" style="cursor:help">{name}</span>',
            layout=_layout("auto", min_width="9em", flex="none"),
        )
        options = ["False", "True"] if schema.get("type") == "boolean" else schema.get("enum")
        look = {"value": spelt(value), "layout": _layout("4.5em", flex="1 0 auto")}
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

    def _slider(self, first: float) -> ipywidgets.SelectionSlider:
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
        self.fold = ipywidgets.Accordion([self._inside], selected_index=None)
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
        self.fold.set_title(0, "More parameters" if self._in_view else "Parameters")
        self.fold.layout.display = None if self._folded else "none"

    def _control(self, name: str) -> Control:
        if name in self.each:
            return self.each[name]
        meaning = self._study.cells.meanings.get(name) or self._study.meanings.get(name, "")
        control = Control(self._study.declared, name, self._own[name], meaning)
        control.box.observe(lambda _: self._on_change(), "value")
        return control


@cache
def _layout(width: str, **more: str) -> ipywidgets.Layout:
    """Shared, since each widget costs the browser a message."""
    return ipywidgets.Layout(width=width, **more)
