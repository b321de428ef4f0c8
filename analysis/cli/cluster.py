"""Run a sweep's jobs on the workers of a dask scheduler."""

import multiprocessing
import platform
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from analysis import files
from analysis.cache import keys
from analysis.cli import local
from analysis.cli.execute import Job


def run(jobs: Sequence[Job], address: str) -> local.Outcomes:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise ValueError("--scheduler needs one more package: pip install distributed") from None
    try:
        if address.endswith(".json"):
            Path(address).read_bytes()  # Dask would wait for it for ever.
            client = Client(scheduler_file=address, timeout=15, set_as_default=False)
        else:
            client = Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"No dask scheduler answers at {address} ({error}). Start it.") from None
    token = files.hidden(jobs[0].path(""), f".{uuid.uuid4().hex}.token")
    require_fit = partial(_require_fit, token, jobs[0].working_folder, keys.of_installation())
    with client, ExitStack() as stack:
        token.parent.mkdir(parents=True, exist_ok=True)
        token.touch()
        stack.callback(token.unlink, missing_ok=True)
        if not client.nthreads():  # An adaptive cluster starts one only once it is given work.
            local.say("Waiting for the scheduler's first worker.")
        try:
            client.run(require_fit)
        except ValueError:
            raise
        except Exception as error:
            message = f"The workers cannot run this package ({error!r}). Install it there."
            raise ValueError(message) from None
        futures = {client.submit(_on_worker, job, require_fit, pure=False): job for job in jobs}
        stack.callback(client.cancel, list(futures))
        for future in as_completed(futures, loop=client.loop):
            try:
                problem = future.result()
            except Exception as error:
                problem = f"The cluster could not run it. {type(error).__name__}: {error}"
            yield futures[future], problem


def _require_fit(token: Path, working_folder: Path, installation: str) -> None:
    if not token.exists():
        problem = f"cannot see {token.parents[2]}. Give --out a folder that all workers share."
    elif not working_folder.is_dir():
        problem = f"cannot see the working folder {working_folder}. Start from a shared one."
    elif keys.of_installation() != installation:
        problem = "has other versions of this package, torch, NumPy or xarray. Install the same."
    else:
        return
    raise ValueError(f"A worker on {platform.node()} {problem}")


def _on_worker(job: Job, require_fit: Callable[[], None]) -> str | None:
    from distributed import Reschedule, get_worker

    def stop_if_unwanted() -> None:
        """Dask cannot stop a running task. It marks it, also when the client has gone."""
        task = worker.state.tasks.get(key)
        if task is None or task.state == "cancelled" or worker.status.name.startswith("clos"):
            raise Reschedule  # A worker that retires must hand the point on, not fail it.

    require_fit()  # It may have joined late.
    worker = get_worker()
    key = worker.get_current_task()
    # Dask's worker is a daemon, which may have no children lest they outlive it. Ours end with it.
    multiprocessing.current_process().daemon = False
    ((_, problem),) = local.run([job], 1, stop_if_unwanted)
    if problem:  # Slurm signals all processes at once, and the kernel may end before dask knows.
        time.sleep(1)
        stop_if_unwanted()
    return problem
