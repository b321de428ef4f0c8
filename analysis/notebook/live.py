"""The `study` that a notebook's cells call: it defines experiments, checks, shows and saves."""

import sys
from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_type_hints

import xarray as xr
from pydantic import BaseModel, create_model

from analysis import catalogue, files, results
from analysis.cache.steps import Shared
from analysis.data.loading import EMBEDDED
from analysis.notebook import chooser, claims, parameters, saving, tables
from analysis.notebook.experiments import Experiment, Outcome, View, interruptible
from analysis.notebook.outputs import Board, Standing
from analysis.notebook.parameters import Common, ParameterError
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Basis, Sheet
from analysis.notebook.study import Study, remarks

_COMMON_KINDS = get_type_hints(Common, include_extras=True)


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
        if isinstance(shown, Experiment):
            chooser.show_experiment(self.board, shown)
        else:
            remake = partial(Sheet.of_view, self, shown)
            advice = "It is drawn again when its experiments have run."
            Standing(self.board, remake(self.now()), remake, advice).show(with_picture=True)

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
        chooser.browse(self.board, leaving_out)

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


class Replication(LiveStudy):
    """Its experiments run at their defaults, until a notebook calls `begin`.

    `name` is that of its notebook and of its folder, and `key` that of the experiment whose figure
    opens the report. `takes` is as for `begin`.
    """

    name: str

    def __init__(self, name: str, *, key: str, takes: Collection[str] = ()) -> None:
        super().__init__({})
        self.name, self.key, self.takes = name, key, takes
        self._fields: dict[str, Any] = {}
        self._model: Any = None
        home = getattr(sys.modules.get("replications"), "__path__", [catalogue.REPLICATIONS])
        self.folder = Path(home[0], name)
        self._as_imported = files.digest(self.folder)
        self.parameter("result_name", name, "The result's file name, without .nc.")

    def parameter(self, name: str, default: Any, meaning: str, kind: Any = None) -> None:
        """Declare a parameter. One that every notebook has, such as `steps`, needs no `kind`."""
        if kind is None and name not in _COMMON_KINDS:
            raise ValueError(f"Give the parameter {name} a kind, such as kinds.Positive.")
        self._fields[name] = kind or _COMMON_KINDS[name], ...
        self.defaults[name], self.meanings[name] = default, meaning
        self._model = None

    def answer(self, function: Callable[..., str]) -> None:
        """function(results, p) answers the notebook's question in a sentence or two of numbers.

        `results` holds the finished experiments by name, and the `key` one is among them.
        """
        self.summarise = function

    def begin(self, namespace: MutableMapping[str, Any]) -> None:
        """From now on, take the parameters from the notebook with these `globals()`."""
        self.namespace, namespace["__study__"] = namespace, self
        self.store = namespace.get("__store__") or self.store

    @property
    def declared(self) -> Any:  # type: ignore[override]
        self._model = self._model or create_model("Parameters", **self._fields)
        return self._model

    @property
    def cells(self) -> parameters.Cells:
        """Where the kernel's own notebook is unknown, the shipped one stands in for it."""
        found = super().cells
        if found.is_own or self.name not in catalogue.EVERY_NOTEBOOK:
            return found
        return parameters.cells_of(catalogue.find(self.name), is_own=False)

    def values(self, **changes: Any) -> dict[str, Any]:
        if self.namespace.get("get_ipython") and files.digest(self.folder) != self._as_imported:
            raise ParameterError(
                f"A file in {self.folder} was edited, and this kernel still has the old code. "
                "Restart the kernel. Finished work that the edit does not reach is kept."
            )
        return super().values(**changes)


def _claims(found: Mapping[str, Outcome]) -> xr.Dataset:
    return claims.to_dataset((name, claim) for name in found for claim in found[name].claims)
