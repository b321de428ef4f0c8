"""Join results, and save and load them as netCDF; docs/results.md describes the format."""

import json
import os
import platform
from collections.abc import Callable, Hashable, Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from analysis import files

FORMAT_VERSION = 1

# Bookkeeping attributes, which `load` takes off again.
_CONTAINER = "analysis_container"
_STAMPED = "analysis_added_version"
_AS_JSON = "analysis_json_attributes"

_DISTRIBUTIONS = ("inductive-bias-lab", "torch", "numpy", "xarray")
_Attributes = dict[Hashable, Any]


def save(result: xr.Dataset | xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a result. If writing fails, a file already at `path` stays as it was."""
    contents = _as_netcdf(result)
    with files.replacing(Path(path).expanduser()) as temporary:
        temporary.write_bytes(contents)


def update(result: xr.DataTree, path: Path, note: files.Note | None = None) -> Path | None:
    """Save it. A file there that held anything else is kept, and the copy returned."""
    copy = files.keep(path) if files.is_untouched(path) and _holds_more(path, result) else None
    return files.write(path, _as_netcdf(result), note) or copy


def _holds_more(path: Path, result: xr.DataTree) -> bool:
    new, old = _groups(result), _groups(load(path))
    old.pop("claims", None)  # They follow from the other groups.
    try:
        return not all(new[name].reindex_like(group).equals(group) for name, group in old.items())
    except (KeyError, ValueError, TypeError):  # A group is gone, or has other sizes or labels.
        return True


def _as_netcdf(result: xr.Dataset | xr.DataTree) -> bytes:
    if not isinstance(result, xr.Dataset | xr.DataTree):
        raise TypeError(
            f"save takes an xarray Dataset or DataTree, not a {type(result).__name__}. "
            "For a DataArray, call its to_dataset(name=...)."
        )
    groups = _groups(result) if isinstance(result, xr.DataTree) else {".": result}
    groups = {name: _converted(group, _encoded) for name, group in groups.items()}
    for group in groups.values():
        for variable in group.variables.values():
            if variable.size > 1000 and variable.dtype.kind in "biuf":
                variable.encoding = {"zlib": True, "complevel": 1}
    root = groups["."].attrs
    root[_CONTAINER] = "DataTree" if isinstance(result, xr.DataTree) else "Dataset"
    if "format_version" not in root:
        root |= {"format_version": FORMAT_VERSION, _STAMPED: 1}
    # In memory first: once one of HDF5's own writes has failed, its next call kills the process.
    return bytes(xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf"))


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result into memory: the Dataset or DataTree that was saved."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no result file at {path}. Check the path.")
    try:
        # DataTree.load leaves a variable in the file if a group has the same name.
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            groups = {name: group.load() for name, group in _groups(tree).items()}
    except (OSError, KeyError, RuntimeError, TypeError) as error:  # By where the damage lies.
        raise ValueError(
            f"{path} is not a whole netCDF-4 file ({error}). Give a file written by analysis.save."
        ) from error
    root = groups["."].attrs
    version = root.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int | np.integer) or version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this package reads up to {FORMAT_VERSION}. "
            "Upgrade inductive-bias-lab."
        )
    container = root.pop(_CONTAINER, "DataTree" if len(groups) > 1 else "Dataset")
    if root.pop(_STAMPED, 0):
        del root["format_version"]
    groups = {name: _converted(group, _decoded) for name, group in groups.items()}
    return xr.DataTree.from_dict(groups) if container == "DataTree" else groups["."]


def provenance(parameters: Mapping[str, Any], device: str, run_time: float) -> dict[str, Any]:
    """The root attributes of a notebook's result. `run_time` is in seconds."""
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        versions[name] = next((d.version for d in metadata.distributions(name=name)), "unknown")
    return {
        "format_version": FORMAT_VERSION,
        "parameters": json.dumps(parameters),
        "versions": json.dumps(versions),
        "device": device,
        "run_time": run_time,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def stack(dimension: str, results: Mapping[Any, Mapping[Any, Any]]) -> xr.Dataset:
    """Join results, each a Dataset or a mapping of numbers and DataArrays, along a new dimension.

    What some results lack is filled with NaN, and settings that differ are dropped.
    """
    datasets = [r if isinstance(r, xr.Dataset) else xr.Dataset(r) for r in results.values()]
    known = {name: dataset.variables[name] for dataset in datasets for name in dataset.xindexes}
    for i, dataset in enumerate(datasets):
        if absent := known.keys() - dataset.variables.keys() - dataset.sizes.keys():
            datasets[i] = dataset.assign_coords({name: known[name] for name in absent})
    joined = xr.concat(
        datasets,
        dimension,
        data_vars="all",
        coords="different",
        compat="equals",
        join="outer",
        combine_attrs="drop_conflicts",
    )
    return joined.assign_coords({dimension: list(results)})


def _groups(tree: xr.DataTree) -> dict[str, xr.Dataset]:
    return {name: node.to_dataset(inherit=node is tree) for name, node in tree.subtree_with_keys}


def _converted(group: xr.Dataset, convert: Callable[[_Attributes], _Attributes]) -> xr.Dataset:
    """A copy with all attributes converted, and without encodings, as a stale one cuts text."""
    group = group.drop_encoding()
    group.attrs = convert(group.attrs)
    for variable in group.variables.values():
        variable.attrs = convert(variable.attrs)
    return group


def _encoded(attributes: _Attributes) -> _Attributes:
    """netCDF drops or alters booleans, None, lists and mappings, so these go in as JSON."""
    encoded, as_json = dict(attributes), []
    for name, value in attributes.items():
        if isinstance(value, str | os.PathLike):
            encoded[name] = str(value)
        elif value is None or isinstance(value, bool | np.bool_ | list | tuple | dict):
            encoded[name] = json.dumps(value, default=_plain)
            as_json.append(name)
    return encoded | {_AS_JSON: json.dumps(as_json)} if as_json else encoded


def _decoded(attributes: _Attributes) -> _Attributes:
    decoded = {k: v.item() if isinstance(v, np.generic) else v for k, v in attributes.items()}
    for name in json.loads(decoded.pop(_AS_JSON, "[]")):
        decoded[name] = json.loads(decoded[name])
    return decoded


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"An attribute holds a {type(value).__name__}. Turn it into text or numbers.")
