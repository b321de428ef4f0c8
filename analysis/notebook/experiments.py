"""An experiment owns its protocol, its claims and its figure."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np
import torch
import xarray as xr

from analysis import lockstep, models
from analysis.cache import repeats
from analysis.cache.code import Reach
from analysis.cache.steps import Shared, computed, kept, warnings_noted
from analysis.cache.store import Entry, Record
from analysis.data.loading import EMBEDDED
from analysis.models import factories
from analysis.notebook import estimates
from analysis.notebook.claims import Claim
from analysis.notebook.parameters import ParameterError
from analysis.notebook.setting import Setting
from analysis.progress import progress
from analysis.results import stack
from analysis.runtime import CPU, seeded


class SkippedError(ValueError):
    """The experiment cannot apply to these parameters. The others go on."""


class Interrupted(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of the traceback."""
        return [
            "Interrupted. Finished work is kept, and running the cell again goes on from there."
        ]


@contextmanager
def interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted from None


def require(condition: object, reason: str) -> None:
    """Skip the experiment, with this reason, unless the condition holds."""
    if not condition:
        raise SkippedError(reason)


@contextmanager
def skipping(*kinds: type[Exception]) -> Iterator[None]:
    """Skip the experiment if the block raises one of these, or by default a ValueError."""
    kinds = kinds or (ValueError,)
    try:
        yield
    except kinds as error:
        raise SkippedError(str(error)) from None


@dataclass
class Outcome:
    """A result with its claims, or the reason why there is none."""

    record: Record
    result: xr.Dataset | None = None
    claims: list[Claim] = field(default_factory=list)
    skipped: str | None = None
    code: str | None = None


class Host(Protocol):
    """The notebook's study, as far as an experiment needs it."""

    def now(self, **changes: Any) -> Setting: ...

    def show(self, shown: "Experiment | View") -> None: ...


class Experiment:
    """protocol(p, seed, **point) runs at each point of its dimensions, in each repeat.

    Without the argument `seed` it has no repeats. A dimension is a list, or a function of `p`.
    `needs(p)` may skip the experiment before it starts. `cost(p)` lists one repeat's `p.work`s, and
    any other seconds.
    """

    def __init__(self, study: Host, name: str) -> None:
        self.study, self.name = study, name
        self._claims: Callable[..., Iterable[Claim]] = lambda result, p: ()
        self._finish: Callable[..., xr.Dataset] | None = None
        self.draw: Callable[..., Any] | None = None
        self.is_shown = False  # Whether a cell of its own has shown it.

    def define(self, protocol: Any, needs: Any, cost: Any, dimensions: Mapping[str, Any]) -> None:
        """Running its cell again leaves the claims and the figure that other cells gave it."""
        self._protocol, self._needs, self._cost = protocol, needs, cost
        self._dimensions, self.module = dimensions, protocol.__module__
        # The docstring's first paragraph is the question, and the others explain the protocol.
        question, _, self.explanation = (inspect.getdoc(protocol) or "").partition("\n\n")
        self.question = " ".join(question.split())
        self.is_repeated = "seed" in inspect.signature(protocol).parameters

    def finish(self, function: Callable[..., xr.Dataset]) -> None:
        """function(result, p) returns the joined points with whatever else is to be saved."""
        self._finish = function

    def claims(self, function: Callable[..., Iterable[Claim]]) -> None:
        """function(result, p) yields the claims."""
        self._claims = function

    def figure(self, function: Callable[..., Any]) -> None:
        """function(result, p) draws, and may yield findings. Its docstring is the caption."""
        self.draw = function

    def __depends_on__(self) -> list[Any]:
        return [self.name, self._protocol, self._needs, self._dimensions, self._finish]

    def __getstate__(self) -> dict[str, Any]:
        """A worker only computes it, and has no use for the notebook."""
        return vars(self) | dict.fromkeys(["study", "_claims", "draw"])

    def __repr__(self) -> str:
        return f"<The experiment {self.name}>"

    @interruptible()
    def run(self, **changes: Any) -> xr.Dataset:
        """The result at the notebook's parameters, but for these. The saved file is not touched."""
        result = self.of(p := self.study.now(**changes)).copy(deep=True)
        p.store.prune()
        return result

    @interruptible()
    def show(self) -> None:
        """Its figure, verdicts and controls. It runs first, if it is among `experiments`."""
        self.is_shown = True
        self.study.show(self)

    _ipython_display_ = show

    def of(self, p: Setting) -> xr.Dataset:
        """The result, for use within other work. It is shared, and must not be changed."""
        if isinstance(result := kept(p, p.code_of(self), "", self._computed), str):
            raise SkippedError(result)
        return result

    def find(self, p: Setting) -> Entry | None:
        """Its finished work at these values."""
        return p.store.find(p.code_of(self), "", p.peek)

    def outcome(self, p: Setting, *, compute: bool) -> Outcome | None:
        """None if it has not been computed, and is not to be."""
        if missing := self.undefined:
            raise ParameterError(f"{self.name} needs {', '.join(missing)}. Run the cells above it.")
        code, found = p.code_of(self), self.find(p)
        if not found:
            if not compute:
                return None
            found = computed(p, code, "", self._computed)
            p.store.prune()
        return self.judged(p, found[0], found[1], code)

    def judged(
        self, p: Setting, record: Record, result: xr.Dataset | str, code: str | None = None
    ) -> Outcome:
        """A finished result with its claims."""
        own = p.anew()
        own.absorb(record)
        own.record.seconds = record.seconds
        if isinstance(result, str):
            return Outcome(own.record, skipped=result)
        p.code_of(self._claims)  # This refuses claims that read the notebook's globals.
        with warnings_noted(Record()):
            made = [*self._claims(result.copy(), own)]
        for doubt in own.record.doubts.values():
            made = [claim.given(False, doubt) for claim in made]
        return Outcome(own.record, result, made, code=code)

    def refusal(self, p: Setting) -> str | None:
        """Why it would be skipped, as far as that is known before it runs."""
        try:
            if self._needs:
                Shared(self._needs)(p)
        except SkippedError as reason:
            return str(reason)
        return None

    def works(self, p: Setting) -> list[estimates.Work | float]:
        """Those of all its repeats."""
        times = p.repeats if self.is_repeated else 1
        return [work * times for work in self._cost(p)] if self._cost else []

    def seconds(self, p: Setting) -> float:
        """Its likely time. Counting a model's operations is slow, so that is kept too."""

        def estimated(p: Setting) -> xr.Dataset:
            seconds = estimates.estimate(self.works(p), torch.device(p.device))[0]
            return xr.Dataset({"seconds": seconds})

        return kept(p, p.code_of(self._cost), f"{self.is_repeated}", estimated).seconds.item()

    @property
    def reach(self) -> Reach:
        """All the code behind what it shows."""
        return Reach([self, self._claims, self.draw])

    @property
    def undefined(self) -> list[str]:
        """What it uses from cells that have not run, as after a restart."""
        return sorted(self.reach.undefined)

    def _computed(self, p: Setting) -> xr.Dataset | str:
        def point(repeat: int | None = None, **place: Any) -> xr.Dataset:
            place |= {} if repeat is None else {"seed": seeds[repeat]}
            return _point(self._protocol, place, p)

        if reason := self.refusal(p):
            return reason
        try:
            seeds = p.seeds if self.is_repeated else []
            grid = {name: v(p) if callable(v) else v for name, v in self._dimensions.items()}
            if len(seeds) > 1 and (cores := _cores(p)) > 1:
                steps = [self._unfinished(p, grid, seed) for seed in seeds]
                repeats.ahead(p, steps, cores, self.name)
            device = torch.device(p.peek("device"))
            with seeded(0, device):
                if seeds:
                    grid = {"repeat": range(len(seeds))} | grid
                    result = _swept(point, grid, self.name, len(seeds), device)
                    result = result.assign_coords(seed=("repeat", seeds))
                else:
                    result = _swept(point, grid, self.name).copy()
                return self._finish(result, p) if self._finish else result
        except SkippedError as skipped:
            return str(skipped)

    def _unfinished(self, p: Setting, grid: dict[str, Any], seed: int) -> list[repeats.Step]:
        code, places = p.code_of(self._protocol), _places(grid | {"seed": [seed]})
        waiting = [place for place in places if not p.store.find(code, Reach(place).hash, p.peek)]
        return [
            partial(_in_worker, factories.in_notebook, self._protocol, place) for place in waiting
        ]


class View:
    """function(results, p) draws on several finished results, and yields findings or explorers."""

    def __init__(self, study: Host, function: Callable[..., Any]) -> None:
        self.study, self.draw, self.name = study, function, function.__name__

    @property
    def reach(self) -> Reach:
        return Reach(self.draw)

    @interruptible()
    def show(self) -> None:
        self.study.show(self)

    _ipython_display_ = show


def sweep(protocol: Callable[..., Mapping[Any, Any]], /, **dimensions: Iterable[Any]) -> xr.Dataset:
    """Call protocol(**point) for each combination of values, and join along the named dimensions.

    The protocol returns a Dataset, or a mapping of numbers and DataArrays.
    """
    return _swept(protocol, dimensions, getattr(protocol, "__name__", "sweep"))


def _swept(
    protocol: Callable[..., Mapping[Any, Any]],
    dimensions: Mapping[str, Iterable[Any]],
    description: str,
    n_repeats: int = 1,
    device: torch.device = CPU,
) -> xr.Dataset:
    """Repeats, which are the first dimension, run in lockstep so that their training stacks."""
    grid = {name: [v] if isinstance(v, str) else list(v) for name, v in dimensions.items()}
    for name, values in grid.items():
        if not values or len(set(values)) < len(values):
            raise ValueError(f"{name} must have one or more different values, not {values}.")
    places = _places(grid)
    ticks, results = progress(places, description), {}

    def work_through(numbers: Iterable[int]) -> None:
        for number in numbers:
            next(ticks)
            try:
                results[number] = protocol(**places[number])
            except Exception as error:
                error.add_note(f"At the sweep's point {places[number]}.")
                raise

    shares = np.array_split(range(len(places)), n_repeats)
    with closing(ticks):
        if n_repeats > 1:
            lockstep.run([partial(work_through, share) for share in shares], device)
        else:
            work_through(shares[0])
    return _joined((results[number] for number in range(len(places))), list(grid.items()))


def _joined(results: Iterator[Any], grid: list[tuple[str, list[Any]]]) -> xr.Dataset:
    if not grid:
        result = next(results)
        return result if isinstance(result, xr.Dataset) else xr.Dataset(result)
    (name, values), *inner = grid
    return stack(name, {value: _joined(results, inner) for value in values})


def _places(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _point(protocol: Callable[..., Any], place: dict[str, Any], p: Setting) -> xr.Dataset:
    def compute(p: Setting) -> xr.Dataset:
        p.notice(place.values())
        # An arm and its control are paired, also in the global generators.
        with seeded(place.get("seed", 0), p.peek("device")):
            found = protocol(p, **place)
        return found if isinstance(found, xr.Dataset) else xr.Dataset(found)

    return kept(p, p.code_of(protocol), Reach(place).hash, compute)


def _in_worker(
    in_notebook: dict[str, factories.Factory],
    protocol: Callable[..., Any],
    place: dict[str, Any],
    p: Setting,
) -> None:
    factories.in_notebook.update(in_notebook)
    _point(protocol, place, p)


def _cores(p: Setting) -> int:
    """How many to spend on repeats of their own. A larger network is better off sharing them."""
    is_small = p.peek("dataset") == EMBEDDED and not models.is_own(p.peek("model"))
    given = os.environ.get("ANALYSIS_WORKERS", str(torch.get_num_threads() if is_small else 1))
    if not given.isdigit():
        raise ValueError(f"ANALYSIS_WORKERS must be a whole number, not {given!r}.")
    return int(given) if p.peek("device") == "cpu" else 1
