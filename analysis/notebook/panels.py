"""The panel under an experiment, which tries other values and leaves the saved result alone."""

import shlex
import threading
from contextlib import suppress
from functools import cache

import ipywidgets
from IPython.display import display

from analysis.notebook import drawing, following, showing, tables
from analysis.notebook.controls import Controls, spelt
from analysis.notebook.experiments import Experiment, SkippedError, View
from analysis.notebook.live import in_batch
from analysis.notebook.showing import Sheet

_turns = cache(following.Turns)
_ERROR = "color:#c62828;white-space:pre-wrap"


def show_experiment(experiment: Experiment) -> None:
    study, name = experiment.study, experiment.name
    p = study.now()
    if p.peek("estimate") and name in study.asked(p):
        tables.show([study.estimate(p, [name])], [])
    with following.in_cell(name, shown=not in_batch()):
        outcome = study.outcome(name, p, compute=name in study.asked(p))
    sheet = Sheet.of(experiment, p, outcome)
    if name in study.asked(p):
        following.announce("done", name)
    html = tables.remarks(study.cells.suspects()) + sheet.html()
    text = tables.as_text(sheet.claims)
    showing.stand(sheet.pictures, html, text, covered=not in_batch(), opening=sheet.opening)
    if not in_batch():
        display(Panel(experiment, sheet))


def show_view(view: View) -> None:
    p = view.study.now()
    found = view.study.outcomes(p)[0]
    results = {name: o.result.copy() for name, o in found.items() if o.result is not None}
    try:
        made = drawing.drawn(view.draw, results, p)
    except SkippedError as reason:
        tables.show([str(reason)], [])
        return
    if made.figures or made.findings or made.opening:
        opening = tables.findings(made.opening)
        showing.stand(made.pictures(), made.html(), "", covered=False, opening=opening)
    for explorer in made.explorers:
        showing.stand([bytes(explorer.image.value)], made.html(), "", covered=not in_batch())
        if not in_batch():
            display(showing.Live(explorer, ipywidgets.HTML(tables.block(made.html()))))


class Panel(showing.Live):
    def __init__(self, experiment: Experiment, sheet: Sheet) -> None:
        self.experiment, self.study = experiment, experiment.study
        self.pictures, self.words, self.status = (ipywidgets.HTML() for _ in range(3))
        self.which = ipywidgets.ToggleButtons(options=["This run", "The notebook's own"])
        self.which.style.button_width = "auto"
        self.which.observe(lambda _: self._show_pictures(), "value")
        self.controls = Controls(self.study, self._compare)
        self.buttons = {
            name: ipywidgets.Button(description=name, layout={"width": "auto", "flex": "none"})
            for name in ("Run", "Stop", "Reset", "Parameters")
        }
        actions = [self.start, self.stop, self.reset, self._offer_likely]
        for button, action in zip(self.buttons.values(), actions, strict=True):
            button.on_click(lambda _, action=action: action())
        self.buttons["Run"].button_style, self.buttons["Stop"].disabled = "primary", True
        self._progress: following.Progress | None = None
        row = ipywidgets.HBox([*self.buttons.values(), self.status], layout={"margin": "0.3em 0"})
        super().__init__(self.which, self.pictures, self.words, row, self.controls)
        self._show(sheet, None)
        _turns().after_cell[experiment.name] = self._follow

    def start(self) -> threading.Thread:
        self._progress = following.Progress(self.experiment.name, self._tell)
        self._set_buttons()
        self._tell("Running…")
        (thread := threading.Thread(target=self._run, args=[self._progress], daemon=True)).start()
        return thread

    def stop(self) -> None:
        if self._progress:
            self._progress.stopping.set()

    def reset(self) -> None:
        """Back to the notebook's values, and to their picture if that is finished."""
        with suppress(ValueError):
            self.controls.follow(self.study.values(), always=True)
        if self._own:
            self._show(self._own, None)

    def _run(self, progress: following.Progress) -> None:
        problem = None
        try:
            with _turns().taken_by(progress):
                changes = self.controls.changes()
                p, own = self.study.now(**changes), self.study.now()
                sheet = Sheet.of(self.experiment, p, self.experiment.outcome(p, compute=True))
                other = self.experiment.outcome(own, compute=False) if changes else None
                self._show(sheet, Sheet.of(self.experiment, own, other) if other else None)
        except KeyboardInterrupt:
            problem = tables.remarks(["Stopped. Run goes on from the finished points."])
        except Exception as error:
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            problem = tables.paragraphs([f"{kind}{error}"], _ERROR)
        self._progress = None
        self._compare()
        self._set_buttons()
        if problem:
            self._tell(problem)

    def _show(self, sheet: Sheet, own: Sheet | None) -> None:
        self._sheet, self._own = sheet, own if own and own.pictures else None
        self.which.value, self.which.layout.display = "This run", None if self._own else "none"
        self._show_pictures()
        beside = {"The notebook's own": self._own.claims} if self._own else {}
        self.words.value = tables.block(sheet.html(beside))
        if sheet.outcome and sheet.outcome.result is not None:
            self.controls.offer(sheet.reads)
        self.buttons["Parameters"].layout.display = "none" if self.controls.each else None
        self._compare()

    def _show_pictures(self) -> None:
        sheet = self._own if self._own and self.which.index else self._sheet
        self.pictures.value = tables.block(sheet.opening) + showing.images(sheet.pictures)

    def _offer_likely(self) -> None:
        with suppress(ValueError):
            self.controls.offer(self.experiment.may_read())
            self.buttons["Parameters"].layout.display = "none"

    def _follow(self) -> None:
        with suppress(ValueError):  # The cell that uses a bad value says what is wrong with it.
            if self.controls.each:
                self.controls.follow(self.study.values())

    def _compare(self) -> None:
        """Dim what is shown while it does not belong to the controls' values."""
        if self._progress:
            return
        try:
            now = {name: control.read() for name, control in self.controls.each.items()}
            read = self._sheet.reads
            moved = [n for n in now.keys() & read.keys() - {"device"} if now[n] != read[n]]
            was = ", ".join(f"{name} {spelt(read[name])}" for name in sorted(moved))
            line = (
                tables.remarks([f"The above is for {was}. Press Run."]) if was else self._repeat()
            )
        except ValueError as error:
            was, line = "bad", tables.paragraphs([str(error)], _ERROR)
        for part in (self.pictures, self.words):
            (part.add_class if was else part.remove_class)("lab-outdated")
        self._tell(line)

    def _repeat(self) -> str:
        if not (changes := self.controls.changes()) or not self._sheet.outcome:
            return tables.remarks(self.study.cells.suspects())
        given = {"experiments": self.experiment.name} | changes
        options = shlex.join(word for k, v in given.items() for word in ("-p", k, spelt(v)))
        return tables.paragraphs([f"A trial, which is not saved. To repeat it: {options}"])

    def _set_buttons(self) -> None:
        for name, button in self.buttons.items():
            button.disabled = (name == "Stop") != bool(self._progress)

    def _tell(self, html: str) -> None:
        self.status.value = tables.block(html)
