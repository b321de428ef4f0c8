"""Carry out one job, and keep an earlier run's files unless it succeeds."""

import glob
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5netcdf
import nbformat

from analysis import catalogue, files
from analysis.cli import gpus, jobs, kernels
from analysis.cli.jobs import FAILED, Job

Tell = Callable[[str, str], None]  # A kind of event, such as "done", and its text.

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class StoppedError(Exception):
    """The run was interrupted. That is not the job's failure, and leaves no file."""


def execute(
    job: Job,
    fresh: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
    tell: Tell = lambda kind, text: None,
) -> str | None:
    """Run the job, or what is left of it. Returns what went wrong, or None."""

    def waiting() -> None:
        tell("wait", "waiting for another run")
        if should_stop():
            raise StoppedError

    try:
        with jobs.locked(job.path(""), waiting):
            if not fresh and jobs.valid_receipt(job):  # That other run may have done it.
                return None
            with gpus.one_for(job, waiting) as environment:
                environment |= {"ANALYSIS_FRESH": "1"} if fresh else {}
                return _execute(job, environment, should_stop, tell)
    except OSError as error:
        return f"Its files could not be written: {error}"


def _execute(
    job: Job, environment: dict[str, str], should_stop: Callable[[], bool], tell: Tell
) -> str | None:
    for leftover in job.path("").parent.glob(f".{glob.escape(job.name)}.[ni][cp]*.partial"):
        leftover.unlink(missing_ok=True)  # From a kill in the middle of a write.
    before = _identity(job.path(".nc"))
    # papermill reads braces in a path as format fields, so it never sees the user's.
    with tempfile.TemporaryDirectory() as scratch:
        source, executed, events = (Path(scratch, n) for n in ("in.ipynb", "out.ipynb", "events"))
        nbformat.write(_notebook(job), source)
        for name, text in job.modules.items():
            module = Path(scratch, "replications", name)
            module.parent.mkdir(parents=True, exist_ok=True)
            module.write_text(text, encoding="utf-8")
        # Nobody would see the kernel's bars, and they would litter the executed notebook.
        environment |= {"ANALYSIS_PROGRESS": "0", "MPLBACKEND": "inline"}
        environment |= {"ANALYSIS_BATCH": job.request, "ANALYSIS_EVENTS": str(events)}
        environment |= {"JPY_SESSION_NAME": str(source)}
        environment |= dict.fromkeys(_THREAD_SETTINGS if job.threads else (), str(job.threads))
        with events.open("w+", encoding="utf-8") as news:

            def poll() -> bool:
                for line in news.readlines():
                    tell(*line.rstrip().partition(" ")[::2])
                return should_stop()

            problem = kernels.run(
                source, executed, job.parameters, job.working_folder, environment, poll
            )
            if poll() and problem:
                raise StoppedError
        if problem is None and _identity(job.path(".nc")) == before:
            problem = "The notebook ended without saving a result. It must call study.save()."
        notebook = nbformat.read(executed if executed.exists() else source, as_version=4)
    record = notebook.metadata.setdefault("papermill", {})
    record |= {"input_path": job.notebook.name, "output_path": job.path(".ipynb").name}
    notebook.metadata["analysis"] = {"problem": problem} | job.chosen
    files.write(job.path(FAILED if problem else ".ipynb"), nbformat.writes(notebook) + "\n")
    if problem is None:
        for stale in (job.path(FAILED), jobs.page_of(job.path(FAILED))):
            files.remove(stale)
        with h5netcdf.File(job.path(".nc"), "r") as result:
            sources = result.attrs.get("sources")
        if sources is not None:  # Without them, nothing could show that a result is out of date.
            jobs.write_receipt(job, json.loads(sources))
    return problem


def _notebook(job: Job) -> Any:
    makers = {"code": nbformat.v4.new_code_cell, "markdown": nbformat.v4.new_markdown_cell}
    cells = [
        makers.get(cell["cell_type"], nbformat.v4.new_raw_cell)(
            cell["source"], metadata=cell["metadata"]
        )
        for cell in job.cells
        if catalogue.TOY not in cell["metadata"]["tags"]
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
