"""The time and memory of a run, from its models on the `meta` device, which computes nothing."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from analysis import probing
from analysis.probing import torch_internals
from analysis.runtime import random_state_kept

_SECONDS_PER_LAYER = 7e-5  # Python's and the optimiser's share of a step, whatever the sizes.
_SHARE_OF_PEAK = 0.5  # Of a large matrix product's speed.
_FLOPS_PER_BYTE = 40  # What moving a byte of activations or weights costs, in that currency.
_STEPS: dict[object, tuple[int, int, int, int]] = {}


@dataclass(frozen=True)
class Work:
    """`steps` forward and backward passes of a model on batches of `size` examples.

    Works with the same `once` are shared between experiments, and a total counts one of them.
    """

    make_model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    size: int
    steps: float
    tokens: bool = False
    once: str | None = None

    def __mul__(self, times: float) -> "Work":
        return replace(self, steps=self.steps * times)

    @property
    def operations(self) -> float:
        """Of the matrix products and convolutions in one step, or NaN if they cannot be counted."""
        try:
            return _one_step(self)[0]
        except (RuntimeError, ValueError):
            return math.nan


def estimate(works: Iterable[Work | float], device: torch.device) -> tuple[float, int]:
    """Seconds for all the work, and the bytes of its largest step. A number is seconds as such."""
    seconds, peak = 0.0, 0
    for work in {getattr(w, "once", None) or i: w for i, w in enumerate(works)}.values():
        if not isinstance(work, Work):
            seconds += work
        elif work.steps:
            flops, weights, activations, layers = _one_step(work)
            arithmetic = (flops + _FLOPS_PER_BYTE * (activations + weights)) / _speed(device)
            seconds += work.steps * (arithmetic + layers * _SECONDS_PER_LAYER)
            peak = max(peak, 4 * weights + activations)  # With gradients and Adam's two moments.
    return seconds, peak


def summary(works: Iterable[Work | float], device: torch.device, data_bytes: int) -> str:
    try:
        seconds, n_bytes = estimate(works, device)
    except (RuntimeError, ValueError) as error:
        return f"There is no estimate, as a model does not run on the meta device: {error}"
    return (
        f"Estimate: {in_words(seconds)} on {device}, give or take a factor of three; "
        f"{n_bytes / 1e9:,.2f} GB there for the largest training step, "
        f"and {data_bytes / 1e9:,.1f} GB for the data."
    )


def seconds_per_step(model: nn.Module, batch: Any) -> float:
    """The median of a few timed steps of Adam, which change the model."""
    x, y = probing.placed(next(probing.batches(batch, len(batch))), model)
    times: list[float] = []
    update, scoring = torch.optim.Adam(model.parameters(), 1e-6), probing.Scoring(model, None, None)
    while len(times) < 3 or (len(times) < 30 and sum(times) < 0.2):
        started = time.perf_counter()
        update.zero_grad()
        (loss := scoring.loss(x, probing.call(model, x), y)).backward()
        update.step()
        loss.item()  # Reading it waits for a GPU.
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def in_words(seconds: float) -> str:
    for unit, size in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def _one_step(work: Work) -> tuple[int, int, int, int]:
    """Its operations, the bytes of its weights and of its activations, and its layers."""
    with random_state_kept(), torch.device("meta"):
        model = work.make_model().to("meta")
    if (key := (repr(model), work.shape, work.size)) in _STEPS:
        return _STEPS[key]
    dtype = torch.long if work.tokens else probing.placement(model)[1]
    x = torch.zeros(work.size, *work.shape, dtype=dtype, device="meta")
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if not isinstance(torch_internals.base_of(tensor), nn.Parameter):
            saved[id(tensor)] = tensor
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = probing.main_tensor(model(x))
        output.sum().backward()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    layers = sum(1 for module in model.modules() if not list(module.children())) + 4
    _STEPS[key] = counter.get_total_flops(), weights, sum(t.nbytes for t in saved.values()), layers
    return _STEPS[key]


@cache
def _speed(device: torch.device) -> float:
    side = 768 if device.type == "cpu" else 4096
    square, times = torch.ones(side, side, device=device), []
    for _ in range(4):
        started = time.perf_counter()
        (square @ square)[0, 0].item()  # Reading it waits for a GPU.
        times.append(time.perf_counter() - started)
    return _SHARE_OF_PEAK * 2 * side**3 / min(times)
