"""Which files your model's code imports, opens or looks for, so that an edit of one is noticed."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from analysis import files
from analysis.cache.code import is_own

# What these modules look at is Python's own business.
_MACHINERY = ("importlib._bootstrap", "importlib.metadata", "importlib_metadata", "linecache")
_PATH = str | bytes | os.PathLike
_SYSTEM = ("/proc/", "/sys/", "/dev/")

as_read: dict[str, str | None] = {}  # Each file's hash when first read; None if it was absent.
_is_input: ContextVar[dict[Path, bool] | None] = ContextVar("is_input", default=None)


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
    return path if is_own(f"{path}{os.sep}") and not str(path).startswith(_SYSTEM) else None


def _is_machinery() -> bool:
    """Whether Python is searching for a module, or importing a library, within your code."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_own(frame.f_globals.get("__file__")):
        if frame.f_globals.get("__name__", "").startswith(_MACHINERY):
            return True
        frame = frame.f_back
    return False
