"""Show how far an experiment is, stop it, and keep two from running at once."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import HTML, display

from analysis.progress import PATIENCE, followed_by

_PAUSE = 0.25  # Seconds between two reports.


class Progress:
    """Calls tell(html) now and then with the experiment's own points, and the work inside one."""

    def __init__(self, name: str, tell: Callable[[str], object]) -> None:
        self.name, self.tell, self.stopping = name, tell, threading.Event()
        self._started, self._done, self._total = time.monotonic(), 0, 1
        self._due = self._started + PATIENCE

    def __call__(self, description: str, done: int, total: int | None) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt
        if description == self.name:
            self._done, self._total = done, total or 1
        if (now := time.monotonic()) > self._due:
            self._due = now + _PAUSE
            inner = (
                f", {description} {done / total:.0%}" if total and description != self.name else ""
            )
            text = f"{self.name}: point {self._done + 1} of {self._total}{inner}"
            announce("at", text)
            bar = f'<progress value="{self._done}" max="{self._total}"></progress>'
            self.tell(f"{bar} {escape(text)}, {now - self._started:.0f} s")


@contextmanager
def in_cell(name: str, shown: bool) -> Iterator[None]:
    handles: list[Any] = []

    def tell(html: str) -> None:
        line = HTML(f"{html}. Interrupting the kernel stops it, and keeps what is finished.")
        if handles:
            handles[0].update(line)
        elif shown and get_ipython():  # Without a shell, nothing shown can be updated.
            handles.append(display(line, display_id=True))

    try:
        with followed_by(Progress(name, tell)):
            yield
    finally:
        for handle in handles:
            handle.update({"text/plain": ""}, raw=True)


def announce(kind: str, text: str) -> None:
    """Tell the terminal of a batch run."""
    if path := os.environ.get("ANALYSIS_EVENTS"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"{kind} {' '.join(text.split())}\n")


class Turns:
    """A Run button works in a thread, so that Stop is heard. Cells and runs then take turns.

    Side by side they would draw from the same global generators, and change each other's numbers.
    """

    def __init__(self) -> None:
        self._lock, self._cell_has_it = threading.Lock(), False
        self._running: Progress | None = None
        self.after_cell: dict[str, Callable[[], None]] = {}
        if shell := get_ipython():
            self._before()
            shell.events.register("pre_run_cell", self._before)
            shell.events.register("post_run_cell", self._after)

    @contextmanager
    def taken_by(self, progress: Progress) -> Iterator[None]:
        while not self._lock.acquire(timeout=_PAUSE):
            progress.tell("Waiting for a cell or another run to end.")
            if progress.stopping.is_set():
                raise KeyboardInterrupt
        self._running = progress
        try:
            with followed_by(progress):
                yield
        finally:
            self._running = None
            self._lock.release()

    def _before(self, *event: object) -> None:
        if running := self._running:
            print(f"Waiting for the run of {running.name}. Interrupting the kernel stops that.")
        while not self._cell_has_it:
            try:
                self._cell_has_it = self._lock.acquire(timeout=_PAUSE)
            except KeyboardInterrupt:
                if running := self._running:
                    running.stopping.set()

    def _after(self, *event: object) -> None:
        try:
            for callback in self.after_cell.values():
                callback()
        finally:
            if self._cell_has_it:
                self._cell_has_it = False
                self._lock.release()
