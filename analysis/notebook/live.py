"""The `study` that a notebook's cells call: it defines experiments, checks, shows and saves."""

from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import cached_property, partial
from html import escape
from typing import Any

import ipywidgets
import xarray as xr
from IPython.display import display
from pydantic import BaseModel

from analysis import catalogue, results
from analysis.cache.steps import Shared
from analysis.data.loading import EMBEDDED
from analysis.notebook import claims, parameters, saving, tables
from analysis.notebook.experiments import Experiment, Outcome, View, interruptible
from analysis.notebook.outputs import Board, Standing
from analysis.notebook.panel import Panel
from analysis.notebook.parameters import ParameterError
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Basis, Sheet
from analysis.notebook.study import Study, remarks
from analysis.notebook.turns import announce, in_batch, in_cell, turns
from analysis.notebook.widgets import Live, Outputs

_SHIPPED = (
    "Click a question to read its claims. The counts go by who made a claim: the paper, its "
    "reviewers or we ourselves, and checks only test our code. Shipped verdicts are those of a run "
    "that comes with the package, and not of this notebook's parameters."
)


def begin(
    namespace: MutableMapping[str, Any], declared: type[BaseModel], takes: Collection[str] = ()
) -> "LiveStudy":
    """The study of the notebook with these `globals()`. Beginning again forgets nothing.

    `takes` lists which of "streamed images", "texts", "several labels" and "real targets" the
    notebook can use, and whether `model` may be one of the "published models".
    """
    study = namespace.setdefault("__study__", LiveStudy(namespace))
    study.declared, study.takes = declared, takes
    return study


class LiveStudy(Study):
    shared = Shared
    key: str | None = None  # The experiment whose figure opens the report.
    summarise: Callable[..., str] | None = None  # It answers the notebook's question.

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        super().__init__(namespace)
        self.views: dict[str, View] = {}

    @cached_property
    def board(self) -> Board:
        return Board(self)

    def experiment(
        self, protocol: Any = None, /, *, needs: Any = None, cost: Any = None, **dimensions: Any
    ) -> Any:
        """Define an `Experiment`. It has its function's name, without a final underscore."""
        if protocol is None:
            return lambda later: self.experiment(later, needs=needs, cost=cost, **dimensions)
        name, taken = protocol.__name__, self.defaults or self.declared.model_fields
        if name in [*taken, "claims", "all"]:
            raise ValueError(f"The name {name} is taken. Call the function {name}_, or otherwise.")
        name = name.removesuffix("_")
        found = self.experiments.setdefault(name, Experiment(self, name))
        found.define(protocol, needs, cost, dimensions)
        return found

    def view(self, function: Callable[..., Any]) -> View:
        """function(results, p) draws on several results, and yields findings or explorers."""
        self.views[function.__name__] = View(self, function)
        return self.views[function.__name__]

    def show(self, shown: Experiment | View) -> None:
        if isinstance(shown, View):
            remake = partial(Sheet.of_view, self, shown)
            advice = "It is drawn again when its experiments have run."
            Standing(self.board, remake(self.now()), remake, advice).show(with_picture=True)
            return
        own = self._run_and_keep(shown)
        if not in_batch():
            display(Live(Panel(shown, own, is_folded=not own.sheet.has_result), own.outputs))

    @interruptible()
    def check(self) -> None:
        """Check the parameters, the data and the model, and say what there is."""
        self.refuse_strays()
        p, values = self.now(), self.values()
        try:
            saving.require_place(saving.path_of(values))
        except FileExistsError as error:
            raise ParameterError(error) from None
        _ = p.data  # Moving to a layer has notes of its own.
        line = f"The parameters are in order, and {p.model} runs on {p.device}."
        notes = [*p.record.notes.values()]
        unlisted = (self.defaults.keys() & self.namespace.keys()) - {*self.in_view}
        if changed := {n: values[n] for n in sorted(unlisted) if values[n] != self.defaults[n]}:
            notes.append(f"The notebook's variables also set {parameters.listed(changed)}.")
        # Data of your own may have been read in another way than you meant, so it is open.
        data = tables.folded(
            f"The data: {p.loaded.name}", p.loaded._repr_html_(), is_open=p.dataset != EMBEDDED
        )
        words = tables.paragraphs([line]) + tables.remarks(notes) + data
        sheet = Sheet(Basis(self, p), words, "\n".join([p.loaded.summary(), line, *notes]))
        Standing(self.board, sheet, None, "Run this cell to check again.").show(with_picture=False)

    @interruptible()
    def browse(self, *, leaving_out: Collection[Experiment] = ()) -> None:
        """Show a table of the other experiments, and run those that are among `experiments`."""
        listed = {
            name: experiment
            for name, experiment in self.experiments.items()
            if experiment not in leaving_out
            and (catalogue.is_replication(experiment.module) or not experiment.is_shown)
        }
        p, remake = self.now(), partial(_overview, self, listed)
        overview = Standing(self.board, remake(p), remake, "")
        chooser = None
        if not in_batch():  # It comes first: JupyterLab shows only a cell's first 50 outputs.
            chooser = Chooser(listed, overview)
            display(live := Live(chooser, overview.outputs, chooser.saved))
        overview.keep(with_picture=False)
        for experiment in [listed[name] for name in self.asked(p) if name in listed]:
            own = self._run_and_keep(experiment, _title(experiment))
            overview.follow(p)
            if chooser:
                chooser.add_asked(experiment, own)
                live.hide(own.outputs)
        if chooser:
            chooser.keep()

    def verdicts(self) -> None:
        """Show the claims of all finished experiments that match the parameters."""
        sheet, advice = self._verdicts(self.now()), "Run the experiments, or this cell, again."
        Standing(self.board, sheet, self._verdicts, advice).show(with_picture=False)

    _ipython_display_ = verdicts

    def save(self) -> None:
        """Write every finished result that matches the parameters, and say what is left out."""
        p, path = self.now(), saving.path_of(self.values())
        found, missing = self.outcomes(p)
        notes = [*remarks(found, missing), *self.about_strays()]
        if count := sum(outcome.result is not None for outcome in found.values()):
            line = f"Saved {count} {'experiment' if count == 1 else 'experiments'} to {path}."
            if copy := results.update(self.result(), path):
                notes.append(f"The file as it was before is kept as {copy}.")
        else:
            line = f"There is nothing to save, so {path} is left as it is."
        self._show_saved(p.anew(), found, line, notes)
        skips = [name in found and found[name].skipped for name in self.asked(p)]
        if skips and all(skips) and not missing:
            raise ParameterError("\n".join(["Every experiment was skipped.", *notes]))
        if self.experiments:  # After a restart, the cells that define them may not have run.
            undefined = {*p.peek("experiments")} - {*found, *self.cells.experiments}
            self._require_experiments(undefined, are_all_defined=True)

    def _run_and_keep(self, experiment: Experiment, title: str = "") -> Standing:
        """Put it among the cell's outputs. It runs first, if it is among `experiments`."""
        p, name = self.now(), experiment.name
        if name in self.asked(p):
            if p.peek("estimate"):
                tables.show([self.estimate(p, [name])], [])
            with in_cell(name):
                self.outcome(name, p, compute=True)
            announce("done", name)
        own = _standing(self.board, experiment, p, title)
        own.keep(with_picture=True)
        return own

    def _show_saved(
        self, p: Setting, found: Mapping[str, Outcome], line: str, notes: list[str]
    ) -> None:
        p.pick("output_dir", "result_name")
        made = _claims(found)
        words = tables.paragraphs([line]) + tables.counts(made) + tables.remarks(notes)
        totals = tables.totals(made) if made.claim.size else []
        sheet = Sheet(self._basis(p, found), words, "\n".join([line, *totals, *notes]))
        advice = "The file is as it was. Run this cell to save again."
        Standing(self.board, sheet, None, advice).show(with_picture=False)

    def _verdicts(self, p: Setting) -> Sheet:
        found = self.outcomes(p)[0]
        made = _claims(found)
        words = tables.paragraphs(tables.totals(made))
        if made.claim.size:
            words += tables.of_claims(made) + tables.paragraphs([claims.NOTE], tables.QUIET)
        text = "\n".join([*tables.totals(made), tables.as_text(made)])
        return Sheet(self._basis(p.anew(), found), words, text)

    def _basis(self, p: Setting, found: Mapping[str, Outcome]) -> Basis:
        basis = Basis(self, p)
        for name in [*self.experiments, *found]:
            basis.include(name, found.get(name))
        return basis


class Chooser(ipywidgets.VBox):
    """The table, the menu, the panel that was chosen, and then those of the `experiments`."""

    def __init__(self, listed: dict[str, Experiment], overview: Standing) -> None:
        self._listed, self._asked, self._board = listed, list[str](), overview.board
        self.panels: dict[str, Panel] = {}
        self._overview, self.saved = overview, Outputs()
        options = [(f"{name}: {experiment.question}", name) for name, experiment in listed.items()]
        self.menu = ipywidgets.Dropdown(
            options=[("Choose an experiment…", None), *options],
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
        self.saved.put_words("".join(own.as_html() for own in chosen if own.sheet.has_result))

    def _choose(self, change: object) -> None:
        self.opened.children = []
        turns().soon(self._open, self._tell)

    def _open(self) -> None:
        try:
            if (name := self.menu.value) and name not in self.panels:
                self._tell("Drawing…")
                experiment, p = self._listed[name], self._board.study.now()
                own = _standing(self._board, experiment, p, _title(experiment))
                self._board.cell_of[own] = self._board.cell_of.get(self._overview)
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


def _standing(board: Board, experiment: Experiment, p: Setting, title: str) -> Standing:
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
            shipped = saving.shipped_outcome(study.name, experiment)
            outcome, source = (shipped.outcome, "shipped") if shipped else (None, "not run")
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


def _claims(found: Mapping[str, Outcome]) -> xr.Dataset:
    return claims.to_dataset((name, claim) for name in found for claim in found[name].claims)
