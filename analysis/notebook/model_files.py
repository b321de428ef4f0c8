"""The files behind your own model, which a live kernel must notice changing."""

import inspect
import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib import invalidate_caches
from pathlib import Path

import psutil

from analysis import catalogue, files
from analysis.cache.code import is_own
from analysis.cache.watching import as_read
from analysis.models import factories, published

_PACKAGE = Path(__file__).resolve().parents[1]

_layer_classes: dict[str, set[type]] = {}


def note_layers(model: str, classes: Iterable[type]) -> None:
    _layer_classes[model] = {*classes}
    _files.cache_clear()


def is_factory(model: str) -> bool:
    """The others are the names and folders of models that come trained."""
    return model != published.EXAMPLE and published.library_of(model) not in ("timm", "hf")


def of_model(model: str) -> list[str]:
    """Those that define it and its layers, all your own imported modules, and what they read."""
    if not is_factory(model):
        return [str(folder)] if (folder := published.folder_of(model)) else []
    _adopt_imported(len(sys.modules))
    return _files(model, factories.find(model), len(as_read), Path.cwd().resolve())


def read_so_far() -> list[str]:
    return _relative(map(Path, as_read), Path.cwd().resolve())


def forget_edited() -> None:
    """Python would go on running a module as it was imported. Have it imported again."""
    if any(files.digest(file) != digest for file, digest in as_read.items()):
        _forget()


def _forget() -> None:
    for name in _own_modules():
        del sys.modules[name]
    factories.forget()
    invalidate_caches()
    as_read.clear()
    _adopt_imported.cache_clear()
    _files.cache_clear()


@lru_cache(maxsize=1)
def _adopt_imported(n_modules: int) -> None:
    """A module that a cell imported is as on disk, unless that has changed while Python ran."""
    unseen = [file for file in _own_modules().values() if str(file) not in as_read]
    started = psutil.Process().create_time()
    if any(file.exists() and file.stat().st_mtime > started for file in unseen):
        _forget()
    else:
        as_read.update({str(file): files.digest(file) for file in unseen})


@lru_cache(maxsize=64)
def _files(model: str, factory: object, n_read: int, here: Path) -> list[str]:
    modules = map(inspect.getmodule, [factory, *_layer_classes.get(model, ())])
    defining = [file for module in modules if (file := getattr(module, "__file__", None))]
    return _relative(map(Path, [*defining, *as_read]), here)


def _relative(paths: Iterable[Path], here: Path) -> list[str]:
    """So that in another working folder the same words mean another file."""
    outside = {file for file in paths if not file.is_relative_to(_PACKAGE)}
    return sorted(str(f.relative_to(here) if f.is_relative_to(here) else f) for f in outside)


def _own_modules() -> dict[str, Path]:
    places = {n: inspect.getattr_static(m, "__file__", None) for n, m in [*sys.modules.items()]}
    return {
        name: Path(str(file))
        for name, file in places.items()
        if is_own(file) and str(file).endswith(".py") and Path(str(file)).is_absolute()
        if name not in ("__main__", "__mp_main__") and not catalogue.is_replication(name)
    }
