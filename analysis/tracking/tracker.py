"""Measure a model at chosen steps of someone else's training loop."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor, nn

from analysis import checks, files, probing, results
from analysis.runtime import random_state_kept
from analysis.tracking import loggers
from analysis.tracking.readings import INSTRUMENTS, READINGS, Reading, Setting
from analysis.training import Loss


class Tracker:
    """Call `tracker.step()` after each `optimizer.step()`, and read `tracker.result`.

    instruments  names from INSTRUMENTS; or a mapping from each name to its options, or from a name
                 of your own to a function of the model that returns a number, a mapping of
                 numbers, or a Dataset.
    steps        the steps to measure, or n for every nth: each when it is reached or passed.
                 Step 0 is measured when this is made.
    data, test   a sample of `n_examples` is copied from each once, and serves every step.
    loss, task   by default the task's own loss, and the task that the first batch shows.
    at           for a token model, the layer where geometry and partition work.
    path         where the result is saved after each measurement. Another run that lies there is
                 kept in the folder `earlier` beside it, and any other file is refused.
    start        the steps already taken. Measurements up to there are kept from `path`.
    log          where each measurement's scalars go: a function(scalars, step), TensorBoard's
                 SummaryWriter, a Lightning logger, or a list of these.
    live         whether a notebook shows the curves, and redraws them after each measurement.

    Training is not disturbed. An instrument that fails the first time raises. Later it warns, and
    its values at that step are NaN.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        instruments: str | Iterable[str] | Mapping[str, Any] = ("performance", "partition"),
        *,
        steps: int | Iterable[int] = 100,
        test: Any = None,
        loss: Loss | None = None,
        task: str | probing.Task | None = None,
        at: str | None = None,
        n_examples: int = 256,
        path: str | os.PathLike[str] | None = None,
        start: int = 0,
        seed: int = 0,
        log: Any = None,
        live: bool = False,
    ) -> None:
        self._loggers, self._view = loggers.as_functions(log), _live_view() if live else None
        self.model, self.count = probing.unwrap(model), checks.whole("start", start, least=0)
        self.path = None if path is None else Path(path).expanduser()
        self._every, self._steps = _schedule(steps)
        n = checks.whole("n_examples", n_examples, least=4)
        with probing.borrowed(model):
            samples = [
                None if d is None else probing.sample(d, n, seed, model) for d in (data, test)
            ]
        if samples[0] is None:
            raise TypeError("Give examples as `data`: a tensor, (x, y), a Dataset or a DataLoader.")
        if at is None and not any(
            t.is_floating_point() for t in probing.tensors_in(samples[0].inputs)
        ):
            at = probing.first_embedding(model)
        self._readings = _readings(
            instruments, Setting(samples[0], samples[1], loss, at, seed, task)
        )
        self._groups: dict[str, xr.Dataset] = {}
        self._replaceable: bytes | None = None  # The file, if it holds nothing that we do not.
        if self.path and self.path.exists():
            earlier = _earlier_run(self.path)
            if start:
                kept = earlier.sel(step=slice(start))
                self._groups = {name: node.to_dataset() for name, node in kept.children.items()}
                if kept.step.size == earlier.step.size:
                    self._replaceable = self.path.read_bytes()
        guided = instruments.get("guidance") if isinstance(instruments, Mapping) else None
        if "guidance" in self._groups.keys() & self._readings.keys() and not _has_guide(guided):
            # The model that the earlier values compare with is gone, so these are another curve.
            self._readings[f"guidance_after_{start}"] = self._readings.pop("guidance")
        self._proven: set[str] = set()
        if not start and self._is_due(-1):
            self.measure()

    def step(self, number: int | None = None) -> None:
        """Count one step, or go to step `number`, and measure if that passes a chosen one."""
        before = self.count
        self.count = before + 1 if number is None else checks.whole("number", number, least=0)
        if self.count != before and self._is_due(min(before, self.count - 1)):
            self.measure()

    def measure(self) -> None:
        """Measure now, at the present step, and save, log and draw."""
        scalars: dict[str, float] = {}
        for name, read in self._readings.items():
            try:
                with random_state_kept(probing.placement(self.model)[0]):
                    found = results.stack("step", {self.count: read(self.model)})
            except Exception as error:
                if name not in self._proven:
                    error.add_note(f"While tracking {name!r}. To do without it, leave it out.")
                    raise
                warnings.warn(f"Step {self.count} has no {name!r}: {error}", stacklevel=3)
                found = self._groups[name].isel(step=slice(0)).reindex(step=[self.count])
            self._proven.add(name)
            self._groups[name] = _extended(self._groups.get(name), found)
            scalars |= loggers.scalars_of(name, found.isel(step=0))
        self._save()
        with random_state_kept(probing.placement(self.model)[0]):
            loggers.send(self._loggers, scalars, self.count, is_first=self.result.sizes["step"] < 2)
            if self._view:
                self._view.update(self.result)

    @property
    def result(self) -> xr.DataTree:
        """A group for each instrument, all along `step`."""
        steps = sorted({int(step) for group in self._groups.values() for step in group.step.values})
        groups = {name: group.reindex(step=steps) for name, group in self._groups.items()}
        return xr.DataTree.from_dict({"/": xr.Dataset(coords={"step": steps}), **groups})

    def _is_due(self, before: int) -> bool:
        if self._every:
            return before // self._every < self.count // self._every
        return any(before < step <= self.count for step in self._steps)

    def _save(self) -> None:
        if self.path is None:
            return
        try:
            if self.path.exists() and self.path.read_bytes() != self._replaceable:
                copy = files.keep(self.path)
                warnings.warn(f"{self.path} held another run, now kept as {copy}.", stacklevel=4)
            results.save(self.result, self.path)
            self._replaceable = self.path.read_bytes()
        except OSError as error:
            if self.result.sizes["step"] == 1:
                raise
            warnings.warn(
                f"{self.path} was not updated, and will be next time: {error}", stacklevel=4
            )


def _live_view() -> Any:
    from analysis.tracking.plots import LiveView  # Only now is matplotlib needed.

    return LiveView()


def _schedule(steps: Any) -> tuple[int, set[int]]:
    if isinstance(steps, Integral) or not isinstance(steps, Iterable):
        return checks.whole("steps", steps), set()
    return 0, {checks.whole("Each of steps", step, least=0) for step in steps}


def _readings(instruments: Any, setting: Setting) -> dict[str, Reading]:
    names = [instruments] if isinstance(instruments, str) else instruments
    readings = {}
    for name in names:
        options = names[name] if isinstance(names, Mapping) else None
        if callable(options):
            readings[_storable(name)] = _of_your_own(name, options)
            continue
        make = READINGS[checks.one_of("instrument", name, INSTRUMENTS)]
        _, *known = inspect.signature(make).parameters
        for option in options if options and "options" not in known else ():
            checks.one_of(f"option of {name}", option, known)
        readings[name] = make(setting, **options or {})
    if not readings:
        raise ValueError(f"Name at least one instrument from {', '.join(INSTRUMENTS)}.")
    return readings


def _of_your_own(title: str, function: Callable[[nn.Module], Any]) -> Reading:
    def read(model: nn.Module) -> xr.Dataset:
        with probing.borrowed(model) as model:
            found = function(model)
        found = found if isinstance(found, Mapping) else {title: found}
        if len(names := {name: _storable(name) for name in found}) > len({*names.values()}):
            raise ValueError(f"A slash is stored as _, so two of {[*names]} are alike. Rename one.")
        if isinstance(found, xr.Dataset):
            return found.rename_vars(names).copy(deep=True)  # It may share memory with a weight.
        values = {names[name]: _as_variable(name, value) for name, value in found.items()}
        return xr.Dataset(values).copy(deep=True)

    return read


def _as_variable(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.tolist()
    is_labelled = isinstance(value, tuple) and isinstance(value[0], str | tuple | list)
    if is_labelled or isinstance(value, xr.DataArray):
        return value
    if value is None or np.size(value) != 1:
        raise TypeError(
            f"{name!r} is not one number. Return a number, a dict of them, or an xarray Dataset."
        )
    return np.asarray(value).item()


def _storable(name: object) -> str:
    """Loggers write `val/loss`, and in a result a slash separates groups."""
    return str(name).replace("/", "_")


def _has_guide(options: Any) -> bool:
    return callable(options) or (options or {}).get("guide") is not None


def _earlier_run(path: Path) -> xr.DataTree:
    with suppress(OSError, ValueError):
        tree = results.load(path)
        is_tracked = isinstance(tree, xr.DataTree) and "parameters" not in tree.attrs
        if is_tracked and "step" in tree.coords:
            return tree
    raise ValueError(f"{path} exists, and is not a tracker's result. Give another `path`.")


def _extended(group: xr.Dataset | None, found: xr.Dataset) -> xr.Dataset:
    parts = [] if group is None else [group.drop_sel(step=found.step, errors="ignore")]
    return xr.concat([*parts, found], "step", join="outer")
