"""A notebook's result file, whose parameters are true of every group in it; and the shipped one."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from analysis import catalogue, checks, files, results
from analysis.cache.code import Reach
from analysis.cache.steps import FILE
from analysis.cache.store import Record
from analysis.notebook import claims
from analysis.notebook.experiments import Experiment, Outcome
from analysis.notebook.setting import Setting

DECIDE_NO_NUMBER = ("experiments", "estimate", "output_dir", "result_name", "device")


def path_of(parameters: Mapping[str, Any]) -> Path:
    return Path(parameters["output_dir"], f"{parameters['result_name']}.nc").expanduser()


def held(path: Path) -> dict[str, Outcome]:
    """What the file holds, if it is a notebook's result and has not been changed or damaged."""
    if files.was_written(path) and not files.is_untouched(path):
        return {}
    try:
        facts = path.stat()
        return _held(path.absolute(), facts.st_ino, facts.st_mtime_ns)
    except (OSError, ValueError, KeyError):
        return {}


@lru_cache(maxsize=1)
def _held(path: Path, *stamp: int) -> dict[str, Outcome]:
    result = results.load(path)
    return outcomes_in(result) if isinstance(result, xr.DataTree) else {}


def outcomes_in(tree: xr.DataTree) -> dict[str, Outcome]:
    """A group without a record counts as having read every parameter and file."""
    reads = json.loads(tree.attrs["parameters"])
    reads = {name: value for name, value in reads.items() if name not in DECIDE_NO_NUMBER}
    reads |= {FILE + k: v for k, v in json.loads(tree.attrs.get("sources", "{}")).items()}
    records, found = json.loads(tree.attrs.get("records", "{}")), {}
    made = [] if "grid" in tree.attrs else claims.from_dataset(tree["claims"].to_dataset())
    for name in [name for name in tree.children if name != "claims" and "grid" not in tree.attrs]:
        code, record = records.get(name, (None, {"reads": reads}))
        own = [claim for experiment, claim in made if experiment == name]
        found[name] = Outcome(Record(**record), tree[name].to_dataset(), own, code=code)
    return found


def assemble(
    p: Setting, parameters: Mapping[str, Any], outcomes: Mapping[str, Outcome], notes: list[str]
) -> xr.DataTree:
    done = {name: found for name, found in outcomes.items() if found.result is not None}
    pairs = ((name, claim) for name, found in done.items() for claim in found.claims)
    groups = {name: found.result for name, found in done.items()}
    tree = xr.DataTree.from_dict(groups | {"claims": claims.to_dataset(pairs)})
    records = [p.record, *(found.record for found in outcomes.values())]
    skipped = {name: found.skipped for name, found in outcomes.items() if found.skipped}
    notes = [text for r in records for text in (*r.notes.values(), *r.doubts.values())] + notes
    read = {k: v for record in records for k, v in record.reads.items() if k.startswith(FILE)}
    about = {
        "sources": {name.removeprefix(FILE): read[name] for name in sorted(read)},
        "notes": [*dict.fromkeys(notes)],
        "skipped": skipped,
        "records": {
            n: (found.code, asdict(found.record)) for n, found in done.items() if found.code
        },
    }
    run_time = round(sum(record.seconds for record in records), 1)
    tree.attrs = results.provenance(parameters, p.device, run_time) | p.hashes()
    tree.attrs["data_summary"] = p.loaded.summary()
    tree.attrs |= {name: json.dumps(value) for name, value in about.items()}
    return tree


def require_place(path: Path, *, is_sweep: bool = False) -> None:
    """Refuse to take the place of another kind of result. A damaged file is only kept."""
    try:
        attributes = results.load(path).attrs
    except (OSError, ValueError):
        return
    if "parameters" not in attributes:
        raise FileExistsError(files.in_the_way(path, "no notebook's result"))
    if ("grid" in attributes) != is_sweep:
        kind = "single run" if is_sweep else "sweep"
        raise FileExistsError(files.in_the_way(path, f"the result of a {kind}"))


def shipped(notebook: str, preset: str = "full") -> xr.DataTree:
    """The result of this notebook's `full` or `full_…` preset, which comes with the package."""
    presets = shipped_presets(checks.one_of("notebook", notebook, catalogue.STUDIES))
    return results.load(shipped_path(notebook, checks.one_of("preset", preset, presets)))


def shipped_presets(notebook: str) -> list[str]:
    return sorted(file.stem for file in catalogue.FOLDER.glob(f"presets/{notebook}/full*.yaml"))


def shipped_path(notebook: str, preset: str = "full") -> Path:
    return catalogue.FOLDER / "evidence" / f"{notebook}{preset.removeprefix('full')}.nc"


class Shipped(NamedTuple):
    outcome: Outcome
    preset: str
    parameters: dict[str, Any]


@cache
def shipped_outcomes(notebook: str | None) -> dict[str, Shipped]:
    """An experiment's is that of `full`, unless a `full_…` preset runs it too."""
    if notebook is None or notebook not in catalogue.STUDIES:
        return {}
    found: dict[str, Shipped] = {}
    for preset in shipped_presets(notebook):
        if (path := shipped_path(notebook, preset)).exists():
            parameters = json.loads((tree := results.load(path)).attrs["parameters"])
            found |= {n: Shipped(own, preset, parameters) for n, own in outcomes_in(tree).items()}
    return found


def shipped_outcome(notebook: str | None, experiment: Experiment) -> Shipped | None:
    """None if there is none, or if the experiment's protocol is another by now."""
    found = shipped_outcomes(notebook).get(experiment.name)
    return found if found and found.outcome.code == Reach(experiment).hash else None
