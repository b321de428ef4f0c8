"""The parameters that every notebook has, and their values as they stand in a kernel."""

import json
import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError

from analysis import catalogue, checks, training
from analysis.catalogue import assigned
from analysis.notebook import kinds

AtLeastZero: Any = kinds.whole(0)
AtLeastTwo: Any = kinds.whole(2)
Optimizer: Any = kinds.choice(training.OPTIMIZERS)
Names: Any = kinds.many(kinds.Text)
Columns: Any = kinds.optional(kinds.many(kinds.Text, spaces=False))
Missing: Any = kinds.choice(["refuse", "impute"])
Task: Any = kinds.optional(kinds.choice(["classes", "regression"]))
OptionalSource: Any = kinds.optional(kinds.Source)

ADOPTED = "__adopted__"  # By name, a value from a panel and how many cells had run by then.
# Of a parameters cell that lists every parameter, these need not be in view.
_RARE = {"device", "labels", "image_size", "text_length", "tokenizer", "weights", "at"}
_RARE |= {"task", "series", "missing", "drop", "input_scale"}


class ParameterError(ValueError):
    def _render_traceback_(self) -> list[str]:
        """The message says it all, so Jupyter shows nothing else."""
        return str(self).splitlines()


class Basic(BaseModel):
    """Those of a notebook that trains nothing."""

    seed: AtLeastZero
    device: kinds.Text
    experiments: Names
    dataset: kinds.Source
    labels: Columns
    task: Task = None
    series: kinds.Series = False
    missing: Missing = "refuse"
    drop: Columns = None
    image_size: kinds.ImageSize
    text_length: kinds.Whole
    tokenizer: OptionalSource
    model: kinds.Model
    weights: OptionalSource
    input_scale: kinds.InputScale = "auto"
    output_dir: kinds.Folder
    result_name: kinds.FileName


class Common(Basic):
    """A notebook declares its other parameters in a subclass."""

    repeats: kinds.Whole
    optimizer: Optimizer
    lr: kinds.Positive
    steps: kinds.Whole
    batch_size: AtLeastTwo
    estimate: kinds.Flag


def checked(declared: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return declared.model_validate(dict(given)).model_dump(warnings=False)
    except ValidationError as error:
        raise ParameterError(kinds.problems(error)) from None


def spelt(value: Any) -> str:
    """As it would be typed, in a control or after -p."""
    if isinstance(value, list):
        return ",".join(f'"{v}"' if "," in str(v) else spelt(v) for v in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {spelt(value)}" for name, value in values.items())


@cache
def schemas(declared: type[BaseModel]) -> dict[str, dict[str, Any]]:
    return declared.model_json_schema()["properties"]


@cache
def watched(declared: type[BaseModel]) -> dict[str, str]:
    """Which parameters may name a "file" or a "model"."""
    found = {
        n: re.search(r'"watched": "(\w+)', json.dumps(s)) for n, s in schemas(declared).items()
    }
    return {name: match[1] for name, match in found.items() if match}


class Cells:
    """What the kernel's history of cells tells of the parameters: help, and misspellings.

    The parameters cell is the last that sets most of those `in_view`.
    """

    def __init__(
        self,
        namespace: Mapping[str, Any],
        declared: type[BaseModel],
        in_view: Collection[str],
        meanings: Mapping[str, str],
    ) -> None:
        self.names, self._namespace, self._meanings = [*declared.model_fields], namespace, meanings
        history = namespace.get("In", [])
        is_main = [
            not injected([cell]) and 2 * len({*assigned(cell)} & {*in_view}) > len(in_view)
            for cell in history
        ]
        start = max((i for i, found in enumerate(is_main) if found), default=None)
        self.main = "" if start is None else history[start]
        self._later = history[start:]
        self._history, self._start, self._in_view = history, start, in_view

    @property
    def in_view(self) -> list[str]:
        """The names of the parameters cell that a reader is likely to change."""
        listed = dict.fromkeys(assigned(self.main) or self._in_view)  # A name may be set twice.
        names = [name for name in listed if name in self.names]
        return [name for name in names if self._meanings or name not in _RARE]

    @property
    def help(self) -> dict[str, str]:
        """For each name. Those of the parameters cell come first, in its order."""
        found = {name: meaning for name, (_, meaning) in catalogue.assignments(self.main).items()}
        names = [name for name in [*found, *self.names] if name in self.names]
        return {name: found.get(name) or self._meanings.get(name, "") for name in names}

    def given(self) -> dict[str, Any]:
        """The values that the notebook sets.

        Running the parameters cell puts all others back to their defaults. So a line that is taken
        out of it stops counting, and so does a variable that only happens to have such a name.
        """
        names = [name for name in self.names if name in self._namespace]
        if self.main and self._meanings:
            set_since = set().union(*map(catalogue.bound, self._later))
            names = [name for name in names if name in set_since]
        return {name: self._namespace[name] for name in names} | self.adopted()

    def adopted(self) -> dict[str, Any]:
        """The values from a panel, each until a cell sets it or the parameters cell runs."""
        found = {}
        for name, (value, since) in self._namespace.get(ADOPTED, {}).items():
            is_reset = self._start is not None and self._start >= since
            if not (is_reset or any(name in catalogue.bound(c) for c in self._history[since:])):
                found[name] = value
        return found

    def about_adopted(self, names: Collection[str]) -> list[str]:
        """A sentence, if any of these is not as the notebook's cells have it."""
        values = {name: value for name, value in self.adopted().items() if name in names}
        if not values:
            return []
        return [
            f"A panel has set {listed(values)} for the whole notebook, in place of what the "
            "parameters cell says. Running that cell undoes this."
        ]

    def require_known(self) -> None:
        given = [*assigned(self.main), *injected(self._later)]
        if unknown := [name for name in given if name not in self.names and name[0] != "_"]:
            lines = (checks.unknown("parameter", name, self.names) for name in unknown)
            raise ParameterError("\n".join(lines))

    def suspects(self) -> list[str]:
        """A later cell may set a misspelt parameter, or just a variable, so this only remarks."""
        plain = (cell for cell in self._later if "(" not in cell)
        names = {name for cell in plain for name in assigned(cell)} - {*self.names}
        return [
            f"{name} is no parameter, and changes nothing. Did you mean {close[0]}?"
            for name in sorted(names & self._namespace.keys())
            if (close := get_close_matches(name, self.names, 1, 0.8))
        ]


def injected(history: list[str]) -> list[str]:
    """The names in the last cell that papermill added."""
    cells = [cell for cell in history if cell.startswith("# Parameters\n")]
    return re.findall(r"^([\w.]+) = ", "".join(cells[-1:]), re.MULTILINE)
