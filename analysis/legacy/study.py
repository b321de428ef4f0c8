"""`Study(globals())`, which takes the parameters once, and keeps what a notebook records in it."""

import time
from collections.abc import Collection, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
import xarray as xr

from analysis import checks, fingerprints, results, training
from analysis.legacy import rules
from analysis.notebook import claims, estimates, following, live, parameters, saving, tables
from analysis.notebook.experiments import Outcome
from analysis.notebook.setting import Setting
from analysis.notebook.sweeps import Protocol, sweep
from analysis.progress import followed_by
from analysis.resume.reading import kept
from analysis.resume.store import Record, Store
from analysis.runtime import random_state_kept, seeded

_COMMON = {"seed": rules.whole(0), "repeats": rules.whole(), "device": rules.text}
_COMMON |= {"dataset": rules.text, "model": rules.model, "lr": rules.real(), "steps": rules.whole()}
_COMMON |= {"optimizer": rules.choice(training.OPTIMIZERS), "batch_size": rules.whole(2)}
_PLACES = {"output_dir": rules.folder, "result_name": rules.file_name}
_UNLESS_DECLARED = dict.fromkeys(["labels", "task", "drop", "tokenizer", "weights"])
_UNLESS_DECLARED |= {"image_size": 224, "text_length": 100, "series": False, "missing": "refuse"}


class Study:
    """Made from `globals()` in the cell after the parameters, with a rule for each extra one."""

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        /,
        experiments: Sequence[str],
        takes: Collection[str] = (),
        **extra: rules.Rule,
    ) -> None:
        self._started, self._namespace, self._takes = time.monotonic(), namespace, takes
        self._rules = _COMMON | _PLACES | {"experiments": rules.some_of(experiments), **extra}
        self.parameters, self._experiments = _checked(namespace, self._rules), list(experiments)
        self.path, self._sweeps = saving.path_of(self.parameters), count()
        self.notes: list[str] = []
        self.skipped: dict[str, str] = {}
        self._outcomes: dict[str, Outcome] = {}
        # In JupyterLab these cells are edited and run in any order, so only a batch run resumes.
        folder = live.store_for(self.parameters["output_dir"]) if live.in_batch() else None
        self._store = namespace.get("__store__") or Store(folder, fresh=live.is_fresh())
        self._set({name: value for name, value in self.parameters.items() if name != "at"})
        self.device, self.seeds = torch.device(self._p.device), self._p.seeds
        for name in (name for name, rule in self._rules.items() if rule is rules.model):
            try:
                self.check(self.parameters[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None

    def __getattr__(self, name: str) -> Any:
        if name not in ("data", "at", "is_fixed", "build", "work"):
            raise AttributeError(f"A Study has no attribute {name!r}")
        return getattr(self._p, "layer" if name == "at" else name)

    def check(self, name: str) -> None:
        with random_state_kept():
            self._p.check_model(name)
        self._pass_notes_on()

    def move_to_layer(self, at: str | None) -> None:
        self._set(self.parameters | {"at": at})

    def load_alike(self, path: str) -> Any:
        return self._p.load_alike(path)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            print(text)

    def skip(self, names: Iterable[str], reason: object) -> None:
        wanted = self._namespace["experiments"]
        if dropped := [name for name in names if name in wanted]:
            self._namespace["experiments"] = [name for name in wanted if name not in dropped]
            self.skipped |= dict.fromkeys(dropped, str(reason))
            self.note(f"Skipped {', '.join(dropped)}. {reason}")

    @contextmanager
    def skipping(self, names: Iterable[str]) -> Iterator[None]:
        try:
            with random_state_kept():
                yield
        except ValueError as error:
            self.skip(names, error)

    def estimate(self, *works: estimates.Work) -> None:
        self.note(self._p.estimated([work * len(self.seeds) for work in works]))

    def runs(self, **by_experiment: float) -> float:
        return sum(by_experiment.get(name, 0) for name in self._namespace["experiments"])

    def sweep(self, protocol: Protocol, /, **dimensions: Iterable[Any]) -> xr.Dataset:
        code = fingerprints.of_values(live.in_batch(), self._reads(), next(self._sweeps))
        calls, name = count(), getattr(protocol, "__name__", "sweep")

        def repeated(repeat: int, **point: Any) -> xr.Dataset:
            def compute(p: object = None) -> xr.Dataset:
                with seeded(self.seeds[repeat], self.device):
                    found = protocol(seed=self.seeds[repeat], **point)
                return found if isinstance(found, xr.Dataset) else xr.Dataset(found)

            if not live.in_batch():
                return compute()
            with followed_by(progress):
                return kept(self._p, code, str(next(calls)), compute)

        repeated.__name__, progress = name, following.Progress(name, lambda html: None)
        result = sweep(repeated, repeat=range(len(self.seeds)), **dimensions)
        self._pass_notes_on()
        return result.assign_coords(seed=("repeat", self.seeds))

    def record(self, experiment: str, result: xr.Dataset, *claims: claims.Claim) -> None:
        unstated = [replace(claim, origin="") for claim in claims]
        self._outcomes[experiment] = Outcome(Record(), result, unstated)
        following.announce("done", experiment)

    def get(self, experiment: str) -> xr.Dataset | None:
        return self._outcomes[experiment].result if experiment in self._outcomes else None

    def result(self) -> xr.DataTree:
        held = {} if live.in_batch() else saving.held(self.path)
        found = {n: o for n, o in held.items() if not self._p.differences(o.record.reads)}
        found |= {n: Outcome(Record(), skipped=reason) for n, reason in self.skipped.items()}
        found |= self._outcomes
        given = self.parameters | {"experiments": [*{*self.parameters["experiments"], *found}]}
        given["experiments"].sort(key=[*self._experiments, *found].index)
        self._reads()
        self._p.record.seconds = time.monotonic() - self._started
        return saving.assemble(self._p, given, found, self.notes)

    def save(self) -> None:
        if self.skipped and not self._namespace["experiments"] and not self._outcomes:
            raise ValueError("\n".join(["Every experiment was skipped.", *self.notes]))
        results.update(self.result(), self.path)
        self._store.prune()

    def _set(self, values: dict[str, Any]) -> None:
        """Any text may name a file that the result depends on."""
        is_model = {
            name: rule in (rules.model, rules.any_model) for name, rule in self._rules.items()
        }
        watched = {n: "model" if is_model[n] else "file" for n in values if n not in _PLACES}
        self._p = Setting(_UNLESS_DECLARED | values, self._store, watched, self._takes)
        for note in self._p.data.notes:
            self._p.note(note)
        self._pass_notes_on()

    def _reads(self) -> dict[str, Any]:
        for name in self.parameters.keys() - {"at", *_PLACES}:
            getattr(self._p, name)
        return self._p.record.reads

    def _pass_notes_on(self) -> None:
        for text in [*self._p.record.notes.values(), *self._p.record.doubts.values()]:
            self.note(text)

    def _repr_html_(self) -> str:
        left = [name for name in self._experiments if name not in self._outcomes]
        asides = self.notes + [f"Experiments not run: {', '.join(left)}."] * bool(left)
        return claims.to_html(self.result()["claims"].to_dataset(), asides)

    def __repr__(self) -> str:
        return tables.as_text(self.result()["claims"].to_dataset()) or "No claims yet."


def _checked(
    namespace: MutableMapping[str, Any], declared: dict[str, rules.Rule]
) -> dict[str, Any]:
    """Replace each parameter by its checked value and return them, or raise with every problem."""
    unknown = [n for n in parameters.injected(namespace.get("In", [])) if n not in declared]
    problems, values = [checks.unknown("parameter", name, declared) for name in unknown], {}
    for name, rule in declared.items():
        try:
            values[name] = rule(name, namespace[name])
        except KeyError:
            problems.append(f"{name} is not set. Define it in the parameters cell and run that.")
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError("\n".join(problems))
    namespace.update(values)
    return values
