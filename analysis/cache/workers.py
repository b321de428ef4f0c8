"""Worker processes, which are the one way in which work runs side by side on one machine."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

import psutil
from loky import ProcessPoolExecutor

T = TypeVar("T")

_PAUSE = 0.2  # Seconds between two chances to be stopped.
_IDLE = 600  # Seconds after which a worker with nothing to do ends, and frees its memory.


def pool(count: int, environment: dict[str, str] | None = None) -> ProcessPoolExecutor:
    """Its workers start afresh, with no fork, and end when this process does."""
    return ProcessPoolExecutor(
        count, timeout=_IDLE, env=environment, initializer=_follow, initargs=(os.getpid(),)
    )


def completed(
    futures: Iterable[Future[T]],
    pools: Collection[ProcessPoolExecutor],
    waiting: Callable[[], object],
) -> Iterator[Future[T]]:
    """Yield each as it ends. An interrupt or an early exit kills the workers and their children."""
    pending = {*futures}
    try:
        while pending:
            waiting()
            done, pending = wait(pending, _PAUSE, FIRST_COMPLETED)
            yield from done
    finally:
        if pending:
            for each in pools:
                each.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    def end_with_parent(process: psutil.Process) -> None:
        try:
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(5 * _PAUSE)
            for child in psutil.Process().children(recursive=True):
                child.kill()
        finally:
            os._exit(1)

    threading.Thread(target=end_with_parent, args=[psutil.Process(parent)], daemon=True).start()
