"""Where the shipped files lie, how to read a text, and how to write a file and lose none.

Whatever lands among the user's files goes through `write`, which notes its hash. So a later run
can tell our own file, which it may replace, from one that was edited or never ours.
"""

import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from analysis import fingerprints

EARLIER = "earlier"  # The folder, beside a file, that holds what stood in its place before.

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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk does not say which file it stopped.
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, contents: str | bytes) -> Path | None:
    """Write a file. One that is there and not as we left it is kept, and the copy returned."""
    contents = contents.encode() if isinstance(contents, str) else contents
    is_replaceable = is_untouched(path)
    is_lost = path.is_file() and not is_replaceable and path.read_bytes() != contents
    copy = keep(path) if is_lost else None
    with replacing(path) as temporary:
        temporary.write_bytes(contents)
        # The note comes first and has both hashes, so that a kill leaves no file unaccounted for.
        vouched = [path, temporary] if is_replaceable else [temporary]
        with replacing(_note_of(path)) as note:
            note.write_text(" ".join(str(fingerprints.of_path(file)) for file in vouched))
    return copy


def remove(path: Path) -> None:
    """Delete a file of ours. One that is not as we left it is kept."""
    if path.is_file():
        if not is_untouched(path):
            keep(path)
        path.unlink()
        _note_of(path).unlink(missing_ok=True)


def keep(path: Path) -> Path:
    """Copy `run.nc` to `earlier/run.1.nc`, or the next free number, and return the copy."""
    copies = (path.parent / EARLIER / f"{path.stem}.{n}{path.suffix}" for n in count(1))
    copy = next(c for c in copies if not c.exists() or filecmp.cmp(c, path, shallow=False))
    if not copy.exists():
        with replacing(copy) as temporary:
            shutil.copyfile(path, temporary)
    return copy


def was_written(path: Path) -> bool:
    """Whether we have ever written a file at this place."""
    return _note_of(path).is_file()


def is_untouched(path: Path) -> bool:
    """Whether it holds what `write` put there."""
    if not (path.is_file() and was_written(path)):
        return False
    return str(fingerprints.of_path(path)).encode() in _note_of(path).read_bytes()


def require_ours(path: Path, mark: bytes | None = None) -> None:
    """Refuse to take the place of a file that was never ours.

    Its note may have been deleted, so a file that contains the `mark` counts as ours too.
    """
    if path.is_file() and not was_written(path) and not (mark and mark in path.read_bytes()):
        raise FileExistsError(in_the_way(path, "a file that this package did not write"))


def in_the_way(path: Path, what: str) -> str:
    return f"That would replace {path}, which is {what}. Move it, or write to another folder."


def _note_of(path: Path) -> Path:
    return path.parent / ".resume" / "written" / path.name
