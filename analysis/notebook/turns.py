"""Show how far an experiment is, stop it, and keep two from running at once."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from html import escape
from pathlib import Path

from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.display import HTML, DisplayHandle, display

from analysis.progress import PATIENCE, followed_by

_PAUSE = 0.25  # Seconds between two reports.
_GRACE = 2.0  # Seconds for which a second Stop counts as part of a double click.


class Progress:
    """Calls tell(html) now and then with the experiment's own points, and the work inside one.

    A button's run calls `hold_up(True)` while a cell waits for it.
    """

    def __init__(
        self,
        name: str,
        tell: Callable[[str], object],
        hold_up: Callable[[bool], None] = lambda is_waiting: None,
    ) -> None:
        self.tell, self.hold_up = tell, hold_up
        self.thread: int | None = None  # The one that works for a button.
        self.stopped_at: float | None = None
        self._started = time.monotonic()
        self._due = self._started + PATIENCE
        self.turn_to(name)

    def turn_to(self, name: str) -> None:
        self.name, self._done, self._total = name, 0, 1

    def stop(self) -> None:
        """At its next report. Work that makes none is broken off by a second call."""
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            self.tell("Stopping after this step. Press Stop again to break it off.")
        elif (thread := self.thread) and time.monotonic() > self.stopped_at + _GRACE:
            interrupt = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), interrupt)

    def __call__(self, description: str, done: int, total: int | None) -> None:
        if self.stopped_at is not None:
            raise KeyboardInterrupt
        if description == self.name:
            self._done, self._total = done, total or 1
        if (now := time.monotonic()) > self._due:
            self._due = now + _PAUSE
            text = f"{self.name}: point {self._done + 1} of {self._total}"
            if total and description != self.name:
                text += f", {description} {done / total:.0%}"
            announce("at", text)
            bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
            self.tell(f"{bar} {escape(text)}, {now - self._started:.0f} s")


@contextmanager
def passing_line() -> Iterator[Callable[[str], None]]:
    """Gives tell(html), for a line of the cell's output that is gone after the block."""
    handles: list[DisplayHandle] = []

    def tell(html: str) -> None:
        if handles:
            handles[0].update(HTML(html))
        elif get_ipython():  # Without a shell, nothing shown can be updated.
            handles.append(display(HTML(html), display_id=True))

    try:
        yield tell
    finally:
        for handle in handles:
            handle.update({"text/plain": ""}, raw=True)


@contextmanager
def in_cell(name: str) -> Iterator[None]:
    with passing_line() as line:

        def tell(html: str) -> None:
            if not in_batch():
                line(f"{html}. Interrupting the kernel stops it, and keeps what is finished.")

        with followed_by(Progress(name, tell)):
            yield


def in_batch() -> bool:
    """Whether nobody is watching."""
    return bool(os.environ.get("ANALYSIS_BATCH"))


def announce(kind: str, text: str) -> None:
    """Tell the terminal of a batch run."""
    if path := os.environ.get("ANALYSIS_EVENTS"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"{kind} {' '.join(text.split())}\n")


class Turns:
    """A Run button works in a thread, so that Stop is heard. Cells and runs then take turns.

    Side by side they would draw from the same global generators, and change each other's numbers.
    Each of `after_cell` is called with the id of a cell that has ended. IPython 7 and the classic
    Notebook give no id, and there the cell's text stands in for it.
    """

    def __init__(self, shell: InteractiveShell | None) -> None:
        self._lock, self._cell_has_it = threading.RLock(), False
        self._runs: list[Progress] = []  # Also those that wait for their turn.
        self.after_cell: list[Callable[[str], None]] = []
        if shell:
            self._before()
            shell.events.register("pre_run_cell", self._before)
            shell.events.register("post_run_cell", self._after)

    def run(self, work: Callable[[], None], progress: Progress) -> None:
        """Wait for a turn, and work. If it is stopped, this raises a KeyboardInterrupt."""
        self._runs.append(progress)
        try:
            while not self._lock.acquire(timeout=_PAUSE):
                progress.tell("Waiting for a cell or another run to end.")
                if progress.stopped_at is not None:
                    raise KeyboardInterrupt
            try:
                progress.thread = threading.get_ident()
                with followed_by(progress):
                    work()
            finally:
                progress.thread = None
                self._lock.release()
        finally:
            self._runs.remove(progress)

    def soon(self, work: Callable[[], None], tell: Callable[[str], None]) -> None:
        """Do brief work for a widget: at once, or else when the run that is going on has ended."""

        def wait_and_work() -> None:
            with self._lock:
                work()

        if not self._lock.acquire(blocking=False):
            tell("Waiting for an experiment's run to end.")
            threading.Thread(target=wait_and_work, daemon=True).start()
            return
        try:
            work()
        finally:
            self._lock.release()

    def _before(self, *event: object) -> None:
        self._cell_has_it = self._cell_has_it or self._lock.acquire(blocking=False)
        if self._cell_has_it:
            return
        with passing_line() as tell:
            for run in (runs := [*self._runs]):
                run.hold_up(True)
                tell(f"Waiting for the run of {run.name}. Interrupting the kernel stops it.")
            while not self._cell_has_it:
                try:
                    self._cell_has_it = self._lock.acquire(timeout=_PAUSE)
                except KeyboardInterrupt:
                    for run in [*self._runs]:
                        run.stop()
            for run in runs:
                run.hold_up(False)

    def _after(self, result: ExecutionResult | None) -> None:
        if not self._cell_has_it:
            return
        try:
            if result and (cell := result.info):
                for callback in self.after_cell:
                    callback(getattr(cell, "cell_id", None) or cell.raw_cell or "")
        finally:
            self._cell_has_it = False
            self._lock.release()


_turns_in = cache(Turns)


def turns() -> Turns:
    return _turns_in(get_ipython())
