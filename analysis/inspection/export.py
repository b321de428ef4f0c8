"""The examples that deserve a look, as a table for a spreadsheet."""

import os
from pathlib import Path

import pandas as pd
import xarray as xr

from analysis import files

_COLUMNS = ["reason", "split", "example", "source", "label", "likely", "suspicion", "predicted"]
_COLUMNS += ["twin", "twin_source"]


def suspects(found: xr.DataTree) -> pd.DataFrame:
    """An inspection's suspect labels, copies and weak groups, with their files or rows.

    A label is listed if the votes favour another, and the most suspect come first. Of a regression,
    the 500 most suspect targets of each split are listed.
    """
    tables = {name: _by_example(found[name]) for name in ("labels", "groups") if name in found}
    parts = []
    for name, table in tables.items():
        if name == "labels" or "labels" not in found or found["labels"].split == "train":
            doubted = table[table.label != table.likely].sort_values("suspicion", ascending=False)
            is_ranked_only = found[name].score_name == "r2"
            parts.append(doubted[: 500 if is_ranked_only else None].assign(reason="suspect label"))
    if "duplicates" in found:
        parts.append(_by_example(found["duplicates"]).query("is_copy").assign(reason="duplicate"))
    for i, member in enumerate(found["groups"].member.values if "groups" in found else ()):
        if found["groups"].is_weak[i]:
            parts.append(tables["groups"][member].assign(reason=f"weak group {i + 1}"))
    whole = pd.concat([pd.DataFrame(columns=_COLUMNS), *(part.astype(object) for part in parts)])
    return whole[_COLUMNS].reset_index(drop=True)


def write_suspects(found: xr.DataTree, path: str | os.PathLike[str]) -> Path:
    """Save the `suspects` as CSV. If you have edited the file that is there, a copy is kept."""
    files.write(path := Path(path).expanduser(), files.as_csv(suspects(found)))
    return path


def _by_example(reading: xr.DataTree | xr.DataArray) -> pd.DataFrame:
    own = reading.to_dataset()
    names = [name for name, values in own.items() if values.dims == ("example",)]
    table = own[names].to_dataframe()
    return table.reset_index().assign(split=own.attrs.get("split", "test"))
