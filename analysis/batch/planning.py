"""Check everything about a run before any notebook starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from analysis import checks
from analysis.batch import catalogue

_SET_BY_RUN = {"output_dir": "--out", "result_name": "the notebook's file name"}


@dataclass(frozen=True)
class Job:
    notebook: Path
    parameters: dict[str, Any]
    out: Path

    def path(self, suffix: str) -> Path:
        return self.out / f"{self.notebook.stem}{suffix}"


def plan(
    names: Sequence[str], out: Path, preset: str | None, overrides: Mapping[str, Any]
) -> list[Job]:
    """A job per notebook, with the parameters that reach it, or a ValueError that names the fix."""
    notebooks = list(dict.fromkeys(map(catalogue.find, names or catalogue.NOTEBOOKS)))
    if len({notebook.stem for notebook in notebooks}) < len(notebooks):
        raise ValueError("Two notebooks have one name, so their results would collide. Rename one.")
    defaults = {notebook: _defaults(notebook) for notebook in notebooks}
    for name in overrides:
        if name in _SET_BY_RUN:
            raise ValueError(f"{name} is set by {_SET_BY_RUN[name]}. Leave out -p {name}.")
        checks.one_of("parameter", name, sorted(set().union(*defaults.values())))

    jobs = []
    for notebook, declared in defaults.items():
        given = catalogue.preset(notebook, preset, declared["result_name"]) if preset else {}
        for name in given:
            checks.one_of(f"parameter of the preset for {notebook.stem}", name, declared)
        given |= {name: value for name, value in overrides.items() if name in declared}
        given |= {"output_dir": str(out), "result_name": notebook.stem}
        job = Job(notebook, given, out)
        if job.path(".ipynb").resolve() == notebook.resolve():
            raise ValueError(f"The run would overwrite {notebook}. Give --out another folder.")
        jobs.append(job)
    return [_checked(job, defaults[job.notebook]) for job in jobs]


def _defaults(notebook: Path) -> dict[str, Any]:
    namespace = _run_cell(notebook, "parameters", {})
    if missing := [name for name in _SET_BY_RUN if name not in namespace]:
        raise ValueError(f"{notebook} must define {' and '.join(missing)} among its parameters.")
    return {name: value for name, value in namespace.items() if not name.startswith("_")}


def _checked(job: Job, defaults: Mapping[str, Any]) -> Job:
    """Run the notebook's own check cell here, so that the last one's error is not found last."""
    namespace = _run_cell(job.notebook, "check", {**defaults, **job.parameters})
    return Job(job.notebook, {name: namespace[name] for name in job.parameters}, job.out)


def _run_cell(notebook: Path, tag: str, namespace: dict[str, Any]) -> dict[str, Any]:
    try:
        cells = nbformat.read(notebook, as_version=4).cells
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{notebook} is not a readable notebook: {error}") from None
    tagged = [cell.source for cell in cells if tag in cell.metadata.get("tags", [])]
    if not tagged:
        raise ValueError(f"{notebook} has no cell tagged {tag!r}. Start from `analysis copy`.")
    try:
        exec(compile(tagged[0], f"<{tag} cell>", "exec"), namespace)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{notebook.stem}: {error}") from None
    except Exception as error:
        raise ValueError(f"{notebook.stem}: its {tag} cell fails with {error!r}") from None
    return namespace
