"""Execute one notebook with papermill, and keep an earlier run's files unless it succeeds."""

import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from traitlets.config import Config

from analysis.batch.planning import Job
from analysis.files import replacing

FAILED = ".failed.ipynb"


class _OwnKernel(AsyncKernelManager):
    """This very interpreter, whatever else on the machine is registered as `python3`."""

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # Nobody would see the kernel's bars, and they would litter the executed notebook.
        environment = {"ANALYSIS_PROGRESS": "0", "MPLBACKEND": "inline"}
        return KernelSpec(argv=command, language="python", env=environment)


def execute(job: Job) -> str | None:
    """Run the job. Returns what went wrong, or None."""
    before = _identity(job.path(".nc"))
    # papermill reads braces in a path as format fields, so it never sees the user's.
    with tempfile.TemporaryDirectory() as scratch:
        source, executed = Path(scratch, "source.ipynb"), Path(scratch, "executed.ipynb")
        shutil.copyfile(job.notebook, source)
        problem = _papermill(job, source, executed)
        if problem is None and _identity(job.path(".nc")) == before:
            problem = "The notebook ended without saving a result. It must call study.save()."
        notebook = nbformat.read(executed if executed.exists() else source, as_version=4)
    record = notebook.metadata.setdefault("papermill", {})
    record |= {"input_path": job.notebook.name, "output_path": job.path(".ipynb").name}
    notebook.metadata["analysis"] = {"problem": problem}
    with replacing(job.path(FAILED if problem else ".ipynb")) as temporary:
        nbformat.write(notebook, temporary)
    if problem is None:
        job.path(FAILED).unlink(missing_ok=True)
    return problem


def _papermill(job: Job, source: Path, executed: Path) -> str | None:
    logging.getLogger("papermill").setLevel(logging.ERROR)  # It warns of names that `plan` checked.
    sockets: dict[str, Any] = {"transport": "ipc", "ip": str(source.with_name("kernel"))}
    try:
        papermill.execute_notebook(
            source,
            executed,
            job.parameters,
            kernel_name="python3",
            kernel_manager_class=_OwnKernel,
            config=Config({"KernelManager": sockets if os.name == "posix" else {}}),
            progress_bar={"desc": job.notebook.stem, "leave": False, "disable": None},
            request_save_on_cell_execute=False,
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename} in cell {error.exec_count}: {error.evalue}"
    except RuntimeError as error:
        return f"The kernel died or did not start ({error}). If memory ran out, lower the sizes."
    return None


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
