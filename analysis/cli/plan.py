"""Check everything about a run before any notebook starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from analysis import catalogue, checks, files
from analysis.cache.store import Store
from analysis.catalogue import Cell
from analysis.cli import jobs
from analysis.cli.jobs import SET_BY_RUN, Job
from analysis.notebook import saving
from analysis.notebook.definitions import defaults as defaults
from analysis.notebook.definitions import load
from analysis.runtime import device_name


def plan(
    names: Sequence[str],
    out: Path,
    preset: str | None,
    overrides: Mapping[str, Any],
    *,
    fresh: bool = False,
) -> list[Job]:
    """A job per notebook, with the parameters that reach it, or a ValueError that names the fix."""
    notebooks = list(dict.fromkeys(map(catalogue.find, names or catalogue.NOTEBOOKS)))
    if len({notebook.stem for notebook in notebooks}) < len(notebooks):
        raise ValueError("Two notebooks have one name, so their results would collide. Rename one.")
    drafts = [Draft(notebook, preset) for notebook in notebooks]
    require_declared(overrides, drafts)
    planned = [draft.job(overrides, out, draft.notebook.stem) for draft in drafts]
    for job in planned:
        if job.path(".ipynb").resolve() == job.notebook.resolve():
            raise ValueError(f"The run would overwrite {job.notebook}. Give --out another folder.")
    planned = [draft.checked(job, fresh) for draft, job in zip(drafts, planned, strict=True)]
    for job in planned:
        files.require_ours(job.path(".ipynb"), jobs.EXECUTED_MARK)
        saving.require_place(job.path(".nc"))
    return planned


class Draft:
    """A notebook with its preset, from which jobs are made, to run here or `elsewhere`."""

    def __init__(self, notebook: Path, preset: str | None, *, elsewhere: bool = False) -> None:
        self.elsewhere = elsewhere
        self.notebook, self.cells = notebook, catalogue.cells(notebook)
        self.defaults = defaults(notebook, self.cells)
        self.modules = catalogue.modules(notebook, self.cells)
        original = catalogue.replication(self.cells) or self.defaults["result_name"]
        self.preset_name = preset
        self.preset = catalogue.preset(notebook, preset, original) if preset else {}
        if preset and catalogue.presets(notebook, original)[preset].is_relative_to(
            catalogue.FOLDER
        ):
            # A copy of an earlier version lacks the newer parameters.
            shipped = catalogue.parameters(path := catalogue.find(original), catalogue.cells(path))
            newer = shipped.keys() - self.defaults.keys()
            self.preset = {name: v for name, v in self.preset.items() if name not in newer}
        for name in self.preset:
            checks.one_of(f"parameter of the preset for {notebook.stem}", name, self.defaults)
        # A sweep's points share their data, which is then loaded and hashed once.
        self._store = Store(hash_of=cache(files.digest))

    def job(self, overrides: Mapping[str, Any], out: Path, name: str) -> Job:
        given = self.preset | {key: overrides[key] for key in overrides if key in self.defaults}
        given |= {"output_dir": str(out), "result_name": name}
        request = jobs.request(self.cells, self.modules, given)
        chosen = {"preset": self.preset_name, "changed": [k for k in overrides if k in given]}
        return Job(
            self.notebook, given, out, self.cells, request, chosen=chosen, modules=self.modules
        )

    def checked(self, job: Job, fresh: bool) -> Job:
        """Check the parameters here, so that the last job's error is not found last."""
        if not fresh and (receipt := jobs.valid_receipt(job, self._store.hash_of)):
            places = {name: job.parameters[name] for name in SET_BY_RUN}
            return replace(job, parameters=receipt["parameters"] | places, finished=True)
        asked = self.defaults | job.parameters
        # A login node lacks the GPUs that its workers have.
        theirs = {"device": device_name(asked.get("device", "auto"))} if self.elsewhere else {}
        # A model that is a class must come from the cells that are loaded for this check.
        asked = {k: v for k, v in asked.items() if k in job.parameters}
        here = asked | dict.fromkeys(theirs, "cpu") | {"__store__": self._store}
        values, running, notes = _checked(self.notebook, self.cells, here)
        given = {name: theirs.get(name, values[name]) for name in job.parameters}
        return replace(job, parameters=given, notes=tuple(notes), n_experiments=len(running))


def _checked(
    notebook: Path, cells: list[Cell], given: dict[str, Any]
) -> tuple[Any, list[str], list[str]]:
    study = load(notebook, cells, given)
    try:
        return study.values(), *study.plan()
    except ValueError as error:
        raise ValueError(f"{notebook.stem}: {error}") from None


def require_declared(names: Mapping[str, Any], drafts: Sequence[Draft]) -> None:
    for name in names:
        if name in SET_BY_RUN:
            raise ValueError(f"{name} is set by {SET_BY_RUN[name]}. Leave it out.")
        checks.one_of("parameter", name, sorted({key for d in drafts for key in d.defaults}))
