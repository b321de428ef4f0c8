"""Execute one job in a kernel, from a worker process. Nothing here imports torch."""

import getpass
import glob
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import h5netcdf
import nbformat
from filelock import FileLock, Timeout
from traitlets.config import Config

from analysis import catalogue, files
from analysis.cache import keys
from analysis.files import FAILED

# New objects between two searches for garbage. Imports and figures make hundreds of thousands.
COLLECTING = 50_000
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# This very package and the job's replications are imported before the kernel puts the working
# folder on its path, and with it any analysis.py or other copy. A kernel ends with its worker, but
# may miss a death that came before its own start.
_LAUNCH = """
import gc, psutil, sys
gc.set_threshold({collecting})
sys.path[:0] = {folders!r}
import {packages}
del sys.path[:2]
from ipykernel.kernelapp import IPKernelApp
kernel = IPKernelApp.instance()
kernel.initialize()
if psutil.pid_exists({worker}):
    kernel.start()
"""


@dataclass(frozen=True)
class Job:
    """One notebook with one set of parameters. It carries its code, so no later edit reaches it."""

    notebook: Path
    cells: list[catalogue.Cell]
    modules: dict[str, str]  # The sources of `replications`.
    parameters: dict[str, Any]
    request: str  # The hash of all that decides the result, other than the files it reads.
    choice: str  # The preset and what overrides it, in words.
    fresh: bool
    threads: int | None = None
    notes: Sequence[str] = ()
    n_experiments: int = 0
    working_folder: Path = field(default_factory=Path.cwd)

    @property
    def name(self) -> str:
        return self.parameters["result_name"]

    @property
    def wants_gpu(self) -> bool:
        return self.parameters.get("device", "auto") in ("auto", "cuda")

    def path(self, suffix: str) -> Path:
        return self.working_folder / self.parameters["output_dir"] / f"{self.name}{suffix}"

    def finished(self, hash_of: Callable[[Path], str | None] = files.digest) -> files.Note | None:
        """Its executed notebook's note, if that is of this request and no file has changed."""
        note = files.made_from(self.path(".ipynb"))
        if self.fresh or not note or note["request"] != self.request:
            return None
        named = {self.working_folder / Path(p).expanduser(): d for p, d in note["sources"].items()}
        named[self.path(".nc")] = note["result"]
        return note if all(hash_of(path) == digest for path, digest in named.items()) else None


def execute(job: Job, scratch: Path) -> str | None:
    """Run what is left of the job, with news in `scratch/events`. Returns what went wrong."""
    scratch.mkdir()
    (scratch / "events").touch()

    def waiting() -> None:
        (scratch / "events").write_text("wait waiting for another run\n")

    try:
        with locked([files.hidden(job.path(""), ".lock")], waiting):
            if job.finished():  # That other run has done it.
                return None
            for leftover in job.path("").parent.glob(f".{glob.escape(job.name)}.[ni][cp]*.partial"):
                leftover.unlink(missing_ok=True)  # From a kill in the middle of a write.
            before = files.digest(job.path(".nc"))
            with own_gpu(visible_gpus() if job.wants_gpu else [], waiting) as gpu:
                _write_code(job, scratch)
                _register_kernel(job, scratch, gpu)
                problem = _run_kernel(job, scratch)
            if not problem and files.digest(job.path(".nc")) == before:
                problem = "The notebook ended without saving a result. It must call study.save()."
            _write_notebook(job, nbformat.read(scratch / "job.ipynb", 4), problem)
            return problem
    except OSError as error:
        return f"Its files could not be written: {error}"


def _write_code(job: Job, scratch: Path) -> None:
    """Write its modules, and its notebook without the toys."""
    for name, text in job.modules.items():
        module = scratch / "replications" / name
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_text(text, encoding="utf-8")
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernel})
    makers = {"code": nbformat.v4.new_code_cell, "markdown": nbformat.v4.new_markdown_cell}
    for cell in job.cells:
        if catalogue.TOY not in cell["metadata"]["tags"]:
            make = makers.get(cell["cell_type"], nbformat.v4.new_raw_cell)
            notebook.cells.append(make(cell["source"], metadata=cell["metadata"]))
    nbformat.write(notebook, scratch / "job.ipynb")


def _register_kernel(job: Job, scratch: Path, gpu: dict[str, str]) -> None:
    """For this worker, let `python3` be this very interpreter, with the job's environment."""
    # Nobody would see the kernel's bars, and they would litter the executed notebook.
    environment = gpu | {"ANALYSIS_PROGRESS": "0", "MPLBACKEND": "inline"}
    environment |= {"ANALYSIS_BATCH": job.request, "ANALYSIS_EVENTS": str(scratch / "events")}
    environment["JPY_SESSION_NAME"] = str(scratch / "job.ipynb")
    if job.fresh:
        environment["ANALYSIS_FRESH"] = "1"
    if job.threads:
        environment |= dict.fromkeys(_THREAD_SETTINGS, str(job.threads))
    folders = [str(scratch), str(Path(files.__file__).parents[1])]
    packages = "analysis, replications" if job.modules else "analysis"
    launch = _LAUNCH.format(
        folders=folders, packages=packages, worker=os.getpid(), collecting=COLLECTING
    )
    command = [sys.executable, "-P", "-c", launch, "-f", "{connection_file}"]
    with files.replacing(scratch / "kernels/python3/kernel.json") as file:
        file.write_text(json.dumps({"argv": command, "env": environment, "language": "python"}))
    os.environ["JUPYTER_PATH"] = str(scratch)
    os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask sets it, and it slows large tensors.


def _run_kernel(job: Job, scratch: Path) -> str | None:
    """Execute it as `scratch/job.ipynb`, since papermill would read braces in the user's paths."""
    import papermill  # It takes a second, which a finished run is spared.

    connection = {"connection_file": str(scratch / "connection.json")}
    if os.name == "posix":
        connection |= {"transport": "ipc", "ip": str(scratch / "socket")}
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # What it warns of is reported here.
    try:
        papermill.execute_notebook(
            scratch / "job.ipynb",
            scratch / "job.ipynb",
            job.parameters,
            cwd=job.working_folder,
            config=Config({"KernelManager": connection}),
            progress_bar=False,
            request_save_on_cell_execute=False,
            start_timeout=180,
            shutdown_kernel="immediate",  # Everything is saved, and unloading torch takes a second.
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename} in cell {error.exec_count}: {error.evalue}"
    except RuntimeError as error:
        return f"The kernel died or did not start ({error}). If memory ran out, lower the sizes."
    return None


def _write_notebook(job: Job, notebook: nbformat.NotebookNode, problem: str | None) -> None:
    """It is written last, so its note can vouch for the result. A failure spares earlier files."""
    paths = {"input_path": job.notebook.name, "output_path": job.path(".ipynb").name}
    notebook.metadata.setdefault("papermill", {}).update(paths)
    notebook.metadata["analysis"] = {"problem": problem}
    text = nbformat.writes(notebook) + "\n"
    if problem:
        files.write(job.path(FAILED), text)
        return
    files.remove(job.path(FAILED))
    files.remove(job.path(f"{FAILED}.html"))
    with h5netcdf.File(job.path(".nc"), "r") as result:
        sources = json.loads(result.attrs.get("sources", "null"))
    # Without its sources, nothing could show that the result is out of date.
    request = None if sources is None else job.request
    note = {"request": request, "parameters": job.parameters, "choice": job.choice}
    note |= {"sources": sources, "result": files.digest(job.path(".nc"))}
    files.write(job.path(".ipynb"), text, note)


@contextmanager
def locked(paths: Sequence[Path], waiting: Callable[[], object]) -> Iterator[Path]:
    """Hold whichever of these locks is free first, and yield it. A lock ends with its process."""
    for attempt, path in enumerate(cycle(paths)):
        if attempt == len(paths):
            waiting()
        with suppress(Timeout):
            held = FileLock(path).acquire(timeout=0.1)
            break
    with held:
        yield path


def visible_gpus() -> list[str]:
    """The CUDA devices that this process may use. Asking torch would take seconds."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in named.split(",") if name.strip() not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, stderr=subprocess.PIPE, text=True, timeout=30).split()
    return []


@contextmanager
def own_gpu(names: Sequence[str], waiting: Callable[[], object]) -> Iterator[dict[str, str]]:
    """Wait for one that no other job on this machine has, and yield the kernel's environment."""
    if not names:
        yield {}
        return
    owner = getpass.getuser(), os.environ.get("SLURM_JOB_ID")  # Each allocation counts from 0.
    folder = Path(tempfile.gettempdir())
    locks = {folder / f"gpu-{keys.of_values(owner, name)[:16]}.lock": name for name in names}
    with locked([*locks], waiting) as lock:
        yield {"CUDA_VISIBLE_DEVICES": locks[lock]}
