"""What is held: a Guidance's cache and log from step to step, and the matrices of a comparison."""

import copy
import warnings
from typing import Any

import numpy as np
from torch import Tensor, nn

from analysis import probing, runtime
from analysis.cache import keys
from analysis.guidance.taps import Taps
from analysis.runtime import require_memory, to_float64, to_numpy

CACHE_BYTES = 2**30


def require_room_for_cka(sides: list[tuple[Taps, Any]], n: int) -> None:
    """For `compare_layers` on batches of n. Two of each model's inputs show its layers' sizes."""
    device = probing.placement(sides[0][0].model)[0]
    is_small = n <= 256 and all(_is_small(taps.model, inputs) for taps, inputs in sides)
    if is_small and runtime.free_memory(device) > 4e9:
        return  # Finding the sizes would take a twentieth of the time.
    count, grams, forward = 0, 0, 0.0
    for taps, inputs in sides:
        two = next(probing.batches(probing.Batch(inputs, None), 2)).inputs
        rows = copy.copy(taps).read(two, lambda x: x).values()
        count += len(rows)
        grams += n**2 * sum(max(4, x.element_size()) for x in rows)
        # The copies of its widest layer that each kind of model was measured to hold.
        weighted = [m for m in taps.model.modules() if list(m.parameters(recurse=False))]
        copies = 3 if all(isinstance(m, nn.Linear) for m in weighted) else 6.9
        copies = 10.5 if any(isinstance(m, nn.LayerNorm) for m in weighted) else copies
        forward = max(forward, copies * n * max(x[0].nbytes for x in rows))
    # The matrices are stacked, and the heap keeps some of what was freed.
    n_bytes = int(grams + max(forward, grams + min(3 * grams, 7e7)))
    request = f"CKA of {count} layers on batches of {n:,}"
    require_memory(n_bytes, device, request, "Lower batch_size, or name fewer layers.")


def _is_small(model: nn.Module, inputs: Any) -> bool:
    is_little = isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.numel() < 2**18
    return is_little and sum(weight.numel() for weight in model.parameters()) < 2**18


class BatchCache:
    """Keyed by a batch's contents, so a reshuffled or augmented batch is never mistaken."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self._bytes = 0

    @staticmethod
    def key(batch: Any, guide: nn.Module) -> str:
        """The sums of the guide's tensors show if it has changed, more cheaply than a hash."""
        sums = [tensor.detach().sum() for tensor in [*guide.parameters(), *guide.buffers()]]
        return keys.of_tensors([*probing.tensors_in(batch), *sums])

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        if self._bytes > CACHE_BYTES:
            return
        self._bytes += sum(tensor.nbytes for tensor in probing.tensors_in(value))
        self._entries[key] = value
        if self._bytes > CACHE_BYTES:
            warnings.warn(
                f"The guide's cache is full after {len(self._entries):,} batches, and takes no "
                "more. If the batches are reshuffled or augmented, turn cache off.",
                stacklevel=4,
            )


class Log:
    """A row for each step, left on its device so that logging never waits for a GPU."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._rows: Tensor | None = None  # One block: many small tensors would fragment the heap.

    def append(self, step: int, row: Tensor) -> None:
        if self._rows is None:
            self._rows = row.new_empty(256, len(row))
        if len(self._steps) == len(self._rows):
            self._rows = self._rows.repeat(2, 1)
        self._rows[len(self._steps)] = row
        self._steps.append(step)

    def read(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        steps = np.array(self._steps, int)
        if self._rows is None:
            return steps, np.empty((0, width))
        return steps, to_numpy(to_float64(self._rows[: len(steps)])).copy()

    def state(self) -> dict[str, Any]:
        return {"steps": self._steps, "rows": self._rows}

    def restore(self, state: dict[str, Any], device: Any) -> None:
        self._steps = list(state["steps"])
        self._rows = None if state["rows"] is None else state["rows"].to(device, copy=True)
