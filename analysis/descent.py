"""The steps of one training run, taken alone or stacked with the runs that it meets."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from analysis import lockstep, probing, stacking
from analysis.cache import keys
from analysis.runtime import random_state

_FEWEST_STEPS = 8  # Over fewer, building a stack takes longer than it saves.
_LONGEST_STRETCH = 10.0  # Seconds after which stacked runs get a chance to save checkpoints.


@dataclass(eq=False)
class Run:
    """`loss()` is that of the next batch, and `rate(step)` the learning rate.

    Runs are only stacked if their `plan`, which stands for the optimizer and its rates, is equal.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]
    rate: Callable[[int], float]
    clip: float | None
    plan: Hashable
    ticks: Iterator[object]  # Of a progress bar.
    taken: int = 0
    seconds: float = 0.0  # Its own share of the time.
    last_loss: Tensor = field(init=False)
    sample: Tensor | None = None  # A batch of inputs, for as long as the run may be stacked.
    capacity: int = 0  # Of its stack, once that has been checked.

    def first_step(self, inputs: Callable[[], Any]) -> Tensor:
        """Afterwards, inputs() gives that step's inputs, or None to keep the run alone.

        The run also stays alone if the step draws random numbers, leaves a note on a layer, or
        has a loss that takes gradients of its own.
        """
        if not lockstep.has_company():
            self.step()
            return self.last_loss
        before, passes = _traces(self.model), Counter[int]()
        with ExitStack() as hooks:
            for i, weight in enumerate(w for w in self.model.parameters() if w.requires_grad):
                hooks.enter_context(weight.register_hook(lambda _, i=i: passes.update([i])))
            self.step()
        is_plain = before == _traces(self.model) and max(passes.values(), default=0) == 1
        self.sample = x if is_plain and isinstance(x := inputs(), Tensor) else None
        return self.last_loss

    def step(self) -> None:
        started, weights = time.monotonic(), self.optimizer.param_groups[0]["params"]
        value = self.loss()
        for weight in weights:  # zero_grad would take a twentieth of a small network's step.
            weight.grad = None
        value.backward()
        if self.clip is not None:
            nn.utils.clip_grad_norm_(weights, self.clip)
        self._update(self.optimizer)
        self._count(value, time.monotonic() - started)

    def advance(self, until: int) -> None:
        """Take one step alone, or a stretch of steps with other runs, but none after `until`."""
        taken = self.taken
        if self.sample is not None and until - taken >= _FEWEST_STEPS:
            if shape := stacking.shape_of(self.model):
                key = shape, self.sample.shape, self.plan, self.clip, taken, until
                lockstep.meet(key, lambda runs: _advance_together(runs, until), self)
            if self.taken == taken:
                self.sample = None
        if self.taken == taken:
            self.step()

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        next(self.ticks, None)
        optimizer.param_groups[0]["lr"] = self.rate(self.taken + 1)
        optimizer.step()

    def _count(self, loss: Tensor, seconds: float) -> None:
        self.taken, self.last_loss = self.taken + 1, loss.detach()
        self.seconds += seconds


def _traces(model: nn.Module) -> tuple[str, list[list[int]]]:
    state = random_state(probing.placement(model)[0])
    drawn = keys.of_values(
        state["python"], state["numpy"], keys.of_tensors(probing.tensors_in(state))
    )
    return drawn, [[*map(id, vars(module).values())] for module in model.modules()]


def _advance_together(runs: list[Run], until: int) -> None:
    first = runs[0]
    assert first.sample is not None
    if _overlap([[w for w in run.model.parameters() if w.requires_grad] for run in runs]):
        raise ValueError("Several repeats train the same network. Build a new one in each.")
    if len(runs) == 1 or _overlap([[*run.model.modules()] for run in runs]):
        return
    capacity = first.capacity or stacking.capacity(first.model, first.sample)
    if capacity < 2:
        return
    count = -(-len(runs) // capacity)
    for group in (runs[i::count] for i in range(count)):
        stack = stacking.Stack([run.model for run in group], [run.optimizer for run in group])
        samples = [run.sample for run in group if run.sample is not None]
        if all(run.capacity for run in group) or stack.agrees_on(samples):
            for run in group:
                run.capacity = capacity
            _stretch(stack, group, until)


def _overlap(lists: list[list[Any]]) -> bool:
    return len({id(thing) for own in lists for thing in own}) < sum(map(len, lists))


def _stretch(stack: stacking.Stack, runs: list[Run], until: int) -> None:
    first, end = runs[0], time.monotonic() + _LONGEST_STRETCH
    with stack.linked():
        while first.taken < until and (started := time.monotonic()) < end:
            values = stack.backward([run.loss for run in runs], first.clip)
            first._update(stack.optimizer)
            share = (time.monotonic() - started) / len(runs)
            for run, value in zip(runs, values, strict=True):
                run._count(value, share)
