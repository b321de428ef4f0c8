"""Give each running job a GPU of its own, whichever process or scheduler started it."""

import getpass
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from analysis.cache import keys
from analysis.cli.jobs import Job


def visible() -> list[str]:
    """The CUDA devices that this process may use. Asking torch would take seconds."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in named.split(",") if name.strip() not in ("", "-1")]
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout.split()
    return []


def takes_any(job: Job) -> bool:
    return job.parameters.get("device", "auto") in ("auto", "cuda")


@contextmanager
def one_for(job: Job, waiting: Callable[[], None]) -> Iterator[dict[str, str]]:
    """Yield the kernel's environment, once a GPU is free."""
    names = visible() if takes_any(job) else []
    if not names:
        yield {}
        return
    # Slurm numbers the GPUs of each allocation from 0.
    owner = getpass.getuser(), os.environ.get("SLURM_JOB_ID")
    while True:
        for name in names:
            lock = FileLock(
                Path(tempfile.gettempdir(), f"gpu-{keys.of_values(owner, name)[:16]}.lock")
            )
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            try:
                yield {"CUDA_VISIBLE_DEVICES": name}
            finally:
                lock.release()
            return
        waiting()
        time.sleep(0.3)
