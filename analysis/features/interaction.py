"""The interaction tensor: which feature is in which model and which example."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from analysis import checks
from analysis.features.clustering import greedy_clusters
from analysis.features.components import principal_scores
from analysis.runtime import CPU, require_memory, to_numpy

_HIGHEST_PERCENTILE_VALUE = 0.999  # Above it, copies of one component differ only by rounding.


def interaction_tensor(
    activations: Iterable[Any],
    *,
    k: int = 50,
    corr_threshold: float | None = None,
    data_threshold: float | None = None,
    corr_percentile: float = 99,
    data_percentile: float = 90,
) -> xr.Dataset:
    """Cluster each model's top `k` principal components into features shared between models.

    `activations` has one (example, unit) array per model. Components join a cluster when their
    |correlation| exceeds `corr_threshold`, and are active on an example when |score| / max |score|
    exceeds `data_threshold`. A threshold left out is the given percentile of those values.

    The tensor is kept factored, as cluster(model, component) and active(model, example, component).
    Its summaries are in_example(example, feature), in_model(model, feature), their sums, and
    member_rate(feature): how often a cluster's components are active, whatever their number.
    """
    for name, value in [("corr_threshold", corr_threshold), ("data_threshold", data_threshold)]:
        if value is not None:
            checks.real(f"{name} (a value, not a percentile)", value, 0, 1, closed=True)
    checks.real("corr_percentile", corr_percentile, 0, 100)
    checks.real("data_percentile", data_percentile, 0, 100)
    scores = principal_scores(activations, k)
    n_models, n_examples, _ = scores.shape
    size = n_models * k
    require_memory(size * (12 * size + 14 * n_examples), CPU, "The interaction tensor", "Lower k.")

    columns = scores.permute(0, 2, 1).reshape(size, n_examples)
    correlation = to_numpy((columns @ columns.T).abs().clamp(max=1))
    if corr_threshold is None:
        corr_threshold = _percentile_threshold(correlation, corr_percentile)
    cluster = greedy_clusters(correlation, corr_threshold)

    strength = to_numpy(columns.abs_().div_(columns.amax(1, keepdim=True)))
    if data_threshold is None:
        data_threshold = float(np.percentile(strength, data_percentile))
    active = strength > data_threshold

    n_features = cluster.max() + 1
    in_example = np.zeros((n_features, n_examples), bool)
    for feature, row in zip(cluster, active, strict=True):
        in_example[feature] |= row
    in_model = np.zeros((n_models, n_features), bool)
    present = np.flatnonzero(active.any(1))
    in_model[present // k, cluster[present]] = True
    factors = active.reshape(n_models, k, n_examples).transpose(0, 2, 1)
    return xr.Dataset(
        {
            "cluster": (("model", "component"), cluster.reshape(n_models, k)),
            "active": (("model", "example", "component"), factors),
            "in_example": (("example", "feature"), in_example.T),
            "in_model": (("model", "feature"), in_model),
            "frequency": ("feature", in_example.sum(1)),
            "n_features": ("example", in_example.sum(0)),
            "n_models": ("feature", in_model.sum(0)),
            "member_rate": ("feature", np.bincount(cluster, active.mean(1)) / np.bincount(cluster)),
        },
        {"model": range(n_models), "component": range(k), "feature": range(n_features)},
        {"k": k, "corr_threshold": corr_threshold, "data_threshold": data_threshold},
    )


def _percentile_threshold(correlation: np.ndarray, percentile: float) -> float:
    if len(correlation) * (100 - percentile) <= 100:
        warnings.warn(
            f"With only {len(correlation)} components, percentile {percentile:g} falls on their "
            "correlations with themselves. Lower corr_percentile, or give corr_threshold.",
            stacklevel=3,
        )
    return min(float(np.percentile(correlation, percentile)), _HIGHEST_PERCENTILE_VALUE)
