"""The parameters that every notebook has, and their values as they stand in a kernel."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError
from torch import nn

from analysis import catalogue, checks, training
from analysis.models import factories
from analysis.notebook import kinds

AtLeastZero: Any = kinds.whole(0)
AtLeastTwo: Any = kinds.whole(2)
Optimizer: Any = kinds.choice(training.OPTIMIZERS)
Names: Any = kinds.many(kinds.Text)
Columns: Any = kinds.optional(kinds.many(kinds.Text, spaces=False))
Missing: Any = kinds.choice(["refuse", "impute"])
Task: Any = kinds.optional(kinds.choice(["classes", "regression"]))
OptionalSource: Any = kinds.optional(kinds.Source)

_PLAIN = (str, int, float, list, tuple, dict, type(None))
_OF_JUPYTER = ("In", "Out", "PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH")
# Of a parameters cell that lists every parameter, these need not be in view.
RARE = {"device", "labels", "image_size", "text_length", "tokenizer", "weights", "at"}
RARE |= {"task", "series", "missing", "drop", "input_scale"}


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
    """What a notebook's cells tell of its parameters and its experiments.

    They may be the kernel's own, or only stand in for those. If they are complete, the kernel runs
    no others, as under papermill.
    """

    def __init__(
        self, cells: list[catalogue.Cell], *, is_own: bool = True, is_complete: bool = False
    ) -> None:
        main = "\n".join(catalogue.tagged(cells, "parameters"))
        others = [cell for cell in cells if "parameters" not in cell["metadata"]["tags"]]
        self.is_own, self.is_complete = is_own, is_complete
        self.listed = [*dict.fromkeys(catalogue.assigned(main))]
        self.meanings = {name: text for name, (_, text) in catalogue.assignments(main).items()}
        self.defined = {name for cell in others for name in catalogue.bound(cell["source"])}
        self.experiments = catalogue.experiments(cells)

    def strays(self, namespace: Mapping[str, object], parameters: Collection[str]) -> list[str]:
        """The variables that are meant as parameters, and are none."""

        def is_stray(name: str, is_plain: bool) -> bool:
            if name in self.listed:
                return is_plain or bool(get_close_matches(name, parameters, 1, 0.8))
            if not is_plain or name in self.defined or name in _OF_JUPYTER:
                return False
            return self.is_complete or bool(get_close_matches(name, parameters, 1, 0.8))

        others = (name for name in namespace if name not in parameters and name[0] != "_")
        return [name for name in others if is_stray(name, isinstance(namespace[name], _PLAIN))]


def running_cells() -> Cells:
    """Those of this kernel's notebook as last saved, if papermill or Jupyter names its file."""
    of_papermill = _given_to_papermill()
    path = Path(of_papermill or os.environ.get("JPY_SESSION_NAME", ""))
    with suppress(OSError, ValueError):
        return cells_of(path.absolute(), path.stat().st_mtime_ns, is_complete=bool(of_papermill))
    return Cells([], is_own=False)


@lru_cache(maxsize=8)
def cells_of(notebook: Path, modified: int = 0, **about: bool) -> Cells:
    return Cells(catalogue.cells(notebook), **about)


@cache
def _given_to_papermill() -> str | None:
    with suppress(psutil.Error, AttributeError):  # A container's first process has no parent.
        command = psutil.Process().parent().cmdline()
        if any(Path(word).stem == "papermill" for word in command[:3]):
            return next((word for word in command if word.endswith(".ipynb")), None)
    return None


def with_named_models(
    values: Mapping[str, Any], takes_models: Collection[str], namespace: Mapping[str, Any]
) -> dict[str, Any]:
    """The values, with "notebook:Net" in the place of `Net`. `factories.find` then knows it."""
    others = {k: v for k, v in namespace.items() if k not in values and not k.startswith("_")}
    found: dict[str, Any] = {}

    def name_of(parameter: str, model: Any) -> Any:
        if isinstance(model, nn.Module):
            raise ParameterError(
                f"{parameter} must build a new network each time, so give the class or a function "
                f"without calling it: {parameter} = {type(model).__name__}."
            )
        if isinstance(model, list | tuple):
            return [name_of(parameter, each) for each in model]
        if isinstance(model, str):
            found.update(_mentioned(model, namespace))
        if not callable(model):
            return model
        model = _latest(model, others)
        name = factories.IN_NOTEBOOK[0] + _label(model, others, parameter)
        if found.setdefault(name, model) is not model:
            raise ParameterError(f"Two models are called {name}. Assign each to its own variable.")
        return name

    result = {k: name_of(k, v) if k in takes_models else v for k, v in values.items()}
    factories.in_notebook.update(found)
    return result


def _mentioned(text: str, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The models of the notebook that a control or `-p` names, alone or in a list."""
    found = {}
    for name in (word.strip(" []'\"") for word in text.split(",")):
        variable = name.partition(":")[2]
        if name.startswith(factories.IN_NOTEBOOK) and variable in namespace:
            found[name] = namespace[variable]
        elif name.startswith(factories.IN_NOTEBOOK) and name not in factories.in_notebook:
            known = [k for k, v in namespace.items() if callable(v) and not k.startswith("_")]
            raise ParameterError(f"{checks.unknown('model', variable, known)} Run its cell first.")
    return found


def _latest(model: Any, variables: Mapping[str, Any]) -> Any:
    """After its cell is edited and run, `model = Net` means the new class."""
    if isinstance(model, partial) and (latest := _latest(model.func, variables)) is not model.func:
        return partial(latest, *model.args, **model.keywords)
    other = variables.get(getattr(model, "__qualname__", ""))
    is_namesake = all(
        getattr(other, name, None) == getattr(model, name, "")
        for name in ("__module__", "__qualname__")
    )
    return other if is_namesake else model


def _label(model: Any, variables: Mapping[str, Any], parameter: str) -> str:
    own = getattr(model, "__name__", "")
    if holders := [name for name, value in variables.items() if value is model]:
        return own if own in holders else holders[0]
    if isinstance(model, partial):
        given = [*map(str, model.args), *(f"{k}={v}" for k, v in model.keywords.items())]
        return f"{_label(model.func, variables, parameter)}({' '.join(given)})"
    return own if own.isidentifier() else parameter
