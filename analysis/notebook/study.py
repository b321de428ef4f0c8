"""A notebook's parameters and results. It captures no value, but reads all when something runs."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, KeysView, Mapping, MutableMapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil
import xarray as xr
from pydantic import BaseModel

from analysis import catalogue, checks
from analysis.cache import watching
from analysis.cache.steps import FILE, Shared
from analysis.cache.store import Store
from analysis.data.loading import EMBEDDED
from analysis.notebook import parameters, saving
from analysis.notebook.experiments import Experiment, Outcome
from analysis.notebook.parameters import ParameterError
from analysis.notebook.setting import Setting
from analysis.notebook.turns import in_batch

_PLAIN = (str, int, float, list, tuple, dict, type(None))
_OF_JUPYTER = ("In", "Out", "PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH")


class Study:
    declared: type[BaseModel]
    takes: Collection[str]
    name: str | None = None  # That of its notebook, where a replication states it.

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        self.namespace = namespace
        self.store: Store = namespace.get("__store__") or Store(
            fresh="ANALYSIS_FRESH" in os.environ
        )
        self.experiments: dict[str, Experiment] = {}
        self.defaults: dict[str, Any] = {}
        self.meanings: dict[str, str] = {}
        self._adopted: dict[str, Any] = {}
        self._requirements: Callable[[Setting], None] = lambda p: p.check_model(p.model)

    def __depends_on__(self) -> Any:
        raise ValueError("An experiment uses `study`, whose state it cannot record. Use `p`.")

    def requires(self, function: Callable[[Setting], None]) -> None:
        """function(p) raises a ValueError for values that do not go together, or with the data."""
        self._requirements = function

    @property
    def cells(self) -> "Cells":
        return self.namespace.get("__cells__") or running_cells(self.namespace)

    @property
    def in_view(self) -> list[str]:
        """The parameters that a reader is likely to change."""
        names = [n for n in self.cells.listed or self.declared.model_fields if n in self.names]
        return [name for name in names if self.defaults or name not in parameters.RARE]

    @property
    def names(self) -> KeysView[str]:
        return self.declared.model_fields.keys()

    def values(self, **changes: Any) -> dict[str, Any]:
        """The checked parameters, as they stand now but for the changes."""
        for name in changes:
            checks.one_of("parameter", name, self.names)
        watched = parameters.watched(self.declared)
        takes_models = [name for name, kind in watched.items() if kind == "model"]
        variables = {name: self.namespace[name] for name in self.names if name in self.namespace}
        given = self.defaults | variables | changes
        given = parameters.with_named_models(given, takes_models, self.namespace)
        checked = parameters.checked(self.declared, given)
        self._require_experiments(checked["experiments"], are_all_defined=False)
        return checked

    def unchecked(self, **changes: Any) -> Setting:
        """`p`, without the time that it takes to load the data and try the model."""
        values = self.values(**changes)
        self.store.folder = Path(values["output_dir"], ".resume", "store").expanduser().absolute()
        p = Setting(values, self.store, parameters.watched(self.declared), self.takes)
        for saved in self._held(p).values():  # The store may have been cleared, or left behind.
            if saved.code:
                self.store.hold(saved.code, "", (saved.record, saved.result))
        return p

    def now(self, **changes: Any) -> Setting:
        """`p`. Its record holds what checking the data and the model had to say."""
        try:
            watching.refresh()
            Shared(self._requirements)(p := self.unchecked(**changes))
        except ValueError as error:
            raise ParameterError(error) from None
        return p

    def refuse_strays(self) -> None:
        """A misspelt parameter is refused, and then renamed, so that mending its cell is enough."""
        strays = self.cells.strays(self.namespace, self.names)
        lines = [checks.unknown("parameter", name, self.names) for name in strays]
        for name in strays:
            self.namespace[f"_{name}"] = self.namespace.pop(name)
        if strays:
            fix = "If it is a variable of your own, save the notebook and run its cell again."
            fix += f" Until then it is called {', '.join(f'_{name}' for name in strays)}."
            raise ParameterError("\n".join([*lines, fix]))

    def about_strays(self) -> list[str]:
        return [
            f"{name} is no parameter, and changes nothing. Did you mean "
            f"{get_close_matches(name, self.names, 1, 0)[0]}?"
            for name in self.cells.strays(self.namespace, self.names)
        ]

    def adopt(self, **changes: Any) -> None:
        """Set the notebook's variables to these values, as a cell would."""
        self.now(**changes)
        self.namespace.update(changes)
        self._adopted |= changes

    def about_adopted(self, names: Collection[str]) -> list[str]:
        """A sentence, if a panel has set any of these and no cell has done so since."""
        values = {n: v for n, v in self._adopted.items() if n in names and self.namespace[n] is v}
        sentence = f"A panel has set {parameters.listed(values)}, until a cell sets another value."
        return [sentence] if values else []

    def asked(self, p: Setting) -> list[str]:
        names = p.peek("experiments")
        return [name for name in self.experiments if name in names or "all" in names]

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
        self.refuse_strays()
        p = self.now()
        self._require_experiments(p.peek("experiments"), are_all_defined=True)
        reasons = {name: self.experiments[name].refusal(p) for name in self.asked(p)}
        running = [name for name, reason in reasons.items() if not reason]
        notes = _grouped("Skipped", {name: reason for name, reason in reasons.items() if reason})
        if not running:
            raise ParameterError("\n".join(["Every experiment was skipped.", *notes]))
        notes = [*p.record.notes.values(), *notes]
        if p.dataset != EMBEDDED:
            notes.append(p.loaded.summary())
        return running, [*notes, self.estimate(p, running)] if p.peek("estimate") else notes

    def estimate(self, p: Setting, names: Iterable[str]) -> str:
        return p.estimated([w for name in names for w in self.experiments[name].works(p.anew())])

    def result(self) -> xr.DataTree:
        """What `save` would write."""
        p = self.now()
        found, missing = self.outcomes(p)
        notes = [*remarks(found, missing), *self.about_adopted(self.names)]
        running = [name for name in self.asked(p) if name in found and found[name].code]
        if p.peek("estimate") and running:
            notes.append(self.estimate(p, running))
        tree = saving.assemble(p, self.values() | {"experiments": [*found]}, found, notes)
        if self.name:
            tree.attrs["notebook"] = self.name
        return tree

    def _held(self, p: Setting) -> dict[str, Outcome]:
        place = {name: p.peek(name) for name in ("output_dir", "result_name")}
        return {} if self.store.fresh else saving.held(saving.path_of(place))

    def _require_experiments(self, names: Iterable[str], *, are_all_defined: bool) -> None:
        """A cell further down may define one, which only the notebook's file can rule out."""
        cells = self.cells
        known = dict.fromkeys([*cells.experiments, *self.experiments])
        further_down = [] if are_all_defined else [*known, *(n.rstrip("_") for n in cells.defined)]
        for name in sorted({*names} - {*self.experiments, *further_down, "all"}):
            is_near_miss = get_close_matches(name, known, 1, 0.75)
            if are_all_defined or cells.is_own or is_near_miss:
                raise ParameterError(
                    f"{checks.unknown('experiment', name, known)} If it is your own, "
                    f"tag its cell experiment:{name}, and save."
                )


def remarks(found: dict[str, Outcome], missing: dict[str, str]) -> list[str]:
    skipped = {name: outcome.skipped for name, outcome in found.items() if outcome.skipped}
    return _grouped("Skipped", skipped) + _grouped("Left out", missing)


def _grouped(verb: str, reasons: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [f"{verb} {', '.join(alike)}. {reason}" for reason, alike in names.items()]


class Cells:
    """What a notebook's cells tell of its parameters and its experiments.

    They may be the kernel's own, or only stand in for those. If they are complete, the kernel runs
    no others, as under papermill.
    """

    def __init__(
        self, cells: list[catalogue.Cell], *, is_own: bool = True, is_complete: bool = False
    ) -> None:
        main = "\n".join(catalogue.tagged(cells, "parameters"))
        others = [cell for cell in cells if "parameters" not in cell["metadata"]["tags"]]
        self.is_own, self.is_complete = is_own, is_complete
        self.listed = [*dict.fromkeys(catalogue.assigned(main))]
        self.meanings = {name: text for name, (_, text) in catalogue.assignments(main).items()}
        self.defined = {name for cell in others for name in catalogue.bound(cell["source"])}
        self.experiments = catalogue.experiments(cells)

    def strays(self, namespace: Mapping[str, object], parameters: Collection[str]) -> list[str]:
        """The variables that are meant as parameters, and are none."""

        def is_stray(name: str, is_plain: bool) -> bool:
            if name in self.listed:
                return is_plain or bool(get_close_matches(name, parameters, 1, 0.8))
            if not is_plain or name in self.defined or name in _OF_JUPYTER:
                return False
            return self.is_complete or bool(get_close_matches(name, parameters, 1, 0.8))

        others = (name for name in namespace if name not in parameters and name[0] != "_")
        return [name for name in others if is_stray(name, isinstance(namespace[name], _PLAIN))]


def running_cells(namespace: Mapping[str, Any]) -> Cells:
    """Those of this kernel's notebook as last saved, if papermill, VS Code or Jupyter names it."""
    of_papermill, of_vs_code = _given_to_papermill(), namespace.get("__vsc_ipynb_file__")
    path = Path(of_papermill or of_vs_code or os.environ.get("JPY_SESSION_NAME", ""))
    with suppress(OSError, ValueError):
        return cells_of(path.absolute(), path.stat().st_mtime_ns, is_complete=bool(of_papermill))
    return Cells([], is_own=False)


@lru_cache(maxsize=8)
def cells_of(notebook: Path, modified: int = 0, **about: bool) -> Cells:
    return Cells(catalogue.cells(notebook), **about)


@cache
def _given_to_papermill() -> str | None:
    with suppress(psutil.Error, AttributeError):  # A container's first process has no parent.
        command = psutil.Process().parent().cmdline()
        if any(Path(word).stem == "papermill" for word in command[:3]):
            return next((word for word in command if word.endswith(".ipynb")), None)
    return None
