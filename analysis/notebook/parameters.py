"""The parameters that every notebook has, and the data and models that their values name."""

import json
import os
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import nn

from analysis import checks, data, files, models, training
from analysis.cache import keys, watching
from analysis.cache.code import Reach
from analysis.cache.steps import FILE, Reader, Shared
from analysis.cache.store import Record, Store
from analysis.data import Data, Split
from analysis.models import factories, published
from analysis.notebook import kinds
from analysis.runtime import resolve_device

AtLeastZero: Any = kinds.whole(0)
AtLeastTwo: Any = kinds.whole(2)
Optimizer: Any = kinds.choice(training.OPTIMIZERS)
Names: Any = kinds.many(kinds.Text)
Columns: Any = kinds.optional(kinds.many(kinds.Text, spaces=False))
Missing: Any = kinds.choice(["refuse", "impute"])
Task: Any = kinds.optional(kinds.choice(["classes", "regression"]))
OptionalSource: Any = kinds.optional(kinds.Source)

# Of a parameters cell that lists every parameter, these need not be in view.
RARE = {"device", "labels", "image_size", "text_length", "tokenizer", "weights", "at"}
RARE |= {"task", "series", "missing", "drop", "input_scale"}

layer_classes: dict[str, set[type]] = {}  # Of each model of your own that has been checked.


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


class Sources(Reader):
    """The part of `p` that loads the data, and that watches the files and models that values name.

    `watched` says which parameters may name a "file" or a "model". `takes` is as for `begin`.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        store: Store,
        watched: Mapping[str, str],
        takes: Collection[str],
    ) -> None:
        super().__init__({**values, "device": str(resolve_device(values["device"]))}, store)
        vars(self).update(_watched=watched, _takes=sorted(takes))

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in self._watched:
            self.notice(_listed(value))
        return value

    def notice(self, values: Iterable[Any]) -> None:
        words = {value for value in values if isinstance(value, str)}
        for name, kind in self._watched.items() if words else ():
            for word in words.intersection(_listed(self.peek(name))):
                if kind == "model":
                    self.watch_model(word)
                elif os.path.exists(os.path.expanduser(word)):  # noqa: PTH110, PTH111
                    self.watch(word)

    def conclude(self) -> None:
        """Work that depends on your code depends on the files that this has read meanwhile."""
        reads = self.record.reads
        if not any(n.endswith(".py") or n.startswith(factories.IN_NOTEBOOK) for n in reads):
            return
        for file in watching.files_behind(()):
            self.watch(file)
            # Python may hold an earlier text of it than the one that was hashed for the key.
            held = watching.as_read.get(str(Path(file).absolute()), files.digest(file))
            is_listing = Path(file).name == files.NAMES  # The run may add to that folder.
            if not is_listing and not held == files.digest(file) == self.peek(FILE + file):
                raise ValueError(f"{file} changed during the run. Run it again.")

    def peek(self, name: str) -> Any:
        """A model from a cell has no file. It is read like a parameter, whose value is its code."""
        if name.startswith(factories.IN_NOTEBOOK):
            if name not in self._hashes:
                reach = Reach(factories.in_notebook.get(name))
                self._hashes[name] = reach.hash
                watching.include(watching.modules_of(reach.imports))
            return self._hashes[name]
        return super().peek(name)

    def watch_model(self, name: str) -> None:
        if name.startswith(factories.IN_NOTEBOOK):
            self.absorb(Record(reads={name: self.peek(name)}))
        for file in _files_of(name) if models.is_own(name) else ():
            self.watch(file)

    @cached_property
    def loaded(self) -> Data:
        return _loaded(self, self._takes)

    def load_alike(self, path: str) -> Data:
        """Another dataset, read in the terms of `dataset`."""
        return _loaded_alike(self, path)

    def hashes(self) -> dict[str, str | None]:
        """Of the examples as loaded, whatever file they came from, and of the model's source."""
        code = [str(Path(models.__file__).parent)]
        code = _files_of(self.model) if models.is_own(self.model) else code
        digests = sorted(str(files.digest(file)) for file in code)
        digests += [self.peek(self.model)] if self.model.startswith(factories.IN_NOTEBOOK) else []
        return {"data_hash": _data_hash(self), "model_hash": keys.of_values(*digests)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _files_of(model: str) -> list[str]:
    if model == published.EXAMPLE or published.library_of(model) in ("timm", "hf"):
        return [str(folder)] if (folder := published.folder_of(model)) else []
    return watching.files_behind((factories.find(model), *layer_classes.get(model, ())))


def _read(p: Sources, path: str, like: Data | None) -> Data:
    options = p.pick("task", "series", "missing", "drop", "image_size", "text_length")
    streams = "streamed images" in p._takes
    options |= {"stream": streams, "tokens": p.tokenizer or None, "like": like}
    if "published models" in p._takes:
        own = published.find(p.model, p.weights)
        options |= published.reading_options(own, p.tokenizer, p.text_length)
    found = data.load(path, label=p.labels, **options)
    if Path(path).expanduser().exists():
        p.watch(path)
    for file in found.also_read:
        p.watch(file)
    return found


@Shared
def _loaded(p: Sources, takes: list[str]) -> Data:
    # Its summary has them all, and they need not stand under every figure.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found = _read(p, p.dataset, None)
    traits: dict[str, Any] = {"texts": found.vocabulary, "real targets": found.targets}
    traits["several labels"] = found.train.y.ndim > 1 and not found.targets
    if refused := [trait for trait, present in traits.items() if present and trait not in takes]:
        raise ValueError(
            f"{found.name} has {' with '.join(refused)}, which this notebook cannot use. "
            "Give it images or a table with one label."
        )
    return found


@Shared
def _loaded_alike(p: Sources, path: str) -> Data:
    return _read(p, path, p.loaded)


@Shared
def _data_hash(p: Sources) -> str | None:
    train, test = p.loaded.train, p.loaded.test
    if not isinstance(train, Split):
        return files.digest(p.loaded.name)
    return keys.of_tensors([train.x, train.y, test.x, test.y])
