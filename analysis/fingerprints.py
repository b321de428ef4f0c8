"""SHA-256 hashes that tell whether files, code or tensors have changed."""

import hashlib
import json
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

NAMES = "*"  # As the last part of a path: the names in that folder, without their contents.

_READ_WHOLE = 2**30  # Bytes. The files of a larger folder are told apart by size and time alone.
_TICK = 2  # Seconds. On some file systems, two changes within it leave the same time stamp.


def of_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def of_tensors(tensors: Iterable[Any]) -> str:
    import torch  # The command line uses the other functions, and must start quickly.

    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def of_path(name: str | Path) -> str | None:
    """Of a file, or of a folder without its hidden files. None if there is nothing there."""
    path = Path(name).expanduser()
    if path.name == NAMES:
        return of_values(
            *sorted({file.name for file in path.parent.glob("[!.]*")} - {"__pycache__"})
        )
    if path.is_file():
        fact = path.stat()
        is_settled = time.time() - fact.st_ctime > _TICK
        read = _of_file if is_settled else _of_file.__wrapped__
        return read(path.absolute(), fact.st_ino, fact.st_size, fact.st_ctime_ns, fact.st_mtime_ns)
    if not path.is_dir():
        return None
    facts = {file: file.stat() for file in _files_under(path)}
    is_large = sum(fact.st_size for fact in facts.values()) > _READ_WHOLE
    return of_values(
        *(
            (
                file.relative_to(path),
                (fact.st_size, fact.st_mtime_ns, fact.st_ctime_ns) if is_large else of_path(file),
            )
            for file, fact in facts.items()
        )
    )


@cache
def of_package() -> str:
    """Of this package's own code."""
    return of_values(*map(of_path, sorted(Path(__file__).parent.rglob("*.py"))))


@cache
def of_installation() -> str:
    """Of that, and of the versions of the libraries that compute."""
    from importlib import metadata

    versions = [metadata.version(name) for name in ("torch", "torchvision", "numpy", "xarray")]
    return of_values(of_package(), [version.partition("+")[0] for version in versions])


@lru_cache(maxsize=2**17)
def _of_file(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_under(folder: Path) -> Iterable[Path]:
    for path in sorted(folder.glob("[!.]*")):  # Unlike rglob, this follows links to folders.
        if path.is_file():
            yield path
        elif path.is_dir() and path.name != "__pycache__":
            yield from _files_under(path)
