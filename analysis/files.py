"""Where the shipped files lie, how to read a text, and how to replace a file without risk."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
