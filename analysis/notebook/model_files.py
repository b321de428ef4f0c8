"""The source files behind your own model, which a live kernel must notice changing."""

import inspect
import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib import invalidate_caches
from pathlib import Path

from analysis import fingerprints
from analysis.models import factories, published
from analysis.resume.code import is_own

_PACKAGE = Path(__file__).resolve().parents[1]

_layer_classes: dict[str, set[type]] = {}
_as_imported: dict[str, str | None] = {}


def note_layers(model: str, classes: Iterable[type]) -> None:
    _layer_classes[model] = {*classes}
    _files.cache_clear()


def is_factory(model: str) -> bool:
    """The others are the names and folders of models that come trained."""
    return model != published.EXAMPLE and published.library_of(model) not in ("timm", "hf")


def of_model(model: str) -> list[str]:
    """Those that define it and its layers, and all your own imported modules."""
    if not is_factory(model):
        return [model] * Path(model).expanduser().is_dir()
    return _files(model, factories.find(model), len(sys.modules), Path.cwd().resolve())


def forget_edited() -> None:
    """Python would go on running a module as it was imported. Have it imported again."""
    edited = [file for file, digest in _as_imported.items() if fingerprints.of_path(file) != digest]
    if edited:
        for name, file in _own_modules().items():
            if str(file) in _as_imported:
                del sys.modules[name]
        factories.forget()
        invalidate_caches()
        _as_imported.clear()


@lru_cache(maxsize=64)
def _files(model: str, factory: object, n_modules: int, here: Path) -> list[str]:
    files = {*_own_modules().values()}
    for file in map(str, files):
        _as_imported.setdefault(file, fingerprints.of_path(file))
    modules = map(inspect.getmodule, [factory, *_layer_classes.get(model, ())])
    files |= {Path(x).resolve() for m in modules if (x := getattr(m, "__file__", None))}
    # Relative, so that in another working folder the same words mean another file.
    return sorted(
        str(file.relative_to(here) if file.is_relative_to(here) else file)
        for file in files
        if not file.is_relative_to(_PACKAGE)
    )


def _own_modules() -> dict[str, Path]:
    files = {n: inspect.getattr_static(m, "__file__", None) for n, m in [*sys.modules.items()]}
    return {
        name: Path(str(file)).resolve()
        for name, file in files.items()
        if is_own(file) and str(file).endswith(".py") and Path(str(file)).is_absolute()
        if name not in ("__main__", "__mp_main__")
    }
