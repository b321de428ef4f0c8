"""SHA-256 hashes of values, of tensors and of the installation."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from analysis import files


def of_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def of_tensors(tensors: Iterable[Any]) -> str:
    import torch  # The command line uses the other functions, and must start quickly.

    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.shape} {tensor.dtype}".encode())
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


@cache
def of_package() -> str:
    """Of this package's own code."""
    return of_values(*map(files.digest, sorted(Path(files.__file__).parent.rglob("*.py"))))


@cache
def of_installation() -> str:
    """Of that, and of the versions of the libraries that compute."""
    from importlib import metadata

    versions = [metadata.version(name) for name in ("torch", "torchvision", "numpy", "xarray")]
    return of_values(of_package(), [version.partition("+")[0] for version in versions])
