"""The parameters that every notebook has, and their values as they stand in a kernel."""

import ast
import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from analysis import catalogue, checks, training
from analysis.notebook import kinds

AtLeastZero: Any = kinds.whole(0)
AtLeastTwo: Any = kinds.whole(2)
Optimizer: Any = kinds.choice(training.OPTIMIZERS)
Names: Any = kinds.many(kinds.Text)
Columns: Any = kinds.optional(kinds.many(kinds.Text, spaces=False))
Missing: Any = kinds.choice(["refuse", "impute"])
Task: Any = kinds.optional(kinds.choice(["classes", "regression"]))
OptionalSource: Any = kinds.optional(kinds.Source)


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
    """What the kernel's history of cells tells of the parameters: help, and misspellings."""

    def __init__(self, namespace: Mapping[str, Any], declared: type[BaseModel]) -> None:
        self.names, self._namespace = [*declared.model_fields], namespace
        history = namespace.get("In", [])
        is_main = [
            not injected([cell]) and 2 * len({*_assigned(cell)} & {*self.names}) > len(self.names)
            for cell in history
        ]
        start = max((i for i, found in enumerate(is_main) if found), default=None)
        self.main = "" if start is None else history[start]
        self._later = history[start:]

    @property
    def help(self) -> dict[str, str]:
        """For each name, in the order of the parameters cell."""
        found = {name: meaning for name, (_, meaning) in catalogue.assignments(self.main).items()}
        return {name: found.get(name, "") for name in [*found, *self.names] if name in self.names}

    def require_known(self) -> None:
        given = [*_assigned(self.main), *injected(self._later)]
        if unknown := [name for name in given if name not in self.names and name[0] != "_"]:
            lines = (checks.unknown("parameter", name, self.names) for name in unknown)
            raise ParameterError("\n".join(lines))

    def suspects(self) -> list[str]:
        """A later cell may set a misspelt parameter, or just a variable, so this only remarks."""
        plain = (cell for cell in self._later if "(" not in cell)
        names = {name for cell in plain for name in _assigned(cell)} - {*self.names}
        return [
            f"{name} is no parameter, and changes nothing. Did you mean {close[0]}?"
            for name in sorted(names & self._namespace.keys())
            if (close := get_close_matches(name, self.names, 1, 0.8))
        ]


def injected(history: list[str]) -> list[str]:
    """The names in the last cell that papermill added."""
    cells = [cell for cell in history if cell.startswith("# Parameters\n")]
    return re.findall(r"^([\w.]+) = ", "".join(cells[-1:]), re.MULTILINE)


@lru_cache(maxsize=1024)
def _assigned(cell: str) -> list[str]:
    try:
        statements = [s for s in ast.parse(cell).body if isinstance(s, ast.Assign | ast.AnnAssign)]
    except SyntaxError:
        return []
    names = (node for s in statements for node in ast.walk(s) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]
