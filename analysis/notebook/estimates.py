"""The time and memory of a run, from its models on the `meta` device, which computes nothing."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from analysis import probing

_SECONDS_PER_LAYER = 7e-5  # Python's and the optimiser's share of a step, whatever the sizes.
_SHARE_OF_PEAK = 0.5  # Of a large matrix product's speed.
_FLOPS_PER_BYTE = 40  # What moving a byte of activations or weights costs, in that currency.


@dataclass(frozen=True)
class Work:
    """`steps` forward and backward passes of a model on batches of `size` examples."""

    make_model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    size: int
    steps: float
    tokens: bool = False


def estimate(works: Iterable[Work], device: torch.device) -> tuple[float, int]:
    """Seconds for all the work, and the bytes that its largest training step needs."""
    seconds, peak = 0.0, 0
    for work in works:
        if work.steps:
            flops, weights, activations, layers = _one_step(work)
            arithmetic = (flops + _FLOPS_PER_BYTE * (activations + weights)) / _speed(device)
            seconds += work.steps * (arithmetic + layers * _SECONDS_PER_LAYER)
            peak = max(peak, 4 * weights + activations)  # With gradients and Adam's two moments.
    return seconds, peak


def in_words(seconds: float) -> str:
    size, unit = next(
        u
        for u in [(86400, "days"), (3600, "hours"), (60, "minutes"), (0, "")]
        if seconds >= 2 * u[0]
    )
    return f"{seconds / size:,.0f} {unit}" if size else f"{seconds:.0f} seconds"


def _one_step(work: Work) -> tuple[int, int, int, int]:
    with torch.device("meta"):
        model = work.make_model().to("meta")
    dtype = torch.long if work.tokens else probing.placement(model)[1]
    x = torch.zeros(work.size, *work.shape, dtype=dtype, device="meta")
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[id(tensor)] = tensor
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = probing.main_tensor(model(x))
        output.sum().backward()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    layers = sum(1 for module in model.modules() if not module._modules) + 4
    return counter.get_total_flops(), weights, sum(t.nbytes for t in saved.values()), layers


@cache
def _speed(device: torch.device) -> float:
    side = 768 if device.type == "cpu" else 4096
    square, times = torch.ones(side, side, device=device), []
    for _ in range(4):
        started = time.perf_counter()
        (square @ square)[0, 0].item()  # Reading it waits for a GPU.
        times.append(time.perf_counter() - started)
    return _SHARE_OF_PEAK * 2 * side**3 / min(times)
