"""Run several tasks in turns on one thread, so that they can meet and do some work together.

A task that meets nobody runs to its end before the next one starts, as in a plain loop.
"""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet

from analysis import runtime

T = TypeVar("T")

_MOST_TASKS = 32  # At one time.


class _Meeting(NamedTuple):
    key: Hashable
    work: Callable[[list[Any]], None]
    share: Any


class _Task(greenlet):
    """It has global generators, filters of warnings and a gradient mode of its own."""

    def __init__(self, run: Callable[[], Any], device: torch.device, busy: dict[str, Any]) -> None:
        super().__init__(run)
        self.gr_context, self.device, self.busy = copy_context(), device, busy
        self.arithmetic, self.state = _arithmetic(device), _state(device)
        self.outcome: Any = None  # Its result, or until then the meeting that it waits for.

    @contextmanager
    def turn(self) -> Iterator[None]:
        outer = _state(self.device)
        _restore(self.state, self.device)
        try:
            yield
        finally:
            self.state = _state(self.device)
            _restore(outer, self.device)


@runtime.deterministic()  # Or the tasks, which end out of order, would leave it switched on.
def run(tasks: Sequence[Callable[[], T]], device: torch.device) -> list[T]:
    """Their results. An error in one ends them all."""
    busy: dict[str, _Task] = {}
    every = [_Task(task, device, busy) for task in tasks]
    waiting = list(every)
    try:
        while waiting:
            _start_some(waiting, device)
            while started := [task for task in every if task]:  # True from its start to its end.
                _hold_meetings(started)
    finally:
        for task in filter(None, reversed(every)):
            with task.turn(), suppress(Exception):
                task.throw()
    return [task.outcome for task in every]


def has_company() -> bool:
    """Whether this is a task that may wait for others. Its autocast would become theirs."""
    task = getcurrent()
    is_allowed = isinstance(task, _Task) and os.environ.get("ANALYSIS_STACK") != "0"
    return is_allowed and task.arithmetic == _arithmetic(task.device)


def meet(key: Hashable, work: Callable[[list[T]], None], share: T) -> None:
    """Wait for the other tasks, and then let `work` have the shares of all that gave this key."""
    getcurrent().parent.switch(_Meeting(key, work, share))


@contextmanager
def one_at_a_time(key: str) -> Iterator[None]:
    """Wait while another task is in a block with this key, since it may be doing the same."""
    task = getcurrent()
    if not isinstance(task, _Task) or task.busy.get(key) is task:
        yield
        return
    while key in task.busy:
        meet(task, lambda shares: None, None)
    task.busy[key] = task
    try:
        yield
    finally:
        del task.busy[key]


def _start_some(waiting: list[_Task], device: torch.device) -> None:
    """Until those that wait for a meeting have taken a quarter of the free memory."""
    room = {place: runtime.free_memory(place) for place in {device, runtime.CPU}}
    paused = 0
    while waiting and paused < _MOST_TASKS:
        _resume(task := waiting.pop(0))
        paused += not task.dead
        if paused and any(runtime.free_memory(place) < 0.75 * room[place] for place in room):
            return


def _hold_meetings(tasks: list[_Task]) -> None:
    groups = defaultdict(list)
    for task in tasks:
        groups[task.outcome.key].append(task)
    for group in groups.values():
        with group[0].turn():
            group[0].outcome.work([task.outcome.share for task in group])
    for task in tasks:
        _resume(task)


def _resume(task: _Task) -> None:
    with task.turn():
        task.outcome = task.switch()


def _arithmetic(device: torch.device) -> tuple[object, ...]:
    casts = torch.is_autocast_enabled(device.type)
    return casts, torch.get_default_dtype(), torch.get_default_device()


def _state(device: torch.device) -> tuple[Any, ...]:
    handling = warnings.filters, warnings.showwarning
    return runtime.random_state(device), handling, torch.is_grad_enabled()


def _restore(state: tuple[Any, ...], device: torch.device) -> None:
    generators, (warnings.filters, warnings.showwarning), has_gradients = state
    runtime.restore_random_state(generators, device)
    torch.set_grad_enabled(has_gradients)
