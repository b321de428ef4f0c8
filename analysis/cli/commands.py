"""What `analysis run` and `analysis sweep` do once their request is checked."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from analysis import files
from analysis.cache import keys
from analysis.cli import cluster, gpus, jobs, local
from analysis.cli.grids import Sweep
from analysis.cli.jobs import FAILED, Job
from analysis.cli.local import say
from analysis.report.page import require_place, write_report

# In rough proportion. Starting the longest first keeps all cores busy to the end.
_LENGTHS = {"guidance": 5, "partition_density": 4, "feature_interaction": 3, "geometry_bias": 2}


def run(planned: Sequence[Job], out: Path, workers: int | None, fresh: bool) -> bool:
    """True if all succeeded."""
    require_place(out)
    waiting = _unfinished(planned)
    if workers is None:
        # Small networks cannot keep several cores busy, and larger data needs room.
        is_small = not any("dataset" in job.parameters for job in waiting) and not gpus.visible()
        workers = local.cores() if is_small else 1
    if (workers := local.room_for(workers, waiting, 1)) > 1:
        waiting = [replace(job, threads=local.cores() // workers) for job in waiting]
        waiting.sort(key=lambda job: _LENGTHS.get(job.name, 0), reverse=True)
    outcomes = local.on_this_machine(waiting, workers, fresh)
    notebooks = {job.name: job.notebook for job in planned}
    problems = _follow(outcomes, planned, lambda: write_report(out, notebooks, quietly=True))
    say(f"Report: {write_report(out, notebooks)}")
    return not problems


def sweep(plan: Sweep, workers: int, threads: int, address: str | None, fresh: bool) -> bool:
    """True if all points succeeded."""
    require_place(plan.stem.parent)
    has_dask = find_spec("distributed") is not None
    if address and not has_dask:
        raise ValueError("--scheduler needs one more package: pip install distributed")
    if workers > 1 and not has_dask:
        say("Points run one after another. For --jobs: pip install distributed")
    with jobs.locked(plan.stem, cache(lambda: say("Waiting for another run in this folder."))):
        hash_of = cache(files.digest)  # That other run may have changed things.
        points = [
            replace(
                job, threads=threads, finished=not fresh and bool(jobs.valid_receipt(job, hash_of))
            )
            for job in plan.jobs
        ]
        waiting = _unfinished(points)
        workers = local.room_for(workers, waiting, threads) if has_dask and not address else 1
        if waiting and (address or workers > 1):
            outcomes = cluster.on_workers(waiting, workers, address, fresh)
        else:
            outcomes = local.on_this_machine(waiting, 1, fresh)
        problems = _follow(outcomes, points, lambda: None)
        if len(problems) < len(points):
            _merge(plan, problems, is_new=bool(waiting))
            say(f"Merged result: {plan.stem}.nc")
            notebooks = {plan.stem.name: points[0].notebook}
            say(f"Report: {write_report(plan.stem.parent, notebooks)}")
    return not problems


def _unfinished(planned: Sequence[Job]) -> list[Job]:
    for note in dict.fromkeys(f"{job.notebook.stem}: {n}" for job in planned for n in job.notes):
        say(note)
    if count := sum(job.finished for job in planned):
        say(f"{count} of {len(planned)} are finished already. To run them again, add --fresh.")
    return [job for job in planned if not job.finished]


def _follow(
    outcomes: Any, planned: Sequence[Job], after_each: Callable[[], object]
) -> dict[str, str]:
    problems = {}
    with closing(outcomes):  # On an interrupt, this stops the kernels.
        for number, (job, problem) in enumerate(outcomes, 1 + sum(j.finished for j in planned)):
            line = f"[{number}/{len(planned)}] {job.name}"
            if problem:
                problems[job.name] = problem
                where = f"\n      see {job.path(FAILED)}" if job.path(FAILED).exists() else ""
                say(f"{line} failed: {problem}{where}", error=True)
            else:
                say(f"{line} succeeded")
            after_each()
    return problems


def _merge(plan: Sweep, problems: dict[str, str], is_new: bool) -> None:
    from analysis import results
    from analysis.cli.merge import merge
    from analysis.notebook import claims

    merged, table = Path(f"{plan.stem}.nc"), Path(f"{plan.stem}.claims.csv")
    receipt = jobs.bookkeeping(plan.stem, ".merged")

    def state() -> bytes:
        paths = [merged, table, *(job.receipt for job in plan.jobs)]
        digests = map(files.digest, paths)
        return keys.of_values([*plan.grid.items()], problems, *digests).encode()

    if is_new or not receipt.exists() or receipt.read_bytes() != state():
        result = merge(plan, problems)
        results.update(result, merged)
        files.write(table, claims.csv(result["claims"].to_dataset()))
        with files.replacing(receipt) as temporary:
            temporary.write_bytes(state())
