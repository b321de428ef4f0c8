"""Do kept work ahead in forked processes, so that the caller then finds it done.

Nothing depends on them. Whatever a worker fails at, the caller meets when it does the work itself.
"""

import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from analysis.cache.store import Store
from analysis.progress import followed_by, report

_PAUSE = 0.2  # Seconds between two chances to be stopped.


def available() -> int:
    """ANALYSIS_WORKERS, or as many as torch has threads. Only Linux forks safely."""
    given = os.environ.get("ANALYSIS_WORKERS", str(torch.get_num_threads()))
    if not given.isdigit():
        raise ValueError(f"ANALYSIS_WORKERS must be a whole number, not {given!r}.")
    return int(given) if sys.platform == "linux" else 1


def ahead(store: Store, chains: Sequence[Sequence[Callable[[], Any]]], name: str) -> None:
    """Run the chains side by side, each step by step on one thread, and hold what they keep."""
    # Five chains on two cores end sooner in three processes than in two.
    count = -(-len(chains) // max(1, len(chains) // available()))
    import_module("torch._dynamo")  # Or each worker's first optimiser spends seconds on it.
    processes, lines = [], []
    try:
        for i in range(count):
            line, back = get_context("fork").Pipe(duplex=False)
            steps = [step for chain in chains[i::count] for step in chain]
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process = get_context("fork").Process(target=_work, args=(store, steps, back))
                process.start()
            processes.append(process)
            lines.append(line)
            back.close()
        _gather(store, lines, name, sum(map(len, chains)))
    finally:
        for process in processes:
            process.kill()
            process.join()


def _gather(store: Store, lines: list[Any], name: str, total: int) -> None:
    done = 0
    while lines:
        report(name, min(done, total - 1), total)
        ready: list[Any] = wait(lines, _PAUSE)
        for line in ready:
            try:
                for entry in line.recv():
                    store.hold(*pickle.loads(entry))
                done += 1
            except (EOFError, OSError):
                lines.remove(line)


def _work(store: Store, steps: Sequence[Callable[[], Any]], back: Connection) -> None:
    def end_if_orphaned(*news: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    parent, store.news = os.getppid(), []
    os.environ["ANALYSIS_WORKERS"] = "1"
    torch.set_num_threads(1)
    with suppress(BaseException), followed_by(end_if_orphaned):
        for step in steps:
            step()
            entries = []
            while store.news:
                with suppress(Exception):  # The caller computes again what cannot be sent.
                    entries.append(pickle.dumps(store.news.pop(0)))
            back.send(entries)
    os._exit(0)  # Without flushing streams that belong to the kernel.
