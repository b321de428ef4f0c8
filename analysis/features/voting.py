"""Agreement between the members of an ensemble, and their accuracy."""

from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from analysis.runtime import to_numpy


def agreement(predictions: Any, labels: Any = None) -> xr.Dataset:
    """`agreement`: the chance that two different models predict the same class for an example.

    `predictions` is (model, example). With labels, also the members' mean `accuracy`, and
    gap = agreement − accuracy. Where the gap is near 0, unlabelled data estimates the accuracy.
    """
    votes = _classes(predictions, "predictions")
    if votes.ndim != 2 or len(votes) < 2 or not votes.size:
        raise ValueError(
            f"predictions must be the classes (model, example) of at least two models, not of "
            f"shape {votes.shape}. Take the argmax of scores first."
        )
    n_models, n_examples = votes.shape
    # Sorted, each vote agrees with the run of equal votes before it, for any number of classes.
    ordered = np.sort(votes, axis=0)
    run, agreeing = np.zeros(n_examples, int), 0
    for same in ordered[1:] == ordered[:-1]:
        run = (run + 1) * same
        agreeing += run.sum()
    result = xr.Dataset(
        {"agreement": 2 * agreeing / (n_models * (n_models - 1) * n_examples)},
        attrs={"n_models": n_models, "n_examples": n_examples},
    )
    if labels is not None:
        truth = _classes(labels, "labels")
        if truth.shape != (n_examples,) or (truth.dtype.kind in "UO") != (votes.dtype.kind in "UO"):
            raise ValueError(
                f"labels must be {n_examples} classes written like the predictions, not "
                f"{truth.dtype} of shape {truth.shape}."
            )
        result["accuracy"] = (votes == truth).mean()
        result["gap"] = result.agreement - result.accuracy
    return result


def _classes(values: Any, name: str) -> np.ndarray:
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [to_numpy(row) for row in values]
    array = to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind == "f" and (array != array.round()).any():
        raise ValueError(f"{name} must be classes, not scores or NaN. Take the argmax first.")
    return array
