"""Read a NumPy archive, without ever unpickling."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from analysis.data.arrays import are_quantities, from_arrays
from analysis.data.splits import Data
from analysis.runtime import CPU, require_memory

LAYOUT = (
    "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...), "
    "or with x and y alone to have it split."
)
_SYNONYMS = {"images": "x", "inputs": "x", "labels": "y", "targets": "y"}


def read(
    path: Path,
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    series: bool = False,
) -> Data:
    if not path.is_file():
        raise ValueError(f"There is no dataset file at {path.absolute()}. Check the path.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a whole .npz archive. {LAYOUT}")
    with zipfile.ZipFile(path) as packed:
        n_bytes = 6 * sum(member.file_size for member in packed.infolist())
    require_memory(n_bytes, CPU, f"Loading {path}", "Keep fewer examples.")
    label_names = [label] if isinstance(label, str) else list(label or ["y"])
    with np.load(path, allow_pickle=False) as archive:
        keys = {key: _normal(key) for key in archive.files}
        suffixes = ["_train", "_test"] if "x_train" in keys.values() else [""]

        def array(name: str) -> np.ndarray:
            found = [name] if name in keys else [k for k in keys if keys[k] == _normal(name)]
            if len(found) != 1:
                problem = "more than one" if found else "no"
                raise ValueError(
                    f"{path} has {problem} array {name!r} among {list(keys)}. {LAYOUT}"
                )
            try:
                return archive[found[0]]
            except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(
                    f"{path}: array {found[0]!r} is damaged or holds Python objects, which are "
                    "never unpickled. Save it as plain numbers or text, as with .astype(str)."
                ) from error

        inputs = [array(f"x{suffix}") for suffix in suffixes]
        labels = [[array(f"{name}{suffix}") for suffix in suffixes] for name in label_names]
        named = label is None and "classes" in keys.values()
        names = array("classes").tolist() if named else None
        is_real = task == "regression" or (not task and are_quantities(labels[0][0]))
        targets = label_names if is_real else None
        return from_arrays(str(path), inputs, labels, names, targets=targets, series=series)


def _normal(key: str) -> str:
    """X_train, train_x and train_images all mean x_train."""
    words = [_SYNONYMS.get(word, word) for word in key.lower().split("_")]
    return "_".join(sorted(words, key=lambda word: word in ("train", "test")))
