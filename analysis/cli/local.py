"""Run jobs on this machine, a few at a time, and show how far they are."""

import shutil
import sys
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from loky import cpu_count
from tqdm import tqdm

from analysis.cache import workers
from analysis.cli.execute import Job, execute, visible_gpus

Outcomes = Generator[tuple[Job, str | None], None, None]  # Each job, with what went wrong.


def run(jobs: Sequence[Job], count: int, waiting: Callable[[], None] = lambda: None) -> Outcomes:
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
