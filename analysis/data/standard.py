"""MNIST, Fashion-MNIST and CIFAR, through torchvision."""

import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from analysis.data.arrays import from_arrays
from analysis.data.request import Request
from analysis.data.splits import Data

SOURCES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


def read(request: Request) -> Data:
    from torchvision import datasets  # Slow to import, and only these datasets need it.

    name = request.name
    source = getattr(datasets, SOURCES[name])
    root = Path(os.environ.get("ANALYSIS_DATA", "~/.cache/inductive-bias-lab")).expanduser()
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or 10)  # A firewall that drops packets would hang the run.
    try:
        splits = [source(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"{name} is not on disk and could not be downloaded. {_by_hand(source, root)} "
            "To use another folder, set ANALYSIS_DATA. fashion-mnist-14 needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    inputs = [np.asarray(split.data) for split in splits]
    labels = [np.asarray(split.targets) for split in splits]
    kept_in = root / getattr(source, "base_folder", source.__name__)
    return replace(
        from_arrays(request, inputs, [labels], splits[0].classes), also_read=(str(kept_in),)
    )


def _by_hand(source: Any, root: Path) -> str:
    if hasattr(source, "resources"):
        files = ", ".join(file for file, _ in source.resources)
        return f"Fetch {files} from {source.mirrors[0]} into {root / source.__name__ / 'raw'}."
    return f"Fetch {source.url} into {root}."
