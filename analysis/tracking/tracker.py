"""Measure a model at chosen steps of someone else's training loop."""

import inspect
import json
import math
import os
import re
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
from analysis.cache import keys
from analysis.models import weights
from analysis.progress import progress
from analysis.runtime import random_state_kept
from analysis.tracking.readings import (
    COMPARISONS,
    INSTRUMENTS,
    READINGS,
    Reading,
    Setting,
    frozen_copy,
)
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
        self._loggers, self._view = as_functions(log), _live_view() if live else None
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
            scalars |= scalars_of(name, found.isel(step=0))
        self._save()
        with random_state_kept(probing.placement(self.model)[0]):
            send(self._loggers, scalars, self.count, is_first=self.result.sizes["step"] < 2)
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


Log = Callable[[dict[str, float], int], Any]


def scalars_of(group: str, found: xr.Dataset) -> dict[str, float]:
    """As `group/variable`. Of the layers' similarities, that of the last two stands for all."""
    if "similarity" in found and found.similarity.ndim == 2:
        found = found.assign(last_similarity=found.similarity[-1, -1])
    single = {n: v.item() for n, v in found.items() if not v.ndim and v.dtype.kind in "biuf"}
    told = {n: v for n, v in single.items() if not (n in COMPARISONS and math.isnan(v))}
    return {f"{group}/{name}": float(value) for name, value in told.items()}


def as_functions(log: Any) -> list[Log]:
    given = [] if log is None else log if isinstance(log, list | tuple) else [log]
    return [*map(_as_function, given)]


def send(loggers: list[Log], scalars: dict[str, float], step: int, *, is_first: bool) -> None:
    """A logger that has worked before and then fails does not end the training."""
    for log in loggers:
        try:
            log(scalars.copy(), step)
        except Exception as error:
            if is_first:
                raise
            warnings.warn(f"Step {step} was not logged: {error!r}", stacklevel=4)


def _as_function(logger: Any) -> Log:
    def to_tensorboard(scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            logger.add_scalar(name, value, step)
        logger.flush()

    if hasattr(logger, "log_metrics"):
        return lambda scalars, step: logger.log_metrics(scalars, step=step)
    if hasattr(logger, "add_scalar"):
        return to_tensorboard
    if callable(logger):
        return logger
    raise TypeError(
        f"log is a {type(logger).__name__}. Give a function(scalars, step), a SummaryWriter or a "
        "Lightning logger."
    )


_Numbers = frozenset[tuple[int, int]]  # Those in a name, each with its place among them.

_NO_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[\W\d_]*")
_NO_STEP = re.compile(
    r"((acc|accuracy|loss|err|error|score|auc|f1|iou|ppl|top[15]|seed|-v)[-_=]?\d+(\.\d+)?"
    r"|\d+\.\d+|\d+(?=e-\d))(e[-+]?\d+)?"
)


def track_checkpoints(
    model: nn.Module, folder: str | os.PathLike[str], data: Any, *instruments: Any, **options: Any
) -> xr.DataTree:
    """A Tracker's result over the checkpoints in a folder. The model itself is not touched.

    A checkpoint's step is the one stored in it, or else the number after `step` in its name, or
    else the one whole number there that is no score and differs between the files.
    Other arguments are the Tracker's.
    """
    files = _by_step(Path(folder).expanduser())
    twin = frozen_copy(probing.unwrap(model))
    options["steps"] = ()
    tracker = Tracker(twin, data, *instruments, **options)
    for step in progress(sorted(files), "checkpoints"):
        weights.load_weights(twin, files[step])
        tracker.step(step)
        tracker.measure()
    return tracker.result


def load_checkpoints(
    model: nn.Module, folder: str | os.PathLike[str], last: int = 5
) -> list[nn.Module]:
    """Copies of the model with the weights of the `last` few checkpoints, as for an ensemble."""
    return loaded(model, folder, slice(-checks.whole("last", last), None))


def loaded(model: nn.Module, folder: str | os.PathLike[str], which: slice) -> list[nn.Module]:
    files = _by_step(Path(folder).expanduser())
    steps = sorted(files)[which]
    copies = [frozen_copy(probing.unwrap(model)) for _ in steps]
    for twin, step in zip(copies, steps, strict=True):
        weights.load_weights(twin, files[step])
    return copies


def _by_step(folder: Path) -> dict[int, Path]:
    entries = [
        entry
        for entry in sorted(folder.glob("[!.]*"), key=lambda p: (not re.search(r"\d", p.stem), p))
        if weights.files_at(entry) and not _NO_WEIGHTS.fullmatch(entry.stem)
        if entry.is_dir() or entry.suffix.lower() in weights.SUFFIXES
    ]
    numbered = {numbers for numbers in map(_numbers, entries) if numbers}
    shared = frozenset.intersection(*numbered) if len(numbered) > 1 else None
    found: dict[int, Path] = {}
    for entry in entries:
        step = _stored_step(entry)
        step = _named_step(entry, shared) if step is None else step
        if step is None:
            warnings.warn(f"{entry} is left out: no step is in it or its name.", stacklevel=3)
        elif step not in found:
            found[step] = entry
        # last.ckpt is a copy, and so is the best checkpoint of a step that was saved anyway.
        elif re.search(r"\d", entry.stem) and _contents(entry) != _contents(found[step]):
            raise ValueError(f"{found[step]} and {entry} are both of step {step}. Move one away.")
    if not found:
        raise ValueError(f"{folder} holds no checkpoints named like step_100.pt. Check the path.")
    return found


def _stored_step(entry: Path) -> int | None:
    files, saved = weights.files_at(entry), {}
    record = files[0].with_name("trainer_state.json")  # Hugging Face's, for the weights beside it.
    if record.is_file() and files == weights.files_at(record.parent):
        saved = json.loads(record.read_bytes())
    elif files[0].suffix.lower() != ".safetensors":
        saved = weights.read_checkpoint(files[0])
    steps = map(saved.get, ("global_step", "step", "iteration")) if isinstance(saved, dict) else ()
    return next((step for step in steps if isinstance(step, int)), None)


def _named_step(entry: Path, shared: _Numbers | None) -> int | None:
    """`shared` has the numbers in every name, such as resnet18's, or is None if none differ."""
    if stated := re.findall(r"(?:step|iter|iteration)s?\D?(\d+)", _without_scores(entry)):
        return int(stated[-1])
    numbers = _numbers(entry)
    if shared is None:
        return max(numbers)[1] if numbers else None
    differing = [number for _, number in numbers - shared]
    if len(differing) > 1:
        raise ValueError(f"Several numbers in {entry} could be its step. Name it like step_100.")
    return differing[0] if differing else None


def _numbers(entry: Path) -> _Numbers:
    return frozenset(enumerate(map(int, re.findall(r"\d+", _without_scores(entry)))))


def _without_scores(entry: Path) -> str:
    name = _NO_STEP.sub(" ", (entry.name if entry.is_dir() else entry.stem).lower())
    return re.sub(r"(?<=\d)k(?![a-z\d])", "000", name)  # step_2k comes after step_500.


def _contents(entry: Path) -> str:
    return keys.of_tensors(list(weights.state_at(entry).values()))
