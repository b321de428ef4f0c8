"""Inside a batch run, keep finished parts of sweeps, and tell the terminal how far things are."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import fingerprints, journal, results

_WORTH_KEEPING = 1.0  # Seconds. A file costs about a twentieth of that.


def start(*inputs: Any) -> None:
    """Only a batch run resumes. In JupyterLab, cells are edited and run in any order."""
    root = os.environ.get("ANALYSIS_RESUME")
    journal.folder = Path(root, fingerprints.of_values(*inputs)[:24]) if root else None


def kept(compute: Callable[[], Any], *key: Any) -> Any:
    """What an interrupted run computed under this key, or else compute()."""
    if journal.folder is None:
        return compute()
    path = journal.folder / f"{fingerprints.of_values(*key)[:24]}.nc"
    if path.exists():
        return results.load(path)
    started, result = time.monotonic(), compute()
    if time.monotonic() - started > _WORTH_KEEPING:
        try:
            results.save(result if isinstance(result, xr.Dataset) else xr.Dataset(result), path)
        except (OSError, ValueError, TypeError) as error:
            warnings.warn(f"A finished point could not be kept: {error}", stacklevel=2)
    return result


def announce(kind: str, text: str) -> None:
    if path := os.environ.get("ANALYSIS_EVENTS"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"{kind} {' '.join(text.split())}\n")
