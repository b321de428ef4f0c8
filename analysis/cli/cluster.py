"""Run jobs on dask.distributed: local workers, or those of an existing scheduler."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from analysis.cache import keys
from analysis.cli import jobs as records
from analysis.cli.execute import StoppedError, execute
from analysis.cli.jobs import Job
from analysis.cli.local import Outcome, say

# Local workers only wait for kernels, and dask's watch over them would take a twentieth of a core.
_QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}


def on_workers(
    jobs: Sequence[Job], workers: int, address: str | None, fresh: bool
) -> Iterator[Outcome]:
    from distributed import KilledWorker, as_completed

    token = records.bookkeeping(jobs[0].path("").with_name(uuid.uuid4().hex), ".token")
    token.parent.mkdir(parents=True, exist_ok=True)
    token.touch()
    needs = (token, jobs[0].working_folder, keys.of_installation())
    with ExitStack() as stack:
        stack.callback(token.unlink, missing_ok=True)
        client = stack.enter_context(_connected(stack, workers, address))
        _require_workers(client, needs)
        futures = {client.submit(_on_worker, job, fresh, needs, pure=False): job for job in jobs}
        stack.callback(client.cancel, list(futures))
        for future in as_completed(futures, loop=client.loop):
            try:
                problem = future.result()
            except KilledWorker:
                problem = (
                    "Its worker died each time. If memory ran out, lower the sizes; "
                    "if time did, give the workers a --lifetime."
                )
            except Exception as error:
                problem = f"The cluster lost it: {error!r}"
            yield futures[future], problem


def _connected(stack: ExitStack, workers: int, address: str | None) -> Any:
    import dask
    from distributed import Client, LocalCluster

    if address is None:
        stack.enter_context(dask.config.set(_QUIET))
        local = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=0,  # The kernels use the memory, and dask does not see them.
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        return Client(stack.enter_context(local), set_as_default=False)
    try:
        if address.endswith(".json"):
            Path(address).read_bytes()  # Dask would wait for it for ever.
            return Client(scheduler_file=address, timeout=15, set_as_default=False)
        return Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No dask scheduler answers at {address} ({error}). Start it first."
        ) from None


def _require_workers(client: Any, needs: tuple[Any, ...]) -> None:
    if not client.nthreads():  # An adaptive cluster starts one only once it has been given work.
        say("Waiting for the scheduler's first worker.")
        return
    try:
        complaints = client.run(_complaint, *needs)
    except Exception as error:
        raise ValueError(
            f"The workers cannot run this package ({error!r}). Install it there."
        ) from None
    if unfit := [f"The worker {name} {text}" for name, text in complaints.items() if text]:
        raise ValueError("\n".join(unfit))


def _complaint(token: Path, working_folder: Path, installation: str) -> str | None:
    if not token.exists():
        return f"cannot see {token.parents[2]}. Give --out a folder that all workers share."
    if not working_folder.is_dir():
        return f"cannot see the working folder {working_folder}. Start from a shared one."
    if keys.of_installation() != installation:
        return "has other versions of this package, torch, NumPy or xarray. Install the same."
    return None


def _on_worker(job: Job, fresh: bool, needs: tuple[Any, ...]) -> str | None:
    from distributed import Reschedule, get_worker

    if complaint := _complaint(*needs):  # It may have joined late.
        return f"The worker {complaint}"
    worker = get_worker()
    key = worker.get_current_task()

    def is_unwanted() -> bool:
        """Dask cannot stop a running task. It marks it, also when the client has gone."""
        task = worker.state.tasks.get(key)
        return task is None or task.state == "cancelled" or worker.status.name.startswith("clos")

    try:
        return execute(job, fresh, is_unwanted)
    except StoppedError:  # A worker that retires must hand the point on, not fail it.
        raise Reschedule from None
