"""Join the results of a sweep's points into one, with the grid as dimensions."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from analysis import files, results
from analysis.cache import keys
from analysis.cli.plan import Grid, Sweep, points
from analysis.notebook import claims

Parts = list[xr.Dataset | None]  # One for each point; None where it failed or lacks the group.


def write(sweep: Sweep, problems: Mapping[str, str]) -> Path:
    """Write the merged result and its claims, unless they were made from these very points."""
    merged, table = Path(f"{sweep.stem}.nc"), Path(f"{sweep.stem}.claims.csv")
    digests = [files.digest(job.path(".nc")) for job in sweep.jobs]
    note = {"points": keys.of_values([*sweep.grid.items()], problems, digests)}
    if not files.made_from(merged) == files.made_from(table) == note:
        result = merge(sweep, problems)
        results.update(result, merged, note)
        files.write(table, claims.csv(result["claims"].to_dataset()), note)
    return merged


def merge(sweep: Sweep, problems: Mapping[str, str]) -> xr.DataTree:
    trees = [None if j.name in problems else results.load(j.path(".nc")) for j in sweep.jobs]
    found = [tree for tree in trees if tree is not None]
    groups: dict[str, xr.Dataset] = {}
    for name in dict.fromkeys(name for tree in found for name in tree.children):
        parts = [_group(tree, name, sweep.grid) for tree in trees]
        if name == "claims":
            groups[name] = _claims(parts, sweep.grid, [tree is None for tree in trees])
        elif _alike(parts):
            groups[name] = _joined(parts, sweep.grid)
        else:
            for job, point, part in zip(sweep.jobs, points(sweep.grid), parts, strict=True):
                if part is not None:
                    groups[f"{name}/{job.name}"] = part.assign_coords(point)
    merged = xr.DataTree.from_dict(groups)
    merged.attrs = _attributes(sweep, found, problems)
    return merged


def _group(tree: xr.DataTree | None, name: str, grid: Grid) -> xr.Dataset | None:
    if tree is None or name not in tree.children:
        return None
    group = tree[name].to_dataset()
    taken = {*group.variables, *group.dims} & {*grid}
    return group.rename({key: f"inner_{key}" for key in taken})


def _alike(parts: Parts) -> bool:
    first, *others = (part for part in parts if part is not None)
    return all(
        other.sizes == first.sizes
        and {n: v.dims for n, v in other.variables.items()}
        == {n: v.dims for n, v in first.variables.items()}
        and all(n in other.indexes and other.indexes[n].equals(i) for n, i in first.indexes.items())
        for other in others
    )


def _joined(parts: Parts, grid: Grid) -> xr.Dataset:
    present = [part for part in parts if part is not None]
    first, shape = present[0], tuple(map(len, grid.values()))

    def along_grid(name: Any) -> xr.Variable:
        variable = first.variables[name]
        if name in first.coords and all(part.variables[name].equals(variable) for part in present):
            return variable
        gap = np.full(variable.shape, "" if variable.dtype.kind in "UO" else np.nan)
        values = np.stack([gap if part is None else part[name].values for part in parts])
        values = values.reshape(*shape, *variable.shape)
        return xr.Variable((*grid, *variable.dims), values, variable.attrs)

    def is_shared(key: str) -> bool:
        return len({repr(part.attrs.get(key)) for part in present}) == 1

    shared = {key: value for key, value in first.attrs.items() if is_shared(key)}
    coordinates = {str(name): along_grid(name) for name in first.coords} | dict(grid)
    return xr.Dataset({name: along_grid(name) for name in first.data_vars}, coordinates, shared)


def _claims(parts: Parts, grid: Grid, failed: list[bool]) -> xr.Dataset:
    """Claims differ between points where they name a parameter, so this takes them all."""
    present = {i: _distinct(part) for i, part in enumerate(parts) if part is not None}
    every = dict.fromkeys(name for part in present.values() for name in part.claim.values.tolist())
    statements = np.array([*every], str)
    n_repeats = max(part.sizes["repeat"] for part in present.values())
    aligned: Parts = [None] * len(parts)
    for i, part in present.items():
        blanks = {name: "" for name, values in part.items() if values.dtype.kind in "UO"}
        part = part.reindex(claim=statements, fill_value=blanks | {"verdict": "not made"})
        aligned[i] = part.pad(repeat=(0, n_repeats - part.sizes["repeat"]))
    joined = _joined(aligned, grid)
    is_failed = xr.DataArray(np.reshape(failed, [*map(len, grid.values())]), dims=list(grid))
    return joined.assign(verdict=joined.verdict.where(~is_failed, "not run"))


def _distinct(found: xr.Dataset) -> xr.Dataset:
    """A statement that is made twice gets a number."""
    numbers = found.claim.to_series().groupby(level=0).cumcount() + 1
    names = [statement if n == 1 else f"{statement} ({n})" for statement, n in numbers.items()]
    return found.assign_coords(claim=np.array(names, str))


def _attributes(
    sweep: Sweep, found: list[xr.DataTree], problems: Mapping[str, str]
) -> dict[str, Any]:
    parameters = json.loads(found[0].attrs["parameters"]) | {"result_name": sweep.stem.name}
    parameters = {name: value for name, value in parameters.items() if name not in sweep.grid}
    run_time = round(sum(tree.attrs["run_time"] for tree in found), 1)
    attributes = results.provenance(parameters, "", run_time)
    # A worker's clock may be ahead, and no point must seem to be newer than the merge.
    attributes["created"] = max(attributes["created"], *(tree.attrs["created"] for tree in found))
    for key in ("device", "data_hash", "model_hash"):
        attributes[key] = ", ".join(dict.fromkeys(str(tree.attrs.get(key)) for tree in found))
    if "notebook" in found[0].attrs:
        attributes["notebook"] = found[0].attrs["notebook"]
    notes = dict.fromkeys(n for tree in found for n in json.loads(tree.attrs.get("notes", "[]")))
    lists = {"grid": sweep.grid, "points": [job.name for job in sweep.jobs], "failed": problems}
    lists["notes"] = [*notes]
    return attributes | {key: json.dumps(value) for key, value in lists.items()}
