"""One run of a notebook: its checked parameters, its results and its claims."""

import json
import math
import time
import warnings
from collections.abc import Collection, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import models, results
from analysis.data import Data, Split
from analysis.notebook import claims, estimates, keeping, parameters, rules, sources
from analysis.notebook.claims import Claim
from analysis.notebook.rules import Rule
from analysis.notebook.subject import Subject
from analysis.notebook.sweeps import Protocol, sweep
from analysis.runtime import CPU, derive_seed, random_state_kept, resolve_device, seeded


class Study:
    """Made from `globals()` in the cell after the parameters, with a rule for each extra one.

    It checks and converts the parameters in place, then finds the `device` and loads the `data`.
    `takes` lists which of "streamed images", "texts" and "several labels" the notebook can use.
    """

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        /,
        experiments: Sequence[str],
        takes: Collection[str] = (),
        **extra: Rule,
    ) -> None:
        self._started, self._namespace = time.monotonic(), namespace
        declared = {**parameters.COMMON, "experiments": rules.some_of(experiments), **extra}
        self.parameters = parameters.check(namespace, declared)
        self.device = resolve_device(self.parameters["device"])
        repeats = range(self.parameters["repeats"])
        self.seeds = [derive_seed(self.parameters["seed"], "repeat", i) for i in repeats]
        self.path = Path(self.parameters["output_dir"], f"{self.parameters['result_name']}.nc")
        self.notes: list[str] = []
        self.skipped: dict[str, str] = {}
        self._experiments, self._sweeps = list(experiments), count()
        self._groups: dict[str, xr.Dataset] = {}
        self._claims: dict[str, tuple[Claim, ...]] = {}

        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            self._subject = Subject(self.parameters, takes)
        for warning in caught:  # What the loader left out belongs with the result.
            self.note(str(warning.message))
        self._inputs = sources.of_inputs(self.parameters) | sources.hashed(self.data.also_read)
        self._code: dict[str, str | None] = {}
        for name in (name for name, rule in declared.items() if rule is rules.model):
            try:
                self.check(self.parameters[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        self._depend_on(
            self.parameters["model"], self._trial_classes(declared["model"] is rules.model)
        )

    @property
    def data(self) -> Data:
        return self._subject.data

    @property
    def at(self) -> str | None:
        """The layer whose outputs stand in for the inputs, after `move_to_layer`."""
        return self._subject.at

    @property
    def is_fixed(self) -> bool:
        """Whether `model` is one given network, whose width, depth and so on cannot be changed."""
        subject = self._subject
        return bool(models.is_own(subject.model) or subject.weights or subject.at)

    def build(
        self,
        name: str,
        shape: Any = None,
        outputs: Any = None,
        *,
        fresh: bool = False,
        device: Any = None,
        **design: Any,
    ) -> Any:
        """A new network, by default for the data and on the study's device.

        `model` starts from `weights` unless `fresh`. Only zoo models take the `design`.
        """
        target = self.device if device is None else resolve_device(device)
        return self._subject.build(name, shape, outputs, target, fresh, **design)

    def check(self, name: str) -> None:
        """Raise a ValueError unless the named model takes the data."""
        for note in self._subject.check(name):
            self.note(note)
        self._depend_on(name)

    def move_to_layer(self, at: str | None) -> None:
        """Make that layer's outputs the `data`, and let `model` start there."""
        if note := self._subject.move_to_layer(at, self.device):
            self.note(note)

    def load_alike(self, path: str) -> Data:
        """Another dataset, read as `dataset` was and with its vocabulary."""
        other = self._subject.load(path, self.data.vocabulary)
        self._inputs |= sources.hashed(other.also_read)
        keeping.start(self._inputs, self._code)
        return other

    def note(self, text: str) -> None:
        """Tell the reader now, and in the result and the report."""
        if text not in self.notes:
            self.notes.append(text)
            print(text)

    def skip(self, names: Iterable[str], reason: object) -> None:
        """Take those of these experiments that were asked for out of `experiments`, visibly."""
        wanted = self._namespace["experiments"]
        if dropped := [name for name in names if name in wanted]:
            self._namespace["experiments"] = [name for name in wanted if name not in dropped]
            self.skipped |= dict.fromkeys(dropped, str(reason))
            self.note(f"Skipped {', '.join(dropped)}. {reason}")

    @contextmanager
    def skipping(self, names: Iterable[str]) -> Iterator[None]:
        """Skip these experiments if the block raises a ValueError, which gives the reason."""
        try:
            with random_state_kept():
                yield
        except ValueError as error:
            self.skip(names, error)

    def estimate(self, *works: estimates.Work) -> None:
        """Note the time and memory for one repeat's work, times the repeats."""
        try:
            with random_state_kept():
                seconds, n_bytes = estimates.estimate(works, self.device)
        except (RuntimeError, ValueError) as error:
            self.note(f"There is no estimate, as a model does not run on the meta device: {error}")
            return
        held = [s.x.nbytes for s in (self.data.train, self.data.test) if isinstance(s, Split)]
        self.note(
            f"Estimate: {estimates.in_words(seconds * len(self.seeds))} on {self.device}, give or "
            f"take a factor of three; {n_bytes / 1e9:,.2f} GB there for the largest training step, "
            f"and {3 * sum(held) / 1e9:,.1f} GB for the data."
        )

    def runs(self, **by_experiment: float) -> float:
        """For `estimate`: the sum over the experiments that will run."""
        return sum(by_experiment.get(name, 0) for name in self._namespace["experiments"])

    def work(self, name: str, size: int, steps: float, **design: Any) -> estimates.Work:
        """For `estimate`: this many training steps of the named model, on batches of `size`."""
        make_model = partial(self.build, name, fresh=True, device=CPU, **design)
        return estimates.Work(make_model, self.data.shape, size, steps, bool(self.data.vocabulary))

    def sweep(self, protocol: Protocol, /, **dimensions: Iterable[Any]) -> xr.Dataset:
        """Sweep protocol(seed=..., **point) over the dimensions and over `repeat`.

        Within a repeat every point gets the same seed, also in the global generators, so that an
        arm and its control are paired. A resumed batch run does not call it for finished points.
        """
        number, calls, name = next(self._sweeps), count(1), getattr(protocol, "__name__", "sweep")
        grid: dict[str, Any] = {"repeat": range(len(self.seeds))}
        grid |= {key: [v] if isinstance(v, str) else list(v) for key, v in dimensions.items()}

        def repeated(repeat: int, **point: Any) -> Any:
            call = next(calls)
            keeping.announce("at", f"{name} {call}/{math.prod(map(len, grid.values()))}")
            with seeded(self.seeds[repeat], self.device):
                return keeping.kept(
                    partial(protocol, seed=self.seeds[repeat], **point), number, name, call
                )

        repeated.__name__ = name
        result = keeping.kept(partial(sweep, repeated, **grid), number, name)
        return result.assign_coords(seed=("repeat", self.seeds))

    def record(self, experiment: str, result: xr.Dataset, *claims: Claim) -> None:
        """Keep an experiment's result and claims, in place of those from an earlier run."""
        self._groups[experiment], self._claims[experiment] = result, claims
        keeping.announce("done", experiment)

    def get(self, experiment: str) -> xr.Dataset | None:
        """An experiment's result, if it ran. Figures read only this, so they can be redrawn."""
        return self._groups.get(experiment)

    def result(self) -> xr.DataTree:
        pairs = ((name, claim) for name, group in self._claims.items() for claim in group)
        tree = xr.DataTree.from_dict({**self._groups, "claims": claims.to_dataset(pairs)})
        run_time = round(time.monotonic() - self._started, 1)
        tree.attrs = results.provenance(self.parameters, str(self.device), run_time) | self._hashes
        tree.attrs |= {"notes": json.dumps(self.notes), "skipped": json.dumps(self.skipped)}
        return tree

    def save(self) -> None:
        results.save(self.result(), self.path)

    @cached_property
    def _hashes(self) -> dict[str, Any]:
        return {
            "data_hash": sources.data_hash(self._subject.loaded),
            "model_hash": sources.model_hash(self.parameters["model"], self._code),
            "sources": json.dumps(self._inputs | self._code),
        }

    def _depend_on(self, model: str, classes: Iterable[type] = ()) -> None:
        """Call it once the model has been built, since a factory may import more."""
        self._code = sources.of_code(model, classes) | self._code
        keeping.start(self._inputs, self._code)

    def _trial_classes(self, must_fit: bool) -> set[type]:
        """Build a given `model` once, which finds weights that do not fit, and list its layers."""
        name, weights = self.parameters["model"], self._subject.weights
        with random_state_kept(), suppress(*[] if must_fit else [ValueError]):
            if self.is_fixed:
                network = self.build(name, device=CPU, **self._subject.design)
                if weights and models.load_weights(network, weights, resized=network.state_dict()):
                    self.note(f"The last layer in {weights} has another size, so it starts fresh.")
                return {type(module) for module in network.modules()}
        return set()

    def _repr_html_(self) -> str:
        """The claims table, which is what a notebook shows for `study`."""
        asides = self.notes.copy()
        if left := [name for name in self._experiments if name not in self._groups]:
            asides.append(f"Experiments not run: {', '.join(left)}.")
        return claims.to_html(self.result()["claims"].to_dataset(), asides)

    def __repr__(self) -> str:
        lines = (
            f"{c.verdict:>12}  {c.statement}" for group in self._claims.values() for c in group
        )
        return "\n".join(lines) or "No claims yet."
