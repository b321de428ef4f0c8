"""Checkpoints of a training run inside kept work, from which it goes on bit for bit."""

import copy
import os
import time
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from analysis import probing
from analysis.cache import keys
from analysis.cache.steps import Reader
from analysis.cache.store import Record
from analysis.files import replacing
from analysis.runtime import CPU, random_state, restore_random_state

# A finished run is kept if it trained this long, and a second for each megabyte that it would take.
_WORTH_KEEPING = 0.2
_MOST_WAITING = 2**28  # Bytes of weights held in memory between two checkpoints.


class Journal:
    """One training run. It keeps the weights at each measured step, so that `measure` runs again.

    `parts` are the "model", its "optimizer" and whatever else has a state_dict.
    """

    def __init__(self, p: Reader, path: Path, parts: Mapping[str, Any], steps: int) -> None:
        self.p, self.path, self.parts, self.steps = p, path, parts, steps
        self.device = probing.placement(parts["model"])[0]
        self._interval = float(os.environ.get("ANALYSIS_CHECKPOINT_SECONDS", 60))
        self._size = sum(tensor.nbytes for tensor in parts["model"].parameters())
        self._waiting: dict[int, dict[str, Any]] = {}
        self._written = time.monotonic()

    def replay(
        self, measured: Sequence[int], record: Callable[[int], None], skip: Callable[[int], None]
    ) -> tuple[int, Tensor] | None:
        """Call record(step) at each kept step, then skip(taken). Returns that, and the loss."""
        if self.p.store.fresh or not self._is_whole("latest"):
            return None
        latest = self._read("latest")
        steps = [step for step in measured if 1 < step <= latest["step"]]
        if not all(map(self._is_whole, steps)) or self.p.differences(latest["record"]["reads"]):
            return None
        for step in steps:
            self._restore(self._read(step))
            record(step)
        skip(latest["step"])
        self._restore(latest)
        self.p.absorb(Record(**latest["record"]))
        return latest["step"], latest["loss"]

    def note(self, step: int, loss: Tensor, seconds: float, measured: bool) -> None:
        """After a step, with the `seconds` that the run has trained for."""
        if measured:
            self._waiting[step] = copy.deepcopy(self._state(["model"]))
        elapsed = time.monotonic() - self._written
        is_due = elapsed > self._interval or len(self._waiting) * self._size > _MOST_WAITING
        parts = [*self.parts]
        if step == self.steps:
            parts.remove("optimizer")
            megabytes = (len(self._waiting) + 1) * self._size / 1e6
            is_due |= seconds > max(megabytes, _WORTH_KEEPING) or self.path.exists()
        if is_due:
            about = {"step": step, "loss": loss, "record": asdict(self.p.record)}
            try:
                while self._waiting:
                    self._write(*self._waiting.popitem())
                self._write("latest", self._state(parts) | about)
            except (OSError, RuntimeError) as error:  # Torch reports a full disk as the second.
                warnings.warn(f"A checkpoint could not be saved: {error}", ResourceWarning, 3)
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

    def _is_whole(self, name: object) -> bool:
        """By its checksums, which torch.load does not look at."""
        try:
            with zipfile.ZipFile(self.path / f"{name}.pt") as archive:
                return archive.testzip() is None and "random" in self._read(name)
        except Exception:  # Damage shows as an error of any kind.
            return False

    def _read(self, name: object) -> Any:
        (path := self.path / f"{name}.pt").touch()
        return torch.load(path, map_location=CPU, weights_only=True)


def start(
    p: Reader | None,
    parts: Mapping[str, Any],
    settings: Mapping[str, Any],
    batches: Any,
    step: Callable[[], Tensor],
) -> tuple[Journal | None, Tensor]:
    """Take the first `step`. Returns the run's journal, if it can have one, and that step's loss.

    A run is known by the work that it is part of, and within that by its weights, data, settings
    and first loss. That loss tells apart runs that differ in a function, such as a guide.
    """
    can_be_saved = all(hasattr(part, "state_dict") for part in parts.values())
    if p is None or not (p.store.folder and p._work and can_be_saved):
        return None, step()
    weights = keys.of_tensors(probing.tensors_in(parts["model"].state_dict()))
    before = keys.of_values(weights, "guided" in parts and parts["guided"].state_dict())
    loss = step()
    if (data := batches.fingerprint) is None:
        return None, loss
    name = keys.of_values(p._work, p.record.reads, settings, before, loss.item(), data)
    return Journal(p, p.store.folder / name[:24], parts, settings["steps"]), loss
