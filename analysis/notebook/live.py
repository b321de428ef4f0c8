"""A notebook's study. It captures no parameter, but reads them all whenever something runs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, MutableMapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import xarray as xr
from pydantic import BaseModel

from analysis import catalogue, checks, results
from analysis.cache.steps import FILE, Shared
from analysis.cache.store import Entry, Store
from analysis.data.loading import EMBEDDED
from analysis.notebook import cell_models, model_files, parameters, saving
from analysis.notebook.experiments import Experiment, Outcome, View, interruptible
from analysis.notebook.parameters import ParameterError
from analysis.notebook.setting import Setting

if TYPE_CHECKING:
    from analysis.notebook.outputs import Board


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


def in_batch() -> str | None:
    """The hash of the batch run's request, where nobody is watching."""
    return os.environ.get("ANALYSIS_BATCH")


def is_fresh() -> bool:
    return "ANALYSIS_FRESH" in os.environ


def store_for(output_dir: str) -> Path:
    return Path(output_dir, ".resume", "store").expanduser().absolute()


class LiveStudy:
    declared: type[BaseModel]
    takes: Collection[str]
    shared = Shared
    name: str | None = None  # That of its notebook, where a replication states it.
    folder: Path | None = None  # Where that replication's modules are.
    key: str | None = None  # The experiment whose figure opens the report.
    summarise: Callable[..., str] | None = None  # It answers the notebook's question.

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        self.namespace = namespace
        self.store: Store = namespace.get("__store__") or Store(fresh=is_fresh())
        self.experiments: dict[str, Experiment] = {}
        self.views: dict[str, View] = {}
        self.defaults: dict[str, Any] = {}
        self.meanings: dict[str, str] = {}
        self._requirements: Callable[[Setting], None] = lambda p: p.check_model(p.model)

    def __depends_on__(self) -> Any:
        raise ValueError("An experiment uses `study`, whose state it cannot record. Use `p`.")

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

    def requires(self, function: Callable[[Setting], None]) -> None:
        """function(p) raises a ValueError for values that do not go together, or with the data."""
        self._requirements = function

    @property
    def cells(self) -> parameters.Cells:
        return parameters.Cells(self.namespace, self.declared, self.declared.model_fields, {})

    def values(self, **changes: Any) -> dict[str, Any]:
        """The checked parameters, as they stand now but for the changes."""
        (cells := self.cells).require_known()
        for name in changes:
            checks.one_of("parameter", name, cells.names)
        watched = parameters.watched(self.declared)
        takes_models = [name for name, kind in watched.items() if kind == "model"]
        given = self.defaults | cells.given() | changes
        given = cell_models.named(given, takes_models, self.namespace)
        checked = parameters.checked(self.declared, given)
        for name in sorted({*checked["experiments"]} - {*self.experiments, "all"}):
            self._require_further_down(name)
        return {name: checked[name] for name in cells.help}

    def unchecked(self, **changes: Any) -> Setting:
        """`p`, without the time that it takes to load the data and try the model."""
        values = self.values(**changes)
        self.store.folder = store_for(values["output_dir"])
        return Setting(values, self.store, parameters.watched(self.declared), self.takes)

    def now(self, **changes: Any) -> Setting:
        """`p`. Its record holds what checking the data and the model had to say."""
        model_files.forget_edited()
        try:
            Shared(self._requirements)(p := self.unchecked(**changes))
        except ValueError as error:
            raise ParameterError(error) from None
        return p

    def adopt(self, **changes: Any) -> None:
        """Let these values count for the whole notebook, until its parameters cell runs again."""
        self.now(**changes)
        since = len(self.namespace.get("In", []))
        adopted = self.namespace.setdefault(parameters.ADOPTED, {})
        adopted.update({name: (value, since) for name, value in changes.items()})

    @cached_property
    def board(self) -> "Board":
        from analysis.notebook.outputs import Board

        return Board(self)

    def asked(self, p: Setting) -> list[str]:
        names = p.peek("experiments")
        return [name for name in self.experiments if name in names or "all" in names]

    def from_file(self, name: str, code: str, p: Setting) -> Entry | None:
        """The saved file serves too, where the store has been cleared or was left behind."""
        found = self._held(p).get(name)
        if found and found.code == code and not p.differences(found.record.reads):
            return found.record, found.result
        return None

    def is_wanted(self, name: str, p: Setting) -> bool:
        """What a batch run holds does not depend on which other runs share its store."""
        return not in_batch() or name in [*self.asked(p), *self._held(p)]

    def outcome(self, name: str, p: Setting, *, compute: bool = False) -> Outcome | None:
        if not self.is_wanted(name, p):
            return None
        return self.experiments[name].outcome(p, compute=compute)

    def outcomes(self, p: Setting) -> tuple[dict[str, Outcome], dict[str, str]]:
        """All finished work that matches `p`; and for each that is missing, why. Nothing runs."""
        held, asked = self._held(p), self.asked(p)
        found, missing = {}, {}
        for name in dict.fromkeys([*self.experiments, *held]):
            is_defined = name in self.experiments and not self.experiments[name].undefined
            outcome = self.outcome(name, p) if is_defined else None
            changed = p.differences(held[name].record.reads) if name in held else []
            if outcome and name in held and not (changed or outcome.claims):
                # The cell with its claims may not have run since a restart.
                outcome = held[name] if held[name].code == outcome.code else outcome
            if outcome and (outcome.result is not None or name in asked):
                found[name] = outcome
            elif changed:
                names = ", ".join(name.removeprefix(FILE) for name in changed)
                missing[name] = f"Computed with another {names}."
            elif name in held and not (is_defined and held[name].code):
                found[name] = held[name]
            elif name in held:
                missing[name] = "Computed with other code."
            elif name in asked:
                missing[name] = "Not yet run with these parameters."
        for name in {*p.peek("experiments")} - {*self.experiments, *held, "all"}:
            missing[name] = "Not yet defined in this kernel."
        return found, missing

    def plan(self) -> tuple[list[str], list[str]]:
        """Once all is defined: the experiments that will run, and the notes. Nothing runs."""
        p = self.now()
        self._require_defined(p, self.experiments)
        reasons = {name: self.experiments[name].refusal(p) for name in self.asked(p)}
        running = [name for name, reason in reasons.items() if not reason]
        notes = _grouped("Skipped", {name: reason for name, reason in reasons.items() if reason})
        if not running:
            raise ParameterError("\n".join(["Every experiment was skipped.", *notes]))
        notes = [*p.record.notes.values(), *notes]
        notes += [p.loaded.summary()] * (p.dataset != EMBEDDED)
        return running, [*notes, self.estimate(p, running)] if p.peek("estimate") else notes

    def estimate(self, p: Setting, names: Iterable[str]) -> str:
        return p.estimated([w for name in names for w in self.experiments[name].works(p.anew())])

    @interruptible()
    def check(self) -> None:
        """Check the parameters, the data and the model, and say what there is."""
        from analysis.notebook.summaries import show_check

        p = self.now()
        try:
            saving.require_place(saving.path_of(self.values()))
        except FileExistsError as error:
            raise ParameterError(error) from None
        _ = p.data  # Moving to a layer has notes of its own.
        show_check(self, p)

    def result(self) -> xr.DataTree:
        """What `save` would write."""
        p = self.now()
        return self._assembled(p, *self.outcomes(p))

    @interruptible()
    def browse(self, *, leaving_out: Collection[Experiment] = ()) -> None:
        """Show a table of the other experiments, and run those that are among `experiments`."""
        from analysis.notebook.chooser import browse

        browse(self, leaving_out)

    def verdicts(self) -> None:
        """Show the claims of all finished experiments that match the parameters."""
        from analysis.notebook.summaries import show_verdicts

        show_verdicts(self)

    _ipython_display_ = verdicts

    def save(self) -> None:
        """Write every finished result that matches the parameters, and say what is left out."""
        from analysis.notebook.summaries import show_saved

        p, path = self.now(), saving.path_of(self.values())
        found, missing = self.outcomes(p)
        remarks = [*_remarks(found, missing), *self.cells.suspects()]
        if count := sum(outcome.result is not None for outcome in found.values()):
            line = f"Saved {count} {'experiment' if count == 1 else 'experiments'} to {path}."
            if copy := results.update(self._assembled(p, found, missing), path):
                remarks.append(f"The file as it was before is kept as {copy}.")
        else:
            line = f"There is nothing to save, so {path} is left as it is."
        show_saved(self, p, found, line, remarks)
        skips = [name in found and found[name].skipped for name in self.asked(p)]
        if skips and all(skips) and not missing:
            raise ParameterError("\n".join(["Every experiment was skipped.", *remarks]))
        if self.experiments:  # After a restart, the cells that define them may not have run.
            self._require_defined(p, [*self.experiments, *found, *self._further_down()])

    def _assembled(self, p: Setting, found: dict[str, Outcome], missing: Any) -> xr.DataTree:
        notes = _remarks(found, missing)
        if adopted := self.cells.adopted():
            notes.append(f"A panel set {parameters.listed(adopted)}, and not the notebook's cells.")
        if p.peek("estimate") and (
            running := [n for n in self.asked(p) if n in found and found[n].code]
        ):
            notes.append(self.estimate(p, running))
        tree = saving.assemble(p, self.values() | {"experiments": [*found]}, found, notes)
        if self.name:
            tree.attrs["notebook"] = self.name
        return tree

    def _held(self, p: Setting) -> dict[str, Outcome]:
        place = {name: p.peek(name) for name in ("output_dir", "result_name")}
        return {} if self.store.fresh else saving.held(saving.path_of(place))

    def _further_down(self) -> list[str]:
        """The experiments that the running notebook's file defines, even if they have not run."""
        cells = _running_notebook()
        sources = "\n".join(cell["source"] for cell in cells)
        decorated = re.findall(r"^@study\.experiment\b.*?^def (\w+?)_?\(", sources, re.M | re.S)
        return [*catalogue.experiments(cells), *decorated]

    def _require_further_down(self, name: str) -> None:
        """Without the notebook's file, only a near miss is known to be wrong by now."""
        known = dict.fromkeys([*self._further_down(), *self.experiments])
        if name not in known and (_running_notebook() or get_close_matches(name, known, 1, 0.75)):
            raise _unknown(name, known)

    def _require_defined(self, p: Setting, known: Iterable[str]) -> None:
        known = [*dict.fromkeys(known)]
        for name in {*p.peek("experiments")} - {*known, "all"}:
            raise _unknown(name, known)


def _running_notebook() -> list[catalogue.Cell]:
    """Its cells as last saved. Jupyter names the file, and so does papermill's command line."""
    names = [os.environ.get("JPY_SESSION_NAME", "")]
    with suppress(psutil.Error):
        command = psutil.Process().parent().cmdline()
        if any(Path(word).stem == "papermill" for word in command[:3]):
            names += [word for word in command if word.endswith(".ipynb")][:1]
    for name in names:
        with suppress(OSError, ValueError):
            return catalogue.cells(Path(name))
    return []


def _unknown(name: str, known: Iterable[str]) -> ParameterError:
    message = checks.unknown("experiment", name, known)
    return ParameterError(f"{message} If it is your own, tag its cell experiment:{name}, and save.")


def _remarks(found: dict[str, Outcome], missing: dict[str, str]) -> list[str]:
    skipped = {name: outcome.skipped for name, outcome in found.items() if outcome.skipped}
    return _grouped("Skipped", skipped) + _grouped("Left out", missing)


def _grouped(verb: str, reasons: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [f"{verb} {', '.join(alike)}. {reason}" for reason, alike in names.items()]
