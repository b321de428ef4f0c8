"""Where the shipped files lie, how to read a text, and how to write a file and lose none.

Whatever lands among the user's files goes through `write`, which notes its hash and what it was
made from. So a later run can tell our own file, which it may replace, from one that was edited or
never ours. These notes are also the one record of which files are up to date.
"""

import filecmp
import hashlib
import json
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

Note = dict[str, Any]  # What a file was made from, in values that JSON can hold.

NAMES = "*"  # As the last part of a path: the names in that folder, without their contents.
FAILED = ".failed.ipynb"  # How the name of a notebook ends that a run could not finish.

_READ_WHOLE = 2**30  # Bytes. The files of a larger folder are told apart by size and time alone.
_TICK = 2  # Seconds. On some file systems, two changes within it leave the same time stamp.
_EARLIER = "earlier"  # The folder, beside a file, that holds what stood in its place before.
_HIDDEN = ".resume"
_SYSTEM_FILES = {"__pycache__", "thumbs.db", "desktop.ini", "__macosx"}

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def read_text(path: Path) -> str:
    """By its byte-order mark, or else as UTF-8 or Windows-1252, with "\\n" for every line end."""
    from bs4.dammit import UnicodeDammit

    raw = path.read_bytes()
    if not raw.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it.")
    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if not text or "\0" in text:
        raise ValueError(f"{path} is not plain text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def digest(name: str | Path) -> str | None:
    """The hash of a file, or of a folder without its hidden files. None if nothing is there."""
    path = Path(name).expanduser()
    if path.name == NAMES:
        return _digest_of_list([entry.name for entry in entries(path.parent)])
    if path.is_file():
        is_settled = time.time() - last_change(path) > _TICK
        read = _digest_of_file if is_settled else _digest_of_file.__wrapped__
        return read(path.absolute(), path.stat().st_ino, _stamp(path))
    if not path.is_dir():
        return None
    stamps = {file: _stamp(file) for file in _files_under(path)}
    is_large = sum(size for size, *_ in stamps.values()) > _READ_WHOLE
    marks = stamps if is_large else {file: digest(file) for file in stamps}
    return _digest_of_list([(f.relative_to(path).as_posix(), mark) for f, mark in marks.items()])


def last_change(path: Path) -> float:
    """A copy can keep its mtime, and on Windows ctime is the time of creation."""
    facts = path.stat()
    return max(facts.st_mtime, facts.st_ctime)


def entries(folder: Path) -> list[Path]:
    """Without the hidden ones, and by name, since Windows would sort paths regardless of case."""
    found = (path for path in folder.glob("[!.]*") if path.name.lower() not in _SYSTEM_FILES)
    return sorted(found, key=lambda path: path.name)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A short name, since Windows allows a path 260 characters.
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        _move(temporary, path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk does not say which file it stopped.
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _move(source: Path, target: Path) -> None:
    """Windows replaces no file that is open, as it is for a moment to a reader or a virus scan."""
    for pause in (0.01, 0.1, 0.5, 2, 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    raise PermissionError(f"{target} cannot be replaced. If a program has it open, close that.")


def as_csv(table: "DataFrame") -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of pandas 2's types.
        found = table.replace(r"^(?![-+][\d.]+\Z)(\s*[-+=@])", r"'\1", regex=True)
        return found.replace("\r", " ", regex=True).to_csv(index=False, lineterminator="\n")


def write(path: Path, contents: str | bytes, note: Note | None = None) -> Path | None:
    """Write a file. One that is there and not as we left it is kept, and the copy returned."""
    contents = contents.encode() if isinstance(contents, str) else contents
    before = made_from(path)
    is_lost = path.is_file() and before is None and path.read_bytes() != contents
    copy = keep(path) if is_lost else None
    with replacing(path) as temporary:
        temporary.write_bytes(contents)
        # The note comes first and covers both versions, so a kill leaves no file unaccounted for.
        seals = [_sealed(temporary, note or {})]
        if before is not None:
            seals.append(_sealed(path, before))
        with replacing(_note_of(path)) as file:
            file.write_text(json.dumps(seals))
    return copy


def made_from(path: Path) -> Note | None:
    """The note that `write` was given for this file. None unless both are as it left them."""
    with suppress(OSError, ValueError, TypeError):
        for seal, note in json.loads(_note_of(path).read_bytes()):
            if (seal, note) == _sealed(path, note):
                return note
    return None


def remove(path: Path) -> None:
    """Delete a file of ours. One that is not as we left it is kept."""
    if path.is_file():
        if not is_untouched(path):
            keep(path)
        path.unlink()
        _note_of(path).unlink(missing_ok=True)


def keep(path: Path) -> Path:
    """Copy `run.nc` to `earlier/run.1.nc`, or the next free number, and return the copy."""
    copies = (path.parent / _EARLIER / f"{path.stem}.{n}{path.suffix}" for n in count(1))
    copy = next(c for c in copies if not c.exists() or filecmp.cmp(c, path, shallow=False))
    if not copy.exists():
        with replacing(copy) as temporary:
            shutil.copyfile(path, temporary)
    return copy


def kept_in(folder: Path) -> set[Path]:
    """The copies that `keep` has made in a folder of results, also of a sweep's points."""
    return {*folder.glob(f"{_EARLIER}/*"), *folder.glob(f"[!.]*/{_EARLIER}/*")}


def was_written(path: Path) -> bool:
    """Whether we have ever written a file at this place."""
    return _note_of(path).is_file()


def is_untouched(path: Path) -> bool:
    """Whether it holds what `write` put there."""
    return made_from(path) is not None


def require_ours(path: Path, mark: bytes | None = None) -> None:
    """Refuse to take the place of a file that was never ours.

    Its note may have been deleted, so a file that contains the `mark` counts as ours too.
    """
    if path.is_file() and not was_written(path) and not (mark and mark in path.read_bytes()):
        raise FileExistsError(in_the_way(path, "a file that this package did not write"))


def in_the_way(path: Path, what: str) -> str:
    return f"That would replace {path}, which is {what}. Move it, or write to another folder."


def hidden(path: Path, suffix: str) -> Path:
    """The place for a file of our own that belongs to this one, such as its lock."""
    return path.parent / _HIDDEN / f"{path.name}{suffix}"


def _note_of(path: Path) -> Path:
    folder = path.parent if path.parent.name == _HIDDEN else path.parent / _HIDDEN
    return folder / "written" / path.name


def _sealed(path: Path, note: Note) -> tuple[str, Note]:
    """One hash covers the file and its note, so damage to either voids both."""
    return _digest_of_list([digest(path), note]), note


def _digest_of_list(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


@lru_cache(maxsize=2**17)
def _digest_of_file(path: Path, *stamp: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[int, int, int]:
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _files_under(folder: Path) -> Iterator[Path]:
    for path in entries(folder):  # Unlike rglob, this follows links to folders.
        if path.is_file():
            yield path
        elif path.is_dir():
            yield from _files_under(path)
