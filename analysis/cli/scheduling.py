"""Run jobs on this machine, a few at a time, or on the workers of a dask scheduler."""

import multiprocessing
import platform
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from loky import cpu_count
from tqdm import tqdm

from analysis import files
from analysis.cache import keys, workers
from analysis.cli.execute import Job, execute, visible_gpus

Outcomes = Generator[tuple[Job, str | None], None, None]  # Each job, with what went wrong.


def here(jobs: Sequence[Job], count: int, waiting: Callable[[], None] = lambda: None) -> Outcomes:
    """Yield each as it ends. Closing this, or an error from `waiting`, kills the kernels."""

    def show() -> None:
        waiting()
        for events in Path(folder).glob("*/events"):
            next(displays[events.parent])

    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        places = {Path(folder, str(number)): job for number, job in enumerate(jobs)}
        displays = {place: _display(job, place / "events") for place, job in places.items()}
        pool = workers.pool(count)
        try:
            futures = {pool.submit(execute, job, place): place for place, job in places.items()}
            for future in workers.completed(futures, [pool], show):
                place, error = futures[future], future.exception()
                show()
                displays[place].close()
                shutil.rmtree(place, ignore_errors=True)
                yield places[place], f"Its worker failed: {error!r}" if error else future.result()
        finally:
            pool.shutdown(kill_workers=True)


def _display(job: Job, events: Path) -> Generator[None, None, None]:
    """At each `next`, show what the job's kernel has announced since."""
    started, told = time.monotonic(), set()
    say(f"{job.name}: started")
    layout = "{desc}: {n_fmt}/{total_fmt} experiments |{bar:20}| {elapsed}{postfix}"
    bar = tqdm(desc=job.name, total=job.n_experiments, leave=False, disable=None, bar_format=layout)
    with bar, events.open(encoding="utf-8") as news:
        while True:
            for line in news.readlines():
                kind, _, text = line.rstrip().partition(" ")
                if kind == "at":
                    bar.set_postfix_str(text)
                elif text not in told:
                    told.add(text)
                    if kind == "done":
                        bar.update()
                        text += f" done after {time.monotonic() - started:.0f} s"
                    say(f"{job.name}: {text}")
            yield


def room_for(wanted: int, jobs: Sequence[Job], threads: int) -> int:
    """No more workers than there are cores for, or GPUs if the jobs would use them."""
    n_gpus = len(visible_gpus()) if any(job.wants_gpu for job in jobs) else 0
    most = max(1, min(cpu_count() // threads, n_gpus or wanted))
    if most < min(wanted, len(jobs)):
        say(f"Running {most} at a time, since there are cores or GPUs for no more.")
    return max(1, min(wanted, most, len(jobs)))


def say(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    tqdm.write(text, stream)
    stream.flush()


def on_cluster(jobs: Sequence[Job], address: str) -> Outcomes:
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
            say("Waiting for the scheduler's first worker.")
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
    ((_, problem),) = here([job], 1, stop_if_unwanted)
    if problem:  # Slurm signals all processes at once, and the kernel may end before dask knows.
        time.sleep(1)
        stop_if_unwanted()
    return problem
