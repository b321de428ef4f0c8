"""Track a finished training run through the weights that it saved."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from analysis import checks, probing
from analysis.cache import keys
from analysis.models import weights
from analysis.progress import progress
from analysis.tracking.copying import frozen_copy
from analysis.tracking.tracker import Tracker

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
