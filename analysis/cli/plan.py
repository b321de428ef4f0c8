"""Turn a request into jobs, and check all of them before any notebook starts."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from analysis import catalogue, checks, files
from analysis.cache import keys
from analysis.cache.store import Store
from analysis.cli.execute import Job
from analysis.notebook import definitions, saving
from analysis.progress import progress
from analysis.report import page
from analysis.runtime import device_name

Values = Mapping[str, Any]  # Of parameters, by name.
Grid = dict[str, list[Any]]

_SET_BY_RUN = {"output_dir": "--out", "result_name": "the notebook's file name"}


@dataclass(frozen=True)
class Sweep:
    """`jobs` run through `grid` in order, its last name fastest. `stem` is DIR/<notebook>."""

    stem: Path
    grid: Grid
    jobs: list[Job]


def plan(
    names: Sequence[str], out: Path, preset: str | None, overrides: Values, fresh: bool = False
) -> list[Job]:
    """A job per notebook, with the parameters that reach it, or a ValueError that names the fix."""
    notebooks = list(dict.fromkeys(map(catalogue.find, names or catalogue.NOTEBOOKS)))
    if len({notebook.stem for notebook in notebooks}) < len(notebooks):
        raise ValueError("Two notebooks have one name, so their results would collide. Rename one.")
    drafts = [_Draft(notebook, preset, fresh) for notebook in notebooks]
    _require_declared(overrides, drafts)
    for notebook in notebooks:
        saving.require_place(out / f"{notebook.stem}.nc")
    jobs = [draft.job(overrides, out, draft.notebook.stem) for draft in drafts]
    for job in jobs:
        if job.path(".ipynb").resolve() == job.notebook.resolve():
            raise ValueError(f"The run would overwrite {job.notebook}. Give --out another folder.")
        files.require_ours(job.path(".ipynb"), b'"analysis": {')  # In the metadata that we add.
    page.require_place(out)
    return jobs


def plan_sweep(
    name: str,
    out: Path,
    preset: str | None,
    overrides: Values,
    grid: Grid,
    fresh: bool = False,
    elsewhere: bool = False,
) -> Sweep:
    """A job per point of the grid, to run on this machine or `elsewhere`."""
    draft = _Draft(catalogue.find(name), preset, fresh, elsewhere)
    _require_declared([*overrides, *grid], [draft])
    if both := [key for key in grid if key in overrides]:
        raise ValueError(f"{both[0]} is given by -p and by --grid. Leave one out.")
    stem, jobs = out / draft.notebook.stem, []
    saving.require_place(Path(f"{stem}.nc"), is_sweep=True)
    page.require_place(out)
    for point in progress(points(grid), "checking"):
        spelt = ",".join(f"{key}={value}" for key, value in point.items())
        # Safe as a file's name, and different for different points even where case is ignored.
        safe = re.sub(r"[^a-z0-9_=,.+-]", "_", spelt.lower())[:80]
        if safe != spelt:
            safe += f"-{keys.of_values(point)[:8]}"
        try:
            jobs.append(draft.job({**overrides, **point}, stem, safe))
        except ValueError as error:
            raise ValueError(f"At {spelt[:200]}: {error}") from None
    coordinates, stride = {}, len(jobs)
    for key, values in grid.items():
        stride //= len(values)  # The number of jobs from one of its values to the next.
        checked = [jobs[i * stride].parameters[key] for i in range(len(values))]
        coordinates[key] = _coordinate(key, checked)
    return Sweep(stem, coordinates, jobs)


def read_grid(options: Sequence[Sequence[str]]) -> Grid:
    """From each --grid: a name and its values, or a YAML file of such."""
    grid: Grid = {}
    for name, *values in options:
        if not values and not name.lower().endswith((".yaml", ".yml")):
            raise ValueError(f"--grid {name} has no values. Give some, or name a .yaml file.")
        given = {name: values} if values else catalogue.read_yaml(Path(name).expanduser())
        for key, listed in given.items():
            if key in grid:
                raise ValueError(f"{key} is in the grid twice. List all its values once.")
            grid[key] = listed if isinstance(listed, list) else [listed]
    if not grid or not all(grid.values()):
        raise ValueError("The grid needs a parameter, and each parameter one or more values.")
    checks.whole("The grid's size", math.prod(map(len, grid.values())), most=100_000)
    return grid


def points(grid: Grid) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _coordinate(key: str, values: list[Any]) -> list[Any]:
    """Numbers stay numbers. Anything else, such as a list or None, is written out."""
    if not all(isinstance(value, Real) for value in values):
        values = [",".join(map(str, v)) if isinstance(v, list) else str(v) for v in values]
    if len({*values}) < len(values):
        raise ValueError(f"The grid has a value of {key} twice, in {values}. Leave one out.")
    return values


class _Draft:
    """A notebook with its preset, from which jobs are made."""

    def __init__(
        self, notebook: Path, preset: str | None, fresh: bool, elsewhere: bool = False
    ) -> None:
        self.notebook, self.fresh, self.elsewhere = notebook, fresh, elsewhere
        self.cells = catalogue.runnable_cells(notebook)
        self.defaults = definitions.defaults(notebook, self.cells)
        self.modules = catalogue.modules(notebook, self.cells)
        self.basis = f"preset {preset}" if preset else "the defaults"
        original = catalogue.replication(self.cells) or self.defaults["result_name"]
        self.preset = catalogue.preset(notebook, preset, original) if preset else {}
        file = catalogue.presets(notebook, original).get(preset or "")
        if file and file.is_relative_to(catalogue.FOLDER) and not self.modules:
            # A copy from before the replications lacks the newer parameters.
            self.preset = {key: v for key, v in self.preset.items() if key in self.defaults}
        for name in self.preset:
            checks.one_of(f"parameter of the preset for {notebook.stem}", name, self.defaults)
        # A sweep's points share their data, which is then loaded and hashed once.
        self.store = Store(hash_of=cache(files.digest))

    def job(self, overrides: Values, out: Path, name: str) -> Job:
        changes = {key: value for key, value in overrides.items() if key in self.defaults}
        settings = self.preset | changes
        places = {"output_dir": str(out), "result_name": name}
        code = self.cells, self.modules, keys.of_installation(), os.environ.get("PYTHONPATH")
        job = Job(
            notebook=self.notebook,
            cells=self.cells,
            modules=self.modules,
            parameters=settings | places,
            request=keys.of_values(code, settings),
            choice=f"{self.basis}, but for {', '.join(changes)}" if changes else self.basis,
            fresh=self.fresh,
        )
        if note := job.finished(self.store.hash_of):  # It has been checked, which takes time.
            return replace(job, parameters=note["parameters"] | places)
        return self._checked(job)

    def _checked(self, job: Job) -> Job:
        theirs = {}
        if self.elsewhere:  # A login node lacks the GPUs that its workers have.
            theirs["device"] = device_name((self.defaults | job.parameters).get("device", "auto"))
        here = job.parameters | dict.fromkeys(theirs, "cpu") | {"__store__": self.store}
        study = definitions.load(self.notebook, self.cells, here)
        try:
            values = study.values() | theirs
            running, notes = study.plan()
        except ValueError as error:
            raise ValueError(f"{self.notebook.stem}: {error}") from None
        checked = {key: values[key] for key in job.parameters}
        return replace(job, parameters=checked, notes=notes, n_experiments=len(running))


def _require_declared(names: Iterable[str], drafts: Sequence[_Draft]) -> None:
    for name in names:
        if name in _SET_BY_RUN:
            raise ValueError(f"{name} is set by {_SET_BY_RUN[name]}. Leave it out.")
        checks.one_of("parameter", name, sorted({key for d in drafts for key in d.defaults}))
