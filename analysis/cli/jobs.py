"""One notebook with one set of parameters, and the receipt that says it is finished."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from analysis import files
from analysis.cache import keys
from analysis.catalogue import Cell
from analysis.files import replacing

FAILED = ".failed.ipynb"
EXECUTED_MARK = b'"analysis": {'  # In the metadata of a notebook that we executed.
SET_BY_RUN = {"output_dir": "--out", "result_name": "the notebook's file name"}

Hash = Callable[[Any], str | None]


@dataclass(frozen=True)
class Job:
    """It carries its cells and modules, so that a worker needs no file and no edit reaches it."""

    notebook: Path
    parameters: dict[str, Any]
    out: Path
    cells: list[Cell]
    request: str  # The hash of all that decides the result, other than the files it reads.
    finished: bool = False
    threads: int | None = None
    notes: tuple[str, ...] = ()
    n_experiments: int = 0
    working_folder: Path = field(default_factory=Path.cwd)
    chosen: dict[str, Any] = field(default_factory=dict)  # The preset, and what overrides it.
    modules: dict[str, str] = field(default_factory=dict)  # The sources of `replications`.

    @property
    def name(self) -> str:
        return self.parameters["result_name"]

    def path(self, suffix: str) -> Path:
        return self.working_folder / self.out / f"{self.name}{suffix}"

    @property
    def receipt(self) -> Path:
        return bookkeeping(self.path(""), ".json")


def request(cells: list[Cell], modules: dict[str, str], given: dict[str, Any]) -> str:
    settings = {name: value for name, value in given.items() if name not in SET_BY_RUN}
    return keys.of_values(
        cells, modules, settings, keys.of_installation(), os.environ.get("PYTHONPATH")
    )


def bookkeeping(stem: Path, suffix: str) -> Path:
    return stem.parent / ".resume" / f"{stem.name}{suffix}"


def page_of(notebook: Path) -> Path:
    return notebook.with_name(f"{notebook.name}.html")


def write_receipt(job: Job, sources: dict[str, str]) -> None:
    """Written last. It vouches for both files, so a run cut off between them is not finished."""
    digests = {suffix: files.digest(job.path(suffix)) for suffix in (".nc", ".ipynb")}
    contents = {"request": job.request, "parameters": job.parameters, "sources": sources}
    with replacing(job.receipt) as temporary:
        temporary.write_text(json.dumps(contents | {"files": digests}), encoding="utf-8")


def valid_receipt(job: Job, hash_of: Hash = files.digest) -> dict[str, Any] | None:
    """The receipt, if it is for this request and no file that it names has changed since."""
    try:
        receipt = json.loads(job.receipt.read_bytes())
        if receipt["request"] != job.request or {*receipt["parameters"]} != {*job.parameters}:
            return None
        named = [(job.path(suffix), digest) for suffix, digest in receipt["files"].items()]
        named += [
            (job.working_folder / Path(p).expanduser(), d) for p, d in receipt["sources"].items()
        ]
        return receipt if all(hash_of(path) == digest for path, digest in named) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


@contextmanager
def locked(stem: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for any other run of this name in this folder. A lock ends with its process."""
    path = bookkeeping(stem, ".lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.3)
        except Timeout:
            waiting()
    try:
        yield
    finally:
        lock.release()
