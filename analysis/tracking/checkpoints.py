"""Track a finished training run through the weights that it saved."""

import copy
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from torch import nn

from analysis import probing
from analysis.models import weights
from analysis.progress import progress
from analysis.tracking.tracker import Tracker

_IN_FOLDERS = ("model.safetensors", "pytorch_model.bin")  # As Hugging Face's trainer saves them.


def track_checkpoints(
    model: nn.Module, folder: str | os.PathLike[str], data: Any, *instruments: Any, **options: Any
) -> xr.DataTree:
    """A Tracker's result over the checkpoints in a folder. The model itself is not touched.

    A checkpoint's step is the number after `step` in its name, or else the last number there, or
    else its `global_step` or `step`. Other arguments are the Tracker's.
    """
    files = _by_step(Path(folder).expanduser())
    twin = copy.deepcopy(probing.unwrap(model))
    options["steps"] = ()
    tracker = Tracker(twin, data, *instruments, **options)
    for step in progress(sorted(files), "checkpoints"):
        weights.load_weights(twin, files[step])
        tracker.step(step)
        tracker.measure()
    return tracker.result


def _by_step(folder: Path) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for entry in sorted(folder.glob("[!.]*"), key=lambda p: (not re.search(r"\d", p.stem), p)):
        inside = [entry / name for name in _IN_FOLDERS if (entry / name).is_file()]
        if not inside and entry.suffix.lower() not in weights.SUFFIXES:
            continue
        file = inside[0] if inside else entry
        step = _step_of(entry.name if inside else entry.stem, file)
        if step is None:
            warnings.warn(f"{file} is left out, as its name holds no step.", stacklevel=3)
        elif step not in found:
            found[step] = file
        elif re.search(r"\d", entry.stem):  # Unlike last.ckpt, which is a copy.
            raise ValueError(f"{found[step]} and {file} are both of step {step}. Move one away.")
    if not found:
        raise ValueError(f"{folder} holds no checkpoints named like step_100.pt. Check the path.")
    return found


def _step_of(name: str, file: Path) -> int | None:
    if numbers := re.findall(r"step\D?(\d+)", name.lower()) or re.findall(r"\d+", name):
        return int(numbers[-1])
    saved = weights.read_checkpoint(file)
    steps = (
        [saved.get(key) for key in ("global_step", "step")] if isinstance(saved, Mapping) else []
    )
    return next((step for step in steps if isinstance(step, int)), None)
