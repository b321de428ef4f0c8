"""What `run`, `inspect`, `sweep`, `export` and `report` do. Each returns the exit status."""

import gc
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache

from loky import cpu_count

from analysis import checks, files, results
from analysis.cli import merge, scheduling
from analysis.cli.execute import COLLECTING, Job, locked, visible_gpus
from analysis.cli.plan import plan, plan_sweep, read_grid
from analysis.cli.scheduling import Outcomes, say
from analysis.files import FAILED
from analysis.report.export import export
from analysis.report.page import write_report


def carry_out(given: Namespace) -> int:
    """Run the command, and name the copies of files that it, its workers or its kernels made."""
    commands = {"run": _run, "inspect": _inspect, "sweep": _sweep}
    commands |= {"export": _export, "report": _report}
    if given.command == "export" and not given.out:
        given.out = given.result.with_name(f"{given.result.stem}_export")
    gc.set_threshold(COLLECTING)
    before = files.kept_in(given.out)
    try:
        return commands[given.command](given)
    finally:
        for copy in sorted(files.kept_in(given.out) - before):
            say(f"A file as it was before is kept as {copy}.")


def _run(given: Namespace) -> int:
    count = None if given.jobs is None else checks.whole("--jobs", given.jobs)
    jobs = plan(given.notebooks, given.out, given.preset, dict(given.parameter), given.fresh)
    waiting = _unfinished(jobs)
    if count is None:
        # Small networks cannot keep several cores busy, and larger data needs room.
        is_small = not any("dataset" in job.parameters for job in waiting) and not visible_gpus()
        count = cpu_count() if is_small else 1
    count = scheduling.room_for(count, waiting, threads=1)
    if count > 1:
        waiting = [replace(job, threads=cpu_count() // count) for job in waiting]
    notebooks = {job.name: job.notebook for job in jobs}
    outcomes = scheduling.here(waiting, count)
    problems = _follow(outcomes, waiting, lambda: write_report(given.out, notebooks, quietly=True))
    say(f"Report: {write_report(given.out, notebooks)}")
    return 1 if problems else 0


def _inspect(given: Namespace) -> int:
    given.notebooks = ["inspect_model"]
    given.parameter += [("model", given.model), ("dataset", given.data)]
    if status := _run(given):
        return status
    result = results.load(given.out / "inspect_model.nc")
    if "findings" in result.children:
        found = result["findings"]
        rows = zip(found.status.values, found.text.values, found.advice.values, strict=True)
        print()
        for status, text, advice in sorted(rows, key=lambda row: row[0] != "score"):
            heading = "" if status == "score" else f"{status.capitalize()}: "
            print(f"- {heading}{text} {advice}".rstrip())
    if result.children.keys() & {"labels", "duplicates", "groups"}:
        from analysis.inspection import write_suspects  # Slow to import, and only needed here.

        say(f"Suspects: {write_suspects(result, given.out / 'suspects.csv')}")
    return 0


def _sweep(given: Namespace) -> int:
    if given.scheduler and given.jobs is not None:
        raise ValueError("A scheduler has its own workers. Leave out --jobs.")
    count = checks.whole("--jobs", 1 if given.jobs is None else given.jobs)
    threads = checks.whole("--threads", given.threads, most=1024)
    overrides, grid, elsewhere = dict(given.parameter), read_grid(given.grid), bool(given.scheduler)
    sweep = plan_sweep(
        given.notebook, given.out, given.preset, overrides, grid, given.fresh, elsewhere
    )
    lock = files.hidden(sweep.stem, ".lock")
    with locked([lock], lambda: say("Waiting for another run in this folder.")):
        waiting = [replace(job, threads=threads) for job in _unfinished(sweep.jobs)]
        if given.scheduler and waiting:
            outcomes = scheduling.on_cluster(waiting, given.scheduler)
        else:
            outcomes = scheduling.here(waiting, scheduling.room_for(count, waiting, threads))
        problems = _follow(outcomes, waiting, lambda: None)
        if len(problems) < len(sweep.jobs):
            say(f"Merged result: {merge.write(sweep, problems)}")
            say(f"Report: {write_report(given.out, {sweep.stem.name: sweep.jobs[0].notebook})}")
    return 1 if problems else 0


def _unfinished(jobs: Sequence[Job]) -> list[Job]:
    for note in dict.fromkeys(f"{job.notebook.stem}: {n}" for job in jobs for n in job.notes):
        say(note)
    hash_of = cache(files.digest)  # A sweep's points share their data.
    waiting = [job for job in jobs if not job.finished(hash_of)]
    if count := len(jobs) - len(waiting):
        say(f"{count} of {len(jobs)} are finished already. To run them again, add --fresh.")
    return waiting


def _follow(outcomes: Outcomes, jobs: list[Job], then: Callable[[], object]) -> dict[str, str]:
    """Say how each job ends, `then` go on, and return what went wrong by the jobs' names."""
    problems = {}
    with closing(outcomes):  # On an interrupt, this stops the kernels.
        for number, (job, problem) in enumerate(outcomes, 1):
            line = f"[{number}/{len(jobs)}] {job.name}"
            if problem:
                problems[job.name] = problem
                where = f"\n      see {job.path(FAILED)}" if job.path(FAILED).exists() else ""
                say(f"{line} failed: {problem}{where}", error=True)
            else:
                say(f"{line} succeeded")
            then()
    return problems


def _export(given: Namespace) -> int:
    width = checks.real("--width", given.width, 2, 20, closed=True)
    chosen = [name for word in given.experiments for name in word.split(",")]
    written = export(given.result, given.out, width, given.notebook, chosen, dict(given.name))
    say(f"{len(written)} files are in {given.out}.")
    return 0


def _report(given: Namespace) -> int:
    if not any(given.out.glob("*.nc")):
        raise ValueError(f"{given.out} holds no .nc file. Give a folder with results.")
    say(f"Report: {write_report(given.out)}")
    return 0
