"""The interaction tensor: which feature is in which model and which example."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from torch import nn

from analysis import checks
from analysis.features.components import principal_components, read_out_all
from analysis.features.ensembles import agreement
from analysis.probing import Task
from analysis.runtime import CPU, require_memory, to_numpy

_HIGHEST_CORRELATION = 0.999  # Above it, copies of one component differ only by rounding.
_MODELS = ("model", "other_model")
_PAIRS = ("model", "component", "other_model", "other_component")


@dataclass(frozen=True)
class _Thresholds:
    corr_threshold: float | None = None
    data_threshold: float | None = None
    corr_percentile: float = 99
    data_percentile: float = 90

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("percentile"):
                checks.real(name, value, 0, 100)
            elif value is not None:
                checks.real(f"{name} (a value, not a percentile)", value, 0, 1, closed=True)


def interaction_tensor(
    activations: Iterable[ArrayLike],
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

    The tensor is kept factored, as cluster(model, component) and active(model, example, component);
    `expand` multiplies it out. docs/features.md lists its summaries.
    """
    thresholds = _Thresholds(corr_threshold, data_threshold, corr_percentile, data_percentile)
    return _tensor(principal_components(activations, k=k), thresholds)


def tensor_of_models(
    models: Iterable[nn.Module],
    data: Any,
    *,
    k: int = 50,
    batch_size: int = 1024,
    task: str | Task | None = None,
    **thresholds: float,
) -> xr.Dataset:
    """The interaction tensor of models, from what their last linear layers receive.

    It also holds the components, so that `tensor_of_components` can take other thresholds. Where
    each example has one class, it holds the predictions and their agreement, and with labels the
    summaries of the errors.
    """
    _Thresholds(**thresholds)  # Refuses a bad one before the work.
    activations, predictions, labels = read_out_all(list(models), data, batch_size, task)
    components = principal_components(activations, k=k)
    if predictions.ndim == 2 and not predictions.is_floating_point():
        components["prediction"] = ("model", "example"), to_numpy(predictions)
        if labels is not None:
            components["label"] = "example", to_numpy(labels)
            components.update(error_summaries(components.prediction, components.label))
        components.update(agreement(predictions, labels))
    tensor = tensor_of_components(components, k=k, **thresholds)
    return tensor.assign(components[["score", "correlation"]])


def tensor_of_components(
    components: xr.Dataset, *, k: int | None = None, **thresholds: float
) -> xr.Dataset:
    """The tensor at other thresholds, or with fewer components, from the same correlations.

    `components` comes from `principal_components` or `tensor_of_models`. The thresholds are those
    of `interaction_tensor`.
    """
    _require_scores(components)
    held = components.sizes["component"]
    if k is not None and checks.whole("k", k) > held:
        raise ValueError(f"k={k} is above the {held} components that were kept. Compute them anew.")
    kept = components.head(component=k or held, other_component=k or held)
    tensor = _tensor(kept, _Thresholds(**thresholds))
    stale = [*tensor.variables, "score", "correlation", "other_component"]
    return tensor.assign(components.drop_vars(stale, errors="ignore"))


def expand(tensor: xr.Dataset) -> xr.DataArray:
    """Ω(model, example, feature), at a byte an entry. A selection expands only its part."""
    sizes = [tensor.sizes[name] for name in ("model", "example", "feature")]
    fix = "Select fewer first, as with tensor.isel(example=slice(1000))."
    require_memory(int(1.05 * np.prod(sizes)), CPU, "The expanded tensor", fix)
    active = tensor.active.transpose("model", "component", "example").values
    places = {feature: place for place, feature in enumerate(tensor.feature.values)}
    dense = np.zeros((sizes[0], sizes[2], sizes[1]), bool)
    cluster = tensor.cluster.transpose("model", "component").values
    for (model, component), feature in np.ndenumerate(cluster):
        if feature in places:
            dense[model, places[feature]] |= active[model, component]
    dims = ("model", "feature", "example")
    coords = {name: tensor[name] for name in dims if name in tensor.coords}
    return xr.DataArray(dense, coords, dims, "tensor").transpose("model", "example", "feature")


def top_examples(
    tensor: xr.Dataset, feature: int, components: xr.Dataset | None = None, *, n: int = 8
) -> xr.DataArray:
    """The rows of the `n` examples at each `end` of a feature's leading component, strongest first.

    A component's sign is arbitrary, so the first end is the one that reaches further.
    `components` is needed unless the tensor holds them itself.
    """
    components = _require_scores(tensor if components is None else components)
    members = np.argwhere(tensor.cluster.transpose("model", "component").values == feature)
    if not len(members):
        raise ValueError(f"There is no feature {feature}. Choose one of `tensor.feature`.")
    score = components.score.isel(model=members[0, 0], component=members[0, 1]).values
    order = np.argsort(-score * np.sign(score[np.abs(score).argmax()]), kind="stable")
    ends = [order[: checks.whole("n", n)], order[::-1][:n]]
    return xr.DataArray(ends, {"end": ["one end", "other end"]}, ("end", "place"))


def _require_scores(components: xr.Dataset) -> xr.Dataset:
    if not isinstance(components, xr.Dataset) or "score" not in components:
        raise ValueError("This needs the result of principal_components or of tensor_of_models.")
    return components


def _tensor(components: xr.Dataset, given: _Thresholds) -> xr.Dataset:
    strength = np.abs(components.score.transpose("model", "component", "example").values)
    strength /= strength.max(2, keepdims=True)
    n_models, k, _ = strength.shape
    correlation = components.correlation.transpose(*_PAIRS).values
    similarity = np.abs(correlation).reshape(n_models * k, -1)

    corr_threshold, data_threshold = given.corr_threshold, given.data_threshold
    if corr_threshold is None:
        if n_models * k * (100 - given.corr_percentile) <= 100:
            raise ValueError(
                f"With only {n_models * k} components, percentile {given.corr_percentile:g} falls "
                "on their correlations with themselves. Lower corr_percentile, or give "
                "corr_threshold."
            )
        corr_threshold = min(_percentile(similarity, given.corr_percentile), _HIGHEST_CORRELATION)
    if data_threshold is None:
        data_threshold = _percentile(strength, given.data_percentile)

    cluster = greedy_clusters(similarity, corr_threshold).reshape(n_models, k)
    active = strength > data_threshold
    coords = {name: components[name].values for name in ("model", "other_model", "component")}
    return xr.Dataset(
        {
            "cluster": (("model", "component"), cluster),
            "active": (("model", "example", "component"), active.transpose(0, 2, 1)),
            **_summaries(cluster, active),
            "soft_overlap": (_MODELS, np.square(correlation).sum((1, 3)) / k),
        },
        coords | {"feature": np.arange(cluster.max() + 1)},
        {"k": k, "corr_threshold": corr_threshold, "data_threshold": data_threshold},
    )


def _percentile(values: np.ndarray, percentile: float) -> float:
    """As NumPy's, which parts the values at four ranks and takes ten times as long."""
    rank, fraction = divmod(np.float64(percentile) / 100 * (values.size - 1), 1)
    low, rest = np.split(np.partition(values.ravel(order="K"), int(rank)), [int(rank) + 1])
    return float(np.quantile([low[-1], rest.min() if rest.size else low[-1]], fraction))


def greedy_clusters(similarity: np.ndarray, threshold: float) -> np.ndarray:
    """A cluster number for each row of a symmetric matrix, visited in order.

    A row that no earlier leader matches above `threshold` becomes a leader. Every other row joins
    the leader it matches best. This equals relabelling one row at a time, in two passes.
    """
    taken = np.zeros(len(similarity), bool)
    leaders = []
    for row, matches in enumerate(similarity):
        if not taken[row]:
            leaders.append(row)
            taken |= matches > threshold
    clusters = similarity[leaders].argmax(0)
    clusters[leaders] = range(len(leaders))
    return clusters


def _summaries(cluster: np.ndarray, active: np.ndarray) -> dict[str, Any]:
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


def error_summaries(prediction: xr.DataArray, label: xr.DataArray) -> dict[str, Any]:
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
