"""Which files your model's code imports, opens or looks for, so that an edit of one is noticed."""

import builtins
import dis
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any
from unittest.mock import patch

import psutil
import torch

from analysis import files

# What these modules look at is Python's own business.
_MACHINERY = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "linecache")
_PATH = str | bytes | os.PathLike
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_PACKAGE = Path(files.__file__).parent
_INSTALLED = _PACKAGE.resolve(), Path(os.__file__).resolve().parent
_STARTED = psutil.Process().create_time()
_UNKNOWN = "unknown"

generation = 0  # How often an edit has been met.
as_read: dict[str, str | None] = {}  # Each file's hash when first read; None if it was absent.
_is_input: ContextVar[dict[Path, bool] | None] = ContextVar("is_input", default=None)


@lru_cache(maxsize=4096)
def is_own(file: str | None) -> bool:
    """Whether this file is yours, and so may change while Python and its packages do not."""
    if not file or "-packages" in file or file.startswith("<frozen"):
        return False
    # Path.resolve would call os.stat, to which `noted` listens.
    return not any(map(Path(os.path.realpath(file)).is_relative_to, _INSTALLED))


def files_behind(things: tuple[object, ...]) -> list[str]:
    """The files that define these functions and classes, and all that your models have read."""
    return _files_behind(things, Path.cwd().resolve(), generation, len(as_read), len(sys.modules))


@lru_cache(maxsize=64)
def _files_behind(things: tuple[object, ...], here: Path, *state: int) -> list[str]:
    include(modules := [*map(inspect.getmodule, things)])
    if _UNKNOWN in as_read.values():
        refresh()
    defining = filter(None, (getattr(module, "__file__", None) for module in modules))
    paths = {path for path in map(Path, [*defining, *as_read]) if _PACKAGE not in path.parents}
    # Relative, so that in another working folder the same words mean another file.
    return sorted((p.relative_to(here) if here in p.parents else p).as_posix() for p in paths)


def include(modules: Iterable[ModuleType | None]) -> None:
    """Add those that are your own to `as_read`, and all of yours that they import."""
    for file in _with_imports(modules).values():
        if file not in as_read:
            # It was imported at some time since Python started, perhaps before its last edit.
            is_older = files.last_change(Path(file)) < _STARTED
            as_read[file] = files.digest(file) if is_older else _UNKNOWN


def refresh() -> None:
    """After an edit, Python would go on running the model's modules as they were. Reload them."""
    global generation
    if all(files.digest(file) == digest for file, digest in as_read.items()):
        return
    outdated = _with_imports(m for m in [*sys.modules.values()] if _file_of(m) in as_read)
    generation += 1
    as_read.clear()
    as_read.update(dict.fromkeys(outdated.values(), _UNKNOWN))
    digests = {file: files.digest(file) for file in as_read}
    importlib.invalidate_caches()
    _reload(outdated)
    as_read.update(digests)


def _reload(outdated: dict[ModuleType, str]) -> None:
    """Each when an import statement first meets it, as in a new process.

    No fixed order serves, since a package and its modules often import each other.
    """
    # A model's own file has no spec, and is run anew when it is asked for.
    waiting = {module.__spec__.name: module for module in outdated if module.__spec__}
    plain_import = builtins.__import__

    def reload(name: str) -> None:
        for each in accumulate(name.split("."), "{}.{}".format):  # Its packages come first.
            if each in waiting:
                importlib.reload(waiting.pop(each))

    def fresh_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        for each in _named(name, fromlist, level, (globals or {}).get("__package__")):
            reload(each)
        return plain_import(name, globals, locals, fromlist, level)

    for name, module in [*waiting.items()]:
        try:
            with noted(), patch.object(builtins, "__import__", fresh_import):
                reload(name)
        except (Exception, SystemExit) as error:
            file = outdated[module]
            raise ValueError(f"Importing {file} again fails with {error!r}. Fix that.") from error


def _with_imports(modules: Iterable[ModuleType | None]) -> dict[ModuleType, str]:
    """Your own, with their packages and all that their import statements name; and their files."""
    found, waiting = {}, [*modules]
    while waiting:
        file = _file_of(module := waiting.pop())
        if module and is_own(file) and module not in found and Path(file).is_file():
            found[module] = file
            waiting += modules_of([module.__name__, *_imported_by(module)])
    return found


def modules_of(names: Iterable[str]) -> list[ModuleType | None]:
    """The modules that have these full names, and those that hold them."""
    return [sys.modules.get(each) for name in names for each in (name, name.rpartition(".")[0])]


def _file_of(module: object) -> str:
    """Empty for a script or a notebook, and for a replication, which is never reloaded."""
    about = vars(module) if isinstance(module, ModuleType) else {}
    is_fixed = about.get("__name__", "").startswith(("__main__", "__mp_main__", "replications."))
    file = str(about.get("__file__"))
    return file if file.endswith(".py") and not is_fixed else ""


def _imported_by(module: ModuleType) -> list[str]:
    try:
        code = compile(Path(_file_of(module)).read_bytes(), "", "exec")
    except SyntaxError:  # Importing it says what is wrong.
        return []
    return imported_in(code, module.__package__)


@lru_cache(maxsize=4096)
def imported_in(code: CodeType, package: str | None) -> list[str]:
    """All that its import statements name, of which some may be no modules."""
    every = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    steps, found = [step for step in every if step.opname != "EXTENDED_ARG"], []
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            found += _named(step.argval, names.argval, level.argval, package)
    return found


def _named(name: str, inner: Iterable[str] | None, level: int, package: str | None) -> list[str]:
    """In full, what one import statement names."""
    if level and not package:
        return []
    source = importlib.util.resolve_name("." * level + name, package)
    return [f"{source}.{each}" for each in inner] if inner else [source, source.partition(".")[0]]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@contextmanager
def noted() -> Iterator[None]:
    """Add the files that the block reads to `as_read`, unless it writes them, as it would a log."""
    if _is_input.get() is not None:
        yield
        return
    readers = _listen()
    token = _is_input.set(seen := dict[Path, bool]())
    try:
        with ExitStack() as stack:
            for owner, name in readers:
                stack.enter_context(patch.object(owner, name, _telling(getattr(owner, name))))
            yield
    finally:
        _is_input.reset(token)
        for path, is_input in seen.items():
            with suppress(OSError):  # Then the model could not read it either.
                if is_input and str(path) not in as_read and not path.is_dir():
                    as_read[str(path)] = files.digest(path)


@cache
def _listen() -> list[tuple[object, str]]:
    """Hear Python's audit events from now on. Returns the readers that raise none."""
    sys.addaudithook(_heard)
    readers: list[tuple[object, str]] = [(os, "stat")]
    readers += [(os.path, "exists"), (os.path, "isfile")]  # On Windows these do not call stat.
    readers.append((torch.UntypedStorage, "from_file"))  # For safetensors.
    with suppress(ImportError):
        import h5py

        readers.append((h5py.File, "__init__"))
    return readers


def _heard(event: str, arguments: tuple[Any, ...]) -> None:
    if (seen := _is_input.get()) is None:
        return
    if event == "open" and (path := _own_path(arguments[0])):
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            seen[path] = False
        elif path.suffix == ".pyc" and ".cpython-" in path.name:
            # Bytecode can pass for fresh after a quick edit. Without it, Python reads the source.
            raise FileNotFoundError(path)
        elif path.suffix == ".py" or not _is_machinery():
            seen.setdefault(path, True)
    elif event in ("os.listdir", "os.scandir") and (folder := _own_path(arguments[0] or ".")):
        _note(folder / files.NAMES)
    elif event == "sqlite3.connect":
        _note(arguments[0])


def _telling(reader: Callable[..., Any]) -> Callable[..., Any]:
    def told(*arguments: Any, **named: Any) -> Any:
        _note(next((given for given in arguments if isinstance(given, _PATH)), None))
        return reader(*arguments, **named)

    return told


def _note(given: object) -> None:
    seen = _is_input.get()
    if seen is not None and (path := _own_path(given)) and not _is_machinery():
        seen.setdefault(path, True)


def _own_path(given: object) -> Path | None:
    if not isinstance(given, _PATH):
        return None
    path = Path(os.fsdecode(given)).absolute()
    return path if is_own(str(path)) and not str(path).startswith(_SYSTEM) else None


def _is_machinery() -> bool:
    """Whether Python is searching for a module, or importing a library, within your code."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_own(frame.f_globals.get("__file__")):
        if frame.f_globals.get("__name__", "").startswith(_MACHINERY):
            return True
        frame = frame.f_back
    return False
