"""Show an experiment in its cell, or a table of the others with a menu that opens any of them."""

from collections.abc import Collection
from functools import partial
from html import escape

import ipywidgets
from IPython.display import display

from analysis import catalogue
from analysis.notebook import saving, tables
from analysis.notebook.experiments import Experiment
from analysis.notebook.outputs import Board, Live, Outputs, Standing
from analysis.notebook.panel import Panel
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Basis, Sheet
from analysis.notebook.study import Study, in_batch
from analysis.notebook.turns import announce, in_cell, turns

_SHIPPED = (
    "Click a question to read its claims. The counts go by who made a claim: the paper, its "
    "reviewers or we ourselves, and checks only test our code. Shipped verdicts are those of a run "
    "that comes with the package, and not of this notebook's parameters."
)


def show_experiment(board: Board, experiment: Experiment) -> None:
    own = _standing(board, experiment, _run_if_asked(board.study, experiment))
    own.keep(with_picture=True)
    if not in_batch():
        display(Live(Panel(experiment, own, is_folded=not own.sheet.has_result)))


def browse(board: Board, leaving_out: Collection[Experiment]) -> None:
    study = board.study
    listed = {
        name: experiment
        for name, experiment in study.experiments.items()
        if experiment not in leaving_out
        and (catalogue.is_replication(experiment.module) or not experiment.is_shown)
    }
    p, remake = study.now(), partial(_overview, study, listed)
    overview = Standing(board, remake(p), remake, "")
    chooser = None
    if not in_batch():  # It comes first, since JupyterLab shows only a cell's first 50 outputs.
        display(Live(chooser := Chooser(listed, overview)))
    overview.keep(with_picture=False)
    for experiment in [listed[name] for name in study.asked(p) if name in listed]:
        own = _standing(board, experiment, _run_if_asked(study, experiment), _title(experiment))
        own.keep(with_picture=True)
        overview.follow(p)
        if chooser:
            chooser.add_asked(experiment, own)
    if chooser:
        chooser.keep()


class Chooser(ipywidgets.VBox):
    """The table, the menu, the panel that was chosen, and then those of the `experiments`."""

    def __init__(self, listed: dict[str, Experiment], overview: Standing) -> None:
        self._listed, self._asked, self._board = listed, list[str](), overview.board
        self.panels: dict[str, Panel] = {}
        self._saved = Outputs()
        options = {f"{name}: {experiment.question}": name for name, experiment in listed.items()}
        self.menu = ipywidgets.Dropdown(
            options={"Choose an experiment…": None} | options,
            layout={"width": "auto", "max_width": "60em"},
        )
        self.menu.add_class("lab-chooser").observe(self._choose, "value")
        self.status, self.opened = ipywidgets.HTML(), ipywidgets.VBox()
        super().__init__([overview.face(), self.menu, self.status, self.opened])

    def add_asked(self, experiment: Experiment, own: Standing) -> None:
        self._asked.append(experiment.name)
        self.panels[experiment.name] = Panel(experiment, own, is_folded=False)
        self._arrange()

    def keep(self) -> None:
        """One output of the saved notebook holds those that were chosen and have a result."""
        chosen = [panel.own for name, panel in self.panels.items() if name not in self._asked]
        self._saved.put_words("".join(own.as_html() for own in chosen if own.sheet.has_result))

    def _choose(self, change: object) -> None:
        self.opened.children = []
        turns().soon(self._open, self._tell)

    def _open(self) -> None:
        try:
            if (name := self.menu.value) and name not in self.panels:
                self._tell("Drawing…")
                experiment, p = self._listed[name], self._board.study.now()
                own = _standing(self._board, experiment, p, _title(experiment))
                self.panels[name] = Panel(experiment, own, is_folded=False)
                own.watchers.append(self.keep)
                self.keep()
            self.status.value = ""
        except Exception as error:  # Jupyter would hide it in its log.
            self._tell(f"{type(error).__name__}: {error}")
        self._arrange()

    def _arrange(self) -> None:
        names = dict.fromkeys([self.menu.value, *self._asked])
        self.opened.children = [self.panels[name] for name in names if name in self.panels]

    def _tell(self, text: str) -> None:
        self.status.value = tables.block(tables.paragraphs([text]))


def _run_if_asked(study: Study, experiment: Experiment) -> Setting:
    """Compute it in the cell, if it is among `experiments`. Returns the values of that moment."""
    p, name = study.now(), experiment.name
    if name in study.asked(p):
        if p.peek("estimate"):
            tables.show([study.estimate(p, [name])], [])
        with in_cell(name, shown=not in_batch()):
            study.outcome(name, p, compute=True)
        announce("done", name)
    return p


def _standing(board: Board, experiment: Experiment, p: Setting, title: str = "") -> Standing:
    def remake(p: Setting) -> Sheet:
        return Sheet.of(board.study, experiment, p, board.study.outcome(experiment.name, p))

    return Standing(board, remake(p), remake, "Press Run.", title)


def _overview(study: Study, listed: dict[str, Experiment], p: Setting) -> Sheet:
    p = p.anew()
    basis, rows, lines = Basis(study, p), [], []
    for name, experiment in listed.items():
        outcome, source = study.outcome(name, p), "this run"
        basis.include(name, outcome)
        if outcome is None:
            outcome = saving.shipped_outcome(study.name, experiment)
            source = "shipped" if outcome else "not run"
        question = tables.listing(experiment.question, outcome.claims if outcome else [])
        if outcome is None:
            verdicts = ""
        elif outcome.skipped:
            verdicts = "skipped"
        else:
            verdicts = tables.tally(outcome.claims)
        rows.append([f"<b>{escape(name)}</b>", question, verdicts, source])
        lines.append(f"{name} ({source}): {experiment.question}")
    basis.shown.clear()  # It can be drawn whatever is finished.
    words = tables.grid(["Experiment", "Question", "Verdicts", "From"], rows)
    if any(row[-1] == "shipped" for row in rows):
        words += tables.paragraphs([_SHIPPED], tables.QUIET)
    return Sheet(basis, words, "\n".join(lines))


def _title(experiment: Experiment) -> str:
    heading = f"{experiment.name}: {experiment.question}".removesuffix(": ")
    explanation = [" ".join(part.split()) for part in experiment.explanation.split("\n\n")]
    style = "font-weight:bold;font-size:1.15em;margin-top:1em"
    return tables.paragraphs([heading], style) + tables.paragraphs(explanation)
