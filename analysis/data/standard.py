"""MNIST, Fashion-MNIST, CIFAR and SVHN, through torchvision."""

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
    "svhn": "SVHN",
}


def read(request: Request) -> Data:
    from torchvision import datasets  # Slow to import, and only these datasets need it.

    name = request.name
    source = getattr(datasets, SOURCES[name])
    root = Path(os.environ.get("ANALYSIS_DATA", "~/.cache/inductive-bias-lab")).expanduser()
    is_svhn = name == "svhn"  # It names its splits and labels otherwise, and makes no folder.
    kept_in = root / getattr(source, "base_folder", source.__name__)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(timeout or 10)  # A firewall that drops packets would hang the run.
    try:
        if is_svhn:
            splits = [source(kept_in, split, download=True) for split in ("train", "test")]
        else:
            splits = [source(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"{name} is not on disk and could not be downloaded. {_by_hand(source, root)} "
            "To use another folder, set ANALYSIS_DATA. fashion-mnist-14 needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    inputs = [np.asarray(split.data) for split in splits]
    labels = [np.asarray(split.labels if is_svhn else split.targets) for split in splits]
    classes = [*"0123456789"] if is_svhn else splits[0].classes
    return replace(from_arrays(request, inputs, [labels], classes), also_read=(str(kept_in),))


def _by_hand(source: Any, root: Path) -> str:
    if hasattr(source, "resources"):
        files = ", ".join(file for file, _ in source.resources)
        return f"Fetch {files} from {source.mirrors[0]} into {root / source.__name__ / 'raw'}."
    if hasattr(source, "split_list"):
        urls = " and ".join(source.split_list[split][0] for split in ("train", "test"))
        return f"Fetch {urls} into {root / source.__name__}."
    return f"Fetch {source.url} into {root}."
