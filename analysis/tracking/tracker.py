"""Measure a model at chosen steps of a training run, as it goes or from its checkpoints."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from analysis import checks, files, probing, results
from analysis.cache import keys
from analysis.models import weights
from analysis.progress import progress
from analysis.runtime import random_state_kept
from analysis.tracking.readings import COMPARISONS, Setting, chosen_readings, frozen_copy
from analysis.training import Loss

Log = Callable[[dict[str, float], int], object]
_Numbers = frozenset[tuple[int, int]]  # Those in a name, each with its place among them.

_NO_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)[\W\d_]*")
_NO_STEP = re.compile(
    r"((acc|accuracy|loss|err|error|score|auc|f1|iou|ppl|top[15]|seed|-v)[-_=]?\d+(\.\d+)?"
    r"|\d+\.\d+|\d+(?=e-\d))(e[-+]?\d+)?"
)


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
        log: object = None,
        live: bool = False,
    ) -> None:
        self.model, self.count = probing.unwrap(model), checks.whole("start", start, least=0)
        self.path = None if path is None else Path(path).expanduser()
        self._loggers, self._is_live, self._picture = _loggers(log), live, None
        self._steps: int | set[int]
        if isinstance(steps, Iterable):
            self._steps = {checks.whole("Each of steps", step, least=0) for step in steps}
        else:
            self._steps = checks.whole("steps", steps)
        if data is None:
            raise TypeError("Give examples as `data`: a tensor, (x, y), a Dataset or a DataLoader.")
        n = checks.whole("n_examples", n_examples, least=4)
        with probing.borrowed(model):
            train = probing.sample(data, n, seed, model)
            test = None if test is None else probing.sample(test, n, seed, model)
        if at is None and not any(x.is_floating_point() for x in probing.tensors_in(train.inputs)):
            at = probing.first_embedding(model)
        self._readings = chosen_readings(instruments, Setting(train, test, loss, at, seed, task))
        self._proven: set[str] = set()  # The readings that have worked once.
        self._groups: dict[str, xr.Dataset] = {}
        self._replaceable: bytes | None = None  # The file, if it holds nothing that we do not.
        if self.path and self.path.exists():
            self._continue(self.path, instruments)
        if not start and self._is_due(after=-1):
            self.measure()

    def step(self, number: int | None = None) -> None:
        """Count one step, or go to step `number`, and measure if that passes a chosen one."""
        before = self.count
        self.count = before + 1 if number is None else checks.whole("number", number, least=0)
        if self.count != before and self._is_due(after=min(before, self.count - 1)):
            self.measure()

    def measure(self) -> None:
        """Measure now, at the present step, and save, log and draw."""
        scalars: dict[str, float] = {}
        for name in self._readings:
            scalars |= _scalars(name, self._read(name))
        result = self.result
        if self.path:
            with self._undisturbed("saved", result):
                self._save(result, self.path)
        for log in self._loggers:
            with self._undisturbed("logged", result):
                log(scalars.copy(), self.count)
        if self._is_live:
            from analysis.tracking.plots import show_live  # Only now is matplotlib needed.

            with self._undisturbed("drawn", result):
                self._picture = show_live(result, self._picture)

    @property
    def result(self) -> xr.DataTree:
        """A group for each instrument, all along `step`."""
        steps = sorted({int(step) for group in self._groups.values() for step in group.step.values})
        groups = {name: group.reindex(step=steps) for name, group in self._groups.items()}
        return xr.DataTree.from_dict({"/": xr.Dataset(coords={"step": steps}), **groups})

    def _is_due(self, after: int) -> bool:
        if isinstance(self._steps, int):
            return after // self._steps < self.count // self._steps
        return any(after < step <= self.count for step in self._steps)

    def _read(self, name: str) -> xr.Dataset:
        """Add one instrument's values at the present step to its group, and return them."""
        try:
            with random_state_kept(probing.placement(self.model)[0]):
                found = results.stack("step", {self.count: self._readings[name](self.model)})
        except Exception as error:
            if name not in self._proven:
                error.add_note(f"While tracking {name!r}. To do without it, leave it out.")
                raise
            warnings.warn(f"Step {self.count} has no {name!r}: {error}", stacklevel=4)
            found = self._groups[name].isel(step=slice(0)).reindex(step=[self.count])
        self._proven.add(name)
        if name in self._groups:
            earlier = self._groups[name].drop_sel(step=self.count, errors="ignore")
            found = xr.concat([earlier, found], "step", join="outer")
        self._groups[name] = found
        return found.isel(step=-1)

    @contextmanager
    def _undisturbed(self, done: str, result: xr.DataTree) -> Iterator[None]:
        """After the first measurement, a full disk or a lost logger does not end the training."""
        try:
            with random_state_kept(probing.placement(self.model)[0]):
                yield
        except Exception as error:
            if result.sizes["step"] == 1:
                raise
            warnings.warn(f"Step {self.count} was not {done} this time: {error!r}", stacklevel=5)

    def _save(self, result: xr.DataTree, path: Path) -> None:
        if path.exists() and path.read_bytes() != self._replaceable:
            warnings.warn(f"{path} held another run, now kept as {files.keep(path)}.", stacklevel=4)
        results.save(result, path)
        self._replaceable = path.read_bytes()

    def _continue(self, path: Path, instruments: object) -> None:
        """Take over what the file holds up to the present step."""
        earlier = _earlier_run(path)
        if not self.count:
            return
        kept = earlier.sel(step=slice(self.count))
        self._groups = {name: node.to_dataset() for name, node in kept.children.items()}
        if kept.step.size == earlier.step.size:
            self._replaceable = path.read_bytes()
        options = instruments.get("guidance") if isinstance(instruments, Mapping) else None
        has_guide = callable(options) or (options or {}).get("guide") is not None
        if "guidance" in self._groups and "guidance" in self._readings and not has_guide:
            # The model that the earlier values compare with is gone, so these are another curve.
            self._readings[f"guidance_after_{self.count}"] = self._readings.pop("guidance")


class TrainerHook:
    """What the callbacks for Lightning and for Hugging Face's Trainer have in common."""

    options: dict[str, Any]
    tracker: Tracker | None = None

    def begin(self, *arguments: Any, loggers: list[Any], **options: Any) -> None:
        """Make the tracker, with the trainer's `loggers` beside the user's."""
        options["log"] = [*loggers, self.options.get("log")]
        self.tracker = Tracker(*arguments, **self.options | options)

    @property
    def result(self) -> xr.DataTree:
        if self.tracker is None:
            raise ValueError("Nothing was measured in this process. Train, or load the `path`.")
        return self.tracker.result


def _earlier_run(path: Path) -> xr.DataTree:
    with suppress(OSError, ValueError):
        tree = results.load(path)
        is_tracked = isinstance(tree, xr.DataTree) and "parameters" not in tree.attrs
        if is_tracked and "step" in tree.coords:
            return tree
    raise ValueError(f"{path} exists, and is not a tracker's result. Give another `path`.")


def _scalars(group: str, found: xr.Dataset) -> dict[str, float]:
    """As `group/variable`. Of the layers' similarities, that of the last two stands for all."""
    if "similarity" in found and found.similarity.ndim == 2:
        found = found.assign(last_similarity=found.similarity[-1, -1])
    single = {n: v.item() for n, v in found.items() if not v.ndim and v.dtype.kind in "biuf"}
    told = {n: v for n, v in single.items() if not (n in COMPARISONS and math.isnan(v))}
    return {f"{group}/{name}": float(value) for name, value in told.items()}


def _loggers(log: Any) -> list[Log]:
    """Each as a function(scalars, step)."""

    def to_tensorboard(scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            log.add_scalar(name, value, step)
        log.flush()

    if log is None or isinstance(log, list | tuple):
        return [function for each in log or () for function in _loggers(each)]
    if hasattr(log, "log_metrics"):
        return [lambda scalars, step: log.log_metrics(scalars, step=step)]
    if hasattr(log, "add_scalar"):
        return [to_tensorboard]
    if callable(log):
        return [log]
    raise TypeError(
        f"log is a {type(log).__name__}. Give a function(scalars, step), a SummaryWriter or a "
        "Lightning logger."
    )


def track_checkpoints(
    model: nn.Module, folder: str | os.PathLike[str], data: Any, *instruments: Any, **options: Any
) -> xr.DataTree:
    """A Tracker's result over the checkpoints in a folder. The model itself is not touched.

    A checkpoint's step is the one stored in it, or else the number after `step` in its name, or
    else the one whole number there that is no score and differs between the files.
    Other arguments are the Tracker's.
    """
    checkpoints, twin = _by_step(folder), frozen_copy(model)
    options["steps"] = ()
    tracker = Tracker(twin, data, *instruments, **options)
    for step, checkpoint in progress(checkpoints.items(), "checkpoints"):
        weights.load_weights(twin, checkpoint)
        tracker.step(step)
        tracker.measure()
    return tracker.result


def load_checkpoints(
    model: nn.Module, folder: str | os.PathLike[str], last: int = 5
) -> list[nn.Module]:
    """Copies of the model with the weights of the `last` few checkpoints, as for an ensemble."""
    return loaded(model, folder, slice(-checks.whole("last", last), None))


def loaded(model: nn.Module, folder: str | os.PathLike[str], which: slice) -> list[nn.Module]:
    copies = []
    for checkpoint in list(_by_step(folder).values())[which]:
        copies.append(frozen_copy(model))
        weights.load_weights(copies[-1], checkpoint)
    return copies


def _by_step(folder: str | os.PathLike[str]) -> dict[int, Path]:
    """The checkpoints in a folder, in the order of their steps."""
    entries = [
        entry
        for entry in sorted(Path(folder).expanduser().glob("[!.]*"))
        if weights.files_at(entry) and not _NO_WEIGHTS.fullmatch(entry.stem)
        if entry.is_dir() or entry.suffix.lower() in weights.SUFFIXES
    ]
    numbered = {numbers for numbers in map(_numbers, entries) if numbers}
    shared = frozenset.intersection(*numbered) if len(numbered) > 1 else None
    found: dict[int, Path] = {}
    for entry in sorted(entries, key=lambda entry: not re.search(r"\d", entry.stem)):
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
    return dict(sorted(found.items()))


def _stored_step(entry: Path) -> int | None:
    shards, saved = weights.files_at(entry), {}
    record = shards[0].with_name("trainer_state.json")  # Hugging Face's, for the weights beside it.
    if record.is_file() and shards == weights.files_at(record.parent):
        saved = json.loads(record.read_bytes())
    elif shards[0].suffix.lower() != ".safetensors":
        saved = weights.read_checkpoint(shards[0])
    steps = map(saved.get, ("global_step", "step", "iteration")) if isinstance(saved, dict) else ()
    return next((step for step in steps if isinstance(step, int)), None)


def _named_step(entry: Path, shared: _Numbers | None) -> int | None:
    """`shared` has the numbers in every name, such as resnet18's, or is None if none differ."""
    if stated := re.findall(r"(?:step|iter|iteration)s?\D?(\d+)", _without_scores(entry)):
        return int(stated[-1])
    numbers = sorted(_numbers(entry) - (shared or frozenset()))
    if shared is not None and len(numbers) > 1:
        raise ValueError(f"Several numbers in {entry} could be its step. Name it like step_100.")
    return numbers[-1][1] if numbers else None


def _numbers(entry: Path) -> _Numbers:
    return frozenset(enumerate(map(int, re.findall(r"\d+", _without_scores(entry)))))


def _without_scores(entry: Path) -> str:
    name = _NO_STEP.sub(" ", (entry.name if entry.is_dir() else entry.stem).lower())
    return re.sub(r"(?<=\d)k(?![a-z\d])", "000", name)  # step_2k comes after step_500.


def _contents(entry: Path) -> str:
    return keys.of_tensors(list(weights.state_at(entry).values()))
