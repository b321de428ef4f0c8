"""The ensemble's interaction tensor, and those of two controls.

A model's components are the top `k` principal components of what its last linear layer receives.
Components that correlate strongly over the examples are clustered into one feature. A large cluster
has more chances to fire, whatever the data. So the controls are the members left untrained, and
Gaussian noise in place of their activations.
"""

import torch
import xarray as xr

from analysis import features
from analysis.data import Split
from analysis.notebook import Setting, kinds, require, scores, skipping
from analysis.runtime import derive_seed, seeded
from replications.feature_interaction.base import ensemble, held_out, inputs, new_member, study

study.parameter("k", 50, "Principal components for each model.", kinds.Whole)
study.parameter(
    "corr_percentile",
    99,
    "Components correlated above it are one feature. The paper says 90.",
    kinds.real(0, 100),
)
study.parameter(
    "data_percentile",
    90,
    "A component that scores above it is present in an example.",
    kinds.real(0, 100),
)


SOURCES = ["trained", "untrained", "noise"]


@study.shared
def n_units(p: Setting) -> int:
    with skipping():
        member = new_member(p, p.data, 0, 0)
        return features.read_out(member, p.data.train.x[:2])[0].shape[1]


def usable_k(p: Setting) -> int:
    limit = min(n_units(p), p.n_test, len(p.data.test))
    if p.k < (limit / 2 if p.is_fixed else limit):
        return p.k
    k = max(1, limit // 3)
    p.note(f"k is lowered to {k}, since the activations span {limit} directions at most.")
    return k


def of_classifiers(p: Setting) -> None:
    scores.needs_classes(p)
    usable_k(p)


@study.shared
def components(p: Setting, seed: int, source: str = "trained") -> tuple[xr.Dataset, Split]:
    """All that needs no threshold, and the examples on which it was measured."""
    test, k = held_out(p, seed), usable_k(p)
    if source == "noise":
        with seeded(derive_seed(seed, "noise")):
            noise = (torch.randn(len(test), n_units(p)) for _ in range(p.members))
            return features.principal_components(noise, k=k), test
    if source == "untrained":
        networks = [new_member(p, p.data, seed, i, untrained=True) for i in range(p.members)]
    else:
        networks, fit = ensemble(p, seed, mixed=source == "mixed")
        require(not p.record.doubts, " ".join(p.record.doubts.values()))
    found = features.tensor_of_models(networks, test, k=k, corr_threshold=0, data_threshold=0)
    if source != "untrained" and p.data.classes:
        found["train_accuracy"] = fit
    return found.drop_dims("feature").drop_vars("active"), test


def tensor_of(p: Setting, seed: int, source: str = "trained", k: int | None = None) -> xr.Dataset:
    found = components(p, seed, source)[0]
    percentiles = p.pick("corr_percentile", "data_percentile")
    return features.tensor_of_components(found, k=k, **percentiles)


def pictures_at(p: Setting, rows: slice | xr.DataArray) -> xr.DataArray:
    """The first repeat's test examples at these rows. A table's row is drawn as a strip."""
    data = p.data if len(p.data.shape) == 3 else inputs(p)
    x = data.test.sample(p.n_test, p.first_seed).x
    image_shape = (1, 1, *p.data.shape)[-3:]
    pixels = x.reshape(len(x), *image_shape).float().numpy()
    return xr.DataArray(pixels, dims=["example", "channel", "height", "width"]).isel(example=rows)
