"""Read named arrays, from a NumPy archive without ever unpickling, or from a dict."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from analysis.data.arrays import from_arrays
from analysis.data.request import Request, listed, reserve
from analysis.data.splits import Data

LAYOUT = (
    "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...), "
    "or with x and y alone to have it split."
)
_SYNONYMS = {"images": "x", "inputs": "x", "labels": "y", "targets": "y"}
_SYNONYMS |= {"training": "train", "testing": "test", "valid": "val", "validation": "val"}


def read(request: Request, path: Path) -> Data:
    if not path.is_file():
        raise ValueError(f"There is no dataset file at {path.absolute()}. Check the path.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .npz archive. {LAYOUT}")
    with zipfile.ZipFile(path) as packed:
        reserve(sum(member.file_size for member in packed.infolist()), f"Unpacking {path}")
    with np.load(path, allow_pickle=False) as archive:
        return from_named(request, archive)


def from_named(request: Request, archive: Mapping[str, Any]) -> Data:
    keys = {key: _normal(key) for key in archive}
    unused = [*keys]

    def array(name: str) -> np.ndarray:
        found = [name] if name in keys else [k for k in keys if keys[k] == _normal(name)]
        if len(found) != 1:
            problem = "more than one" if found else "no"
            raise ValueError(f"there is {problem} array {name!r} among {list(keys)}. {LAYOUT}")
        unused[:] = [key for key in unused if key != found[0]]
        try:
            values = np.asarray(archive[found[0]])
            return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"array {found[0]!r} is damaged or holds Python objects, which are never "
                "unpickled. Save it as plain numbers or text, as with .astype(str)."
            ) from error

    names, present = request.labels or ["y"], {*keys.values()}
    tests = [s for s in ("_test", "_val") if {f"x{s}", _normal(names[0] + s)} <= present]
    if request.like and not any(key.startswith(_normal(names[0])) for key in present):
        names, tests = [], [s for s in ("_test", "_val") if f"x{s}" in present]
    suffixes = ["_train" if "x_train" in present else "", *tests[:1]]
    if request.like and tests and not {"x", "x_train"} & present:
        suffixes = tests[:1]
    inputs = [array(f"x{suffix}") for suffix in suffixes]
    labels = [[array(f"{name}{suffix}") for suffix in suffixes] for name in names]
    named = not request.labels and "classes" in present
    data = from_arrays(request, inputs, labels, array("classes").tolist() if named else None)
    if tests == ["_val"]:
        request.note("The validation arrays are the test split.")
    if unused:
        is_input = any(keys[key].startswith("x") for key in unused)
        (request.warn if is_input else request.note)(f"The arrays {listed(unused)} are not used.")
    return data


def _normal(key: str) -> str:
    """X_train, train_x and train_images all mean x_train."""
    words = [_SYNONYMS.get(word, word) for word in key.lower().split("_")]
    return "_".join(sorted(words, key=lambda word: word in ("train", "test", "val")))
