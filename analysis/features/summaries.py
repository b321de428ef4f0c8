"""What the interaction tensor and the ensemble's errors say of each feature, example and model."""

from typing import Any

import numpy as np
import xarray as xr

_MODELS = ("model", "other_model")


def of_tensor(cluster: np.ndarray, active: np.ndarray) -> dict[str, Any]:
    """From cluster(model, component) and active(model, component, example), without expanding."""
    (n_models, k, n_examples), n_features = active.shape, cluster.max() + 1
    cluster, active = cluster.ravel(), active.reshape(-1, n_examples)
    in_example = np.zeros((n_features, n_examples), bool)
    for feature, row in zip(cluster, active, strict=True):
        in_example[feature] |= row
    rates = np.array([np.count_nonzero(row) for row in active]) / n_examples
    in_model, present = np.zeros((n_models, n_features), bool), np.flatnonzero(rates)
    in_model[present // k, cluster[present]] = True
    frequency, counts = in_example.sum(1), in_example.sum(0)
    n_rare = in_example[frequency <= np.median(frequency)].sum(0)
    return {
        "in_example": (("example", "feature"), in_example.T),
        "in_model": (("model", "feature"), in_model),
        "frequency": ("feature", frequency),
        "n_features": ("example", counts),
        "n_models": ("feature", in_model.sum(0)),
        "member_rate": ("feature", np.bincount(cluster, rates) / np.bincount(cluster)),
        "rare_share": ("example", _ratio(n_rare, counts)),
        "shared_features": (_MODELS, _in_common(in_model).astype(int)),
    }


def of_errors(prediction: xr.DataArray, label: xr.DataArray) -> dict[str, Any]:
    """From prediction(model, example) and label(example)."""
    right = prediction == label
    votes, wrong = prediction.values, ~right.values
    both_wrong = _in_common(wrong)
    alike = [(votes[:, own] == row[own]).sum(1) for row, own in zip(votes, wrong, strict=True)]
    mean_errors = np.add.outer(both_wrong.diagonal(), both_wrong.diagonal()) / 2
    return {
        "confidence": right.mean("model"),
        "shared_error": (_MODELS, _ratio(both_wrong, mean_errors)),
        "identical_error": (_MODELS, _ratio(np.array(alike), mean_errors)),
    }


def _in_common(flags: np.ndarray) -> np.ndarray:
    numbers = flags.astype(float)
    return numbers @ numbers.T


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)
