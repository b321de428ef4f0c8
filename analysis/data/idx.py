"""Files in MNIST's idx format, compressed or not."""

import gzip
import re
import shutil
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.data.arrays import from_arrays
from analysis.data.request import Request, reserve
from analysis.data.splits import Data

_NAME = re.compile(r"[-._]idx\d?([-._]ubyte)?(\.gz)?$|[-._]ubyte(\.gz)?$", re.IGNORECASE)
_TEST = re.compile("t10k|test|val", re.IGNORECASE)


def files(path: Path) -> list[Path]:
    """Those in a folder, or in its `raw` folder; or for one such file, those beside it."""
    folders = [path.parent] if path.is_file() and _NAME.search(path.name) else [path, path / "raw"]
    found = [p for folder in folders for p in sorted(folder.glob("[!.]*")) if _NAME.search(p.name)]
    return [
        p for p in found if p.is_file() and not (p.suffix == ".gz" and p.with_suffix("") in found)
    ]


def read(request: Request, path: Path) -> Data:
    found = files(path)

    def array(is_test: bool, is_labels: bool) -> np.ndarray:
        kind = f"{'test' if is_test else 'training'} {'labels' if is_labels else 'images'}"
        fitting = [
            file
            for file in found
            if bool(_TEST.search(file.name)) == is_test
            and ("label" in file.name.lower()) == is_labels
        ]
        if len(fitting) != 1:
            raise ValueError(
                f"{found[0].parent} has {len(fitting)} idx files of {kind}, and needs one. "
                "Name them like train-images-idx3-ubyte and t10k-labels-idx1-ubyte."
            )
        return _array(fitting[0])

    splits = sorted({bool(_TEST.search(file.name)) for file in found})
    inputs, labels = ([array(split, kind) for split in splits] for kind in (False, True))
    return replace(from_arrays(request, inputs, [labels]), also_read=tuple(map(str, found)))


def _array(path: Path) -> np.ndarray:
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor  # Slow to import.

    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    broken = ValueError(f"{path} is not a whole idx file. Copy or download it again.")
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "plain") if is_packed else path
        try:
            if is_packed:
                with gzip.open(path) as packed, plain.open("wb") as target:
                    shutil.copyfileobj(packed, target)
        except (OSError, EOFError, zlib.error):
            raise broken from None
        reserve(2 * plain.stat().st_size, f"Reading {path}")
        try:
            return read_sn3_pascalvincent_tensor(str(plain)).numpy()
        except Exception:  # The reader only asserts, and fails in many ways.
            raise broken from None
