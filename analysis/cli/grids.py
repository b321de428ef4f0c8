"""Turn a grid of parameters into checked jobs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from analysis import catalogue
from analysis.cache import keys
from analysis.cli.jobs import Job
from analysis.cli.plan import Draft, require_declared
from analysis.notebook import saving
from analysis.progress import progress

MOST_POINTS = 100_000


@dataclass(frozen=True)
class Sweep:
    """`jobs` run through `grid` in order, its last name fastest. `stem` is DIR/<notebook>."""

    stem: Path
    grid: dict[str, list[Any]]
    jobs: list[Job]


def read(options: Sequence[Sequence[str]]) -> dict[str, list[Any]]:
    """From each --grid: a name and its values, or a YAML file of such."""
    grid: dict[str, list[Any]] = {}
    for name, *values in options:
        if not values and not name.lower().endswith((".yaml", ".yml")):
            raise ValueError(
                f"--grid {name} has no values. Give some, or the path of a .yaml file."
            )
        given = {name: values} if values else catalogue.read_yaml(Path(name).expanduser())
        for key, listed in given.items():
            if key in grid:
                raise ValueError(f"{key} is in the grid twice. List all its values once.")
            grid[key] = listed if isinstance(listed, list) else [listed]
    if not grid or not all(grid.values()):
        raise ValueError("The grid needs a parameter, and each parameter one or more values.")
    if (size := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise ValueError(
            f"The grid has {size:,} points, over the limit of {MOST_POINTS:,}. Split it."
        )
    return grid


def plan(
    name: str,
    out: Path,
    preset: str | None,
    overrides: Mapping[str, Any],
    grid: Mapping[str, list[Any]],
    fresh: bool,
    elsewhere: bool = False,
) -> Sweep:
    draft = Draft(catalogue.find(name), preset, elsewhere=elsewhere)
    require_declared({**overrides, **grid}, [draft])
    if both := [key for key in grid if key in overrides]:
        raise ValueError(f"{both[0]} is given by -p and by --grid. Leave one out.")
    stem = out / draft.notebook.stem
    saving.require_place(Path(f"{stem}.nc"), is_sweep=True)
    jobs, labels = [], {key: [None] * len(values) for key, values in grid.items()}
    for places in progress([*product(*(range(len(v)) for v in grid.values()))], "checking"):
        point = {key: grid[key][place] for key, place in zip(grid, places, strict=True)}
        try:
            jobs.append(draft.checked(draft.job({**overrides, **point}, stem, _name(point)), fresh))
        except ValueError as error:
            raise ValueError(f"At {_spelt(point)[:200]}: {error}") from None
        for key, place in zip(grid, places, strict=True):
            labels[key][place] = jobs[-1].parameters[key]
    return Sweep(stem, {key: _coordinate(key, values) for key, values in labels.items()}, jobs)


def _spelt(point: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={value}" for key, value in point.items())


def _name(point: Mapping[str, Any]) -> str:
    """Safe as a file's name, and different for different points even where case is ignored."""
    safe = re.sub(r"[^a-z0-9_=,.+-]", "_", _spelt(point).lower())[:80]
    return safe if safe == _spelt(point) else f"{safe}-{keys.of_values(point)[:8]}"


def _coordinate(key: str, values: list[Any]) -> list[Any]:
    """Numbers stay numbers. Anything else, such as a list or None, is written out."""
    if not all(isinstance(value, Real) for value in values):
        values = [",".join(map(str, v)) if isinstance(v, list) else str(v) for v in values]
    if len({*values}) < len(values):
        raise ValueError(f"The grid has a value of {key} twice, in {values}. Leave one out.")
    return values
