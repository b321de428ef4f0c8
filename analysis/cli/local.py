"""Run jobs on this machine, a few at a time, and show how far they are."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

from tqdm import tqdm

from analysis.cli import gpus
from analysis.cli.execute import execute
from analysis.cli.jobs import Job
from analysis.runtime import control_groups

Outcome = tuple[Job, str | None]  # With what went wrong, if anything did.


def cores() -> int:
    """Those that this process may use. A container or a Slurm job has fewer than its host."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                count = min(count, max(1, quota // period)) if quota > 0 else count
    return count


def room_for(wanted: int, jobs: Sequence[Job], threads: int) -> int:
    """No more workers than there are cores for, or GPUs if the jobs would use them."""
    n_gpus = len(gpus.visible()) if any(map(gpus.takes_any, jobs)) else 0
    most = max(1, min(cores() // threads, n_gpus or wanted))
    if most < min(wanted, len(jobs)):
        say(f"Running {most} at a time, since there are cores or GPUs for no more.")
    return max(1, min(wanted, most, len(jobs)))


def say(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    tqdm.write(text, stream)
    stream.flush()


def on_this_machine(jobs: Sequence[Job], workers: int, fresh: bool) -> Iterator[Outcome]:
    """Each kernel is a process, so threads are enough to wait for them."""
    stopping = threading.Event()
    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = {pool.submit(_shown, job, fresh, stopping): job for job in jobs}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)


def _shown(job: Job, fresh: bool, stopping: threading.Event) -> str | None:
    started, told = time.monotonic(), set()
    say(f"{job.name}: started")
    layout = "{desc}: {n_fmt}/{total_fmt} experiments |{bar:20}| {elapsed}{postfix}"
    with tqdm(
        desc=job.name, total=job.n_experiments, leave=False, disable=None, bar_format=layout
    ) as bar:

        def tell(kind: str, text: str) -> None:
            if kind == "at":
                bar.set_postfix_str(text)
            elif text not in told:
                told.add(text)
                bar.update(kind == "done")
                ending = f" done after {time.monotonic() - started:.0f} s" * (kind == "done")
                say(f"{job.name}: {text}{ending}")

        return execute(job, fresh, stopping.is_set, tell)
