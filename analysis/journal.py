"""Checkpoints of the training runs inside a batch run, from which a rerun goes on bit for bit."""

import copy
import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analysis import fingerprints, probing
from analysis.data.feeding import Batches
from analysis.files import replacing
from analysis.runtime import CPU, random_state, restore_random_state

folder: Path | None = None  # A batch run's Study sets it, to one for its exact code and inputs.

_WORTH_KEEPING = 0.5  # Seconds. A shorter run is as quickly trained again.
_MOST_WAITING = 2**28  # Bytes of weights held in memory between two checkpoints.


class Journal:
    """One training run. It keeps the weights at each measured step, so that `measure` runs again.

    `parts` are the "model" and whatever else has a state_dict.
    """

    def __init__(self, path: Path, parts: Mapping[str, Any], device: torch.device) -> None:
        self.path, self.parts, self.device = path, parts, device
        self._interval = float(os.environ.get("ANALYSIS_CHECKPOINT_SECONDS", 60))
        self._size = sum(tensor.nbytes for tensor in parts["model"].parameters())
        self._waiting: dict[int, dict[str, Any]] = {}
        self._written = time.monotonic()

    def replay(self, record: Callable[[int], None], skip: Callable[[int], None]) -> int:
        """Call record(step) at each kept step, then skip(steps taken), and return that number."""
        latest = self._read("latest") if (self.path / "latest.pt").exists() else {"step": 0}
        for step in sorted(int(file.stem) for file in self.path.glob("[0-9]*.pt")):
            if step > latest["step"]:  # Its checkpoint was cut off.
                (self.path / f"{step}.pt").unlink()
                continue
            for moment, state in self._read(step).items():
                self._restore(state)
                record(moment)
        if latest["step"]:
            skip(latest["step"])
            self._restore(latest)
        return latest["step"]

    def note(self, step: int, *, measured: bool, last: bool) -> None:
        if measured:
            self._waiting[step] = copy.deepcopy(self._state(["model"]))
        elapsed = time.monotonic() - self._written
        is_due = elapsed > self._interval or len(self._waiting) * self._size > _MOST_WAITING
        if is_due or (last and (elapsed > _WORTH_KEEPING or self.path.exists())):
            try:
                if self._waiting:
                    self._write(step, self._waiting)
                    self._waiting = {}
                self._write("latest", self._state(self.parts) | {"step": step})
            except (OSError, RuntimeError) as error:  # Torch reports a full disk as the second.
                warnings.warn(f"A checkpoint could not be saved: {error}", stacklevel=3)
            self._written = time.monotonic()

    def _state(self, names: Any) -> dict[str, Any]:
        state = {name: self.parts[name].state_dict() for name in names}
        return state | {"random": random_state(self.device)}

    def _restore(self, state: Mapping[str, Any]) -> None:
        for name in self.parts.keys() & state.keys():
            self.parts[name].load_state_dict(state[name])
        restore_random_state(state["random"], self.device)

    def _write(self, name: object, contents: Any) -> None:
        with replacing(self.path / f"{name}.pt") as temporary, temporary.open("wb") as file:
            torch.save(contents, file)

    def _read(self, name: object) -> Any:
        return torch.load(self.path / f"{name}.pt", map_location=CPU, weights_only=True)


def resume(
    parts: Mapping[str, Any],
    settings: Mapping[str, Any],
    batches: Batches,
    advance: Callable[[int], Tensor],
    record: Callable[[int], None],
) -> tuple[Journal | None, int]:
    """The run's journal, if it can have one, and the number of steps that are now taken.

    A run is known by its weights, data, settings and first loss. That loss tells apart runs that
    differ in a function, such as the loss itself, a guide or a teacher.
    """
    if (
        folder is None
        or not settings["steps"]
        or not all(hasattr(part, "state_dict") for part in parts.values())
    ):
        return None, 0
    weights = fingerprints.of_tensors(probing.tensors_in(parts["model"].state_dict()))
    start = fingerprints.of_values(
        settings, weights, "guided" in parts and parts["guided"].state_dict()
    )
    first_loss = advance(1).item()
    if (data := batches.fingerprint) is None:
        return None, 1
    path = folder / fingerprints.of_values(start, first_loss, data)[:24]
    journal = Journal(path, parts, probing.placement(parts["model"])[0])
    return journal, journal.replay(record, batches.go_to) or 1
