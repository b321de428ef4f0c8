"""One row of the benchmark table, and how it is timed."""

import ctypes
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from analysis import models
from analysis.runtime import seeded

SHAPE = (3, 16, 16)
MODELS = ["mlp", "cnn", "resnet18"]
_ENOUGH = 1.0  # Seconds of turns for each function, of which the best counts.


@dataclass
class Case:
    """`floor` is the work that cannot be avoided. Of several `baselines`, the fastest counts."""

    label: str
    ours: Callable
    floor: Callable | None = None
    baseline: str = ""
    baselines: list[Callable] = field(default_factory=list)
    scale: Callable = lambda: 1  # Of the baseline's time, where it runs only part of the work.


def build(name, device="cpu"):
    size = {"width": 200, "depth": 3} if name == "mlp" else {}
    return models.build(name, SHAPE, 10, device=device, **size)


def examples(n, device):
    return torch.randn(n, *SHAPE, device=device), torch.randint(10, (n,), device=device)


def measure(case, device):
    """Seconds for ours, the floor and the baseline, and our peak memory in bytes."""
    functions = [case.ours, *filter(None, [case.floor]), *case.baselines]
    peak, first = _with_peak(case.ours, device)
    times = [[first], *([_timed(function, device)] for function in functions[1:])]
    # They take turns, so that a busy spell slows all of them alike.
    while unsettled := [
        i for i, t in enumerate(times) if sum(t) < _ENOUGH or (len(t) < 3 and sum(t) < 5)
    ]:
        for i in unsettled:
            times[i].append(_timed(functions[i], device))
    ours, *others = map(min, times)
    floor = others.pop(0) if case.floor else None
    return ours, floor, min(others) * case.scale() if others else None, peak


def _timed(function, device):
    with seeded(0, device):
        started = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started


def _with_peak(function, device):
    """Beyond what was in use before. It is known on CUDA, and on Linux for the CPU."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, seconds = torch.cuda.memory_allocated(device), _timed(function, device)
        return torch.cuda.max_memory_allocated(device) - before, seconds
    before = None
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _high_water()
    seconds = _timed(function, device)
    return before and _high_water() - before, seconds


def _high_water():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
