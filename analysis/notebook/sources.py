"""The files that a run depends on, and the hashes that go into its result."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from analysis import fingerprints, models
from analysis.data import Data, Split
from analysis.models import factories

_PACKAGE = Path(__file__).resolve().parents[1]


def of_inputs(parameters: Mapping[str, Any]) -> dict[str, str | None]:
    """The hash of each path that a parameter names, such as the dataset and the weights."""
    given = [v for name, v in parameters.items() if name not in ("output_dir", "result_name")]
    words = [w for value in given for w in (value if isinstance(value, list) else [value])]
    paths = [
        word.rpartition(":")[0] if ".py:" in word else word
        for word in words
        if isinstance(word, str)
    ]
    # As written, so that in another working folder the same words mean another file.
    return hashed(p for p in paths if os.path.exists(os.path.expanduser(p)))  # noqa: PTH110, PTH111


def of_code(model: str, classes: Iterable[type]) -> dict[str, str | None]:
    """Of your own imported modules, and of those that define the model and its layers."""
    files = [*_own_modules()]
    if models.is_own(model):
        modules = map(inspect.getmodule, [factories.find(model), *classes])
        files += [Path(m.__file__).resolve() for m in modules if m and m.__file__]
    here = Path.cwd().resolve()
    return hashed(
        str(file.relative_to(here) if file.is_relative_to(here) else file)
        for file in files
        if not file.is_relative_to(_PACKAGE)
    )


def data_hash(data: Data) -> str | None:
    """Of the examples as loaded, whatever file they came from. Of its folder, for a stream."""
    if not isinstance(data.train, Split):
        return fingerprints.of_path(data.name)
    return fingerprints.of_tensors([data.train.x, data.train.y, data.test.x, data.test.y])


def model_hash(model: str, code: Mapping[str, str | None]) -> str | None:
    if models.is_own(model):
        return fingerprints.of_values(*sorted(map(str, code.values())))
    return fingerprints.of_path(_PACKAGE / "models")


def _own_modules() -> Iterator[Path]:
    installed = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "platstdlib"))
    for module in list(sys.modules.values()):
        file = inspect.getattr_static(module, "__file__", None)
        is_source = isinstance(file, str) and file.endswith(".py") and "-packages" not in file
        if is_source and not str(file).startswith(installed) and Path(str(file)).is_file():
            yield Path(str(file)).resolve()


def hashed(paths: Iterable[str]) -> dict[str, str | None]:
    return {path: fingerprints.of_path(path) for path in sorted({*paths})}
