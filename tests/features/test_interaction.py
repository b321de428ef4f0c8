import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader, TensorDataset

import analysis
from analysis import features, models, runtime
from analysis.features.interaction import error_summaries, greedy_clusters

OWNED = [[0, 1, 2], [0, 1, 3], [0, 2, 4], [1, 0, 5]]
SIZES = [400, 200, 100, 50, 20, 10]
SUPPORT = np.repeat(np.eye(7, 6), [*SIZES, 1220], axis=0)


def planted(noise, seed=0):
    random = np.random.default_rng(seed)
    columns = SUPPORT * (-1) ** np.arange(2000)[:, None]
    columns /= columns.std(0)
    return [
        columns[:, own] * [3, 2, 1] @ np.linalg.qr(random.normal(size=(16, 3))).Q.T
        + random.normal(size=16)
        + noise * random.normal(size=(2000, 16))
        for own in OWNED
    ]


def one_at_a_time(similarity, threshold):
    labels, best, opened = [None] * len(similarity), [0] * len(similarity), 0
    for leader in range(len(similarity)):
        if labels[leader] is None:
            for other, match in enumerate(similarity[leader]):
                if match > max(threshold, best[other]):
                    labels[other], best[other] = opened, match
            opened += 1
    return labels


def related(n_examples, widths):
    random = np.random.default_rng(0)
    common = random.normal(size=(n_examples, 8)) * np.arange(8, 0, -1)
    return [np.maximum(common @ random.normal(size=(8, width)), 0) for width in widths]


@pytest.mark.parametrize("noise", [0, 0.02])
def test_planted_features_are_recovered(noise):
    result = features.interaction_tensor(
        planted(noise), k=3, corr_threshold=0.5, data_threshold=0.5
    )
    assert result.cluster.values.tolist() == OWNED
    assert_array_equal(result.in_example, SUPPORT)
    assert result.n_models.values.tolist() == [4, 3, 2, 1, 1, 1]
    assert_allclose(result.member_rate, np.array(SIZES) / 2000)


@pytest.mark.parametrize("n_examples", [25, 300])
def test_the_summaries_equal_a_literal_dense_tensor(n_examples):
    activations, k = related(n_examples, [20, 30, 40, 25]), 6
    scores = np.hstack([np.linalg.svd(h - h.mean(0), False)[0][:, :k] for h in activations])
    similarity, strength = np.abs(np.corrcoef(scores.T)), np.abs(scores) / np.abs(scores).max(0)
    thresholds = np.percentile(similarity, 85), np.percentile(strength, 90)
    labels = one_at_a_time(similarity, thresholds[0] + 1e-12)
    dense = np.zeros((4, n_examples, max(labels) + 1), bool)
    for column, label in enumerate(labels):
        dense[column // k, :, label] |= strength[:, column] > thresholds[1]

    result = features.interaction_tensor(activations, k=k, corr_percentile=85)
    assert_allclose([result.corr_threshold, result.data_threshold], thresholds)
    assert result.cluster.values.ravel().tolist() == labels
    assert_array_equal(result.in_example, dense.any(0))
    assert_array_equal(result.in_model, dense.any(1))
    assert_array_equal(result.frequency, dense.any(0).sum(0))
    assert_array_equal(result.n_features, dense.any(0).sum(1))
    assert_array_equal(features.expand(result), dense)
    part = result.isel(model=[3, 1], example=slice(5, 9), feature=[2, 0])
    assert_array_equal(features.expand(part), dense[[3, 1], 5:9][..., [2, 0]])

    held = [set(np.flatnonzero(row)) for row in dense.any(1)]
    assert result.shared_features.values.tolist() == [[len(a & b) for b in held] for a in held]
    frequency = dense.any(0).sum(0)
    rare = [frequency[row] <= np.median(frequency) for row in dense.any(0)]
    assert_allclose(result.rare_share, [flags.mean() if len(flags) else np.nan for flags in rare])
    bases = np.split(scores, 4, axis=1)
    overlaps = [[np.trace(a @ a.T @ b @ b.T) / k for b in bases] for a in bases]
    assert_allclose(result.soft_overlap, overlaps)


@pytest.mark.parametrize("seed", range(20))
def test_fast_clustering_equals_the_literal_loop_ties_included(seed):
    random = np.random.default_rng(seed)
    upper = np.triu(random.integers(10, size=(30, 30)) / 10, 1)
    similarity, threshold = upper + upper.T + np.eye(30), random.choice([0.3, 0.6, 0.7, 0.8])
    assert greedy_clusters(similarity, threshold).tolist() == one_at_a_time(similarity, threshold)


@pytest.mark.parametrize(
    "settings",
    [{"k": 6, "corr_percentile": 80}, {"k": 3, "corr_threshold": 0.4, "data_threshold": 0.2}],
)
def test_kept_components_give_the_same_tensor_at_other_settings(settings):
    activations = related(200, [12, 15, 12])
    again = features.tensor_of_components(
        features.principal_components(activations, k=6), **settings
    )
    xr.testing.assert_allclose(again, features.interaction_tensor(activations, **settings))


def test_the_top_examples_of_a_planted_feature_are_its_support():
    components = features.principal_components(planted(0.02), k=3)
    tensor = features.tensor_of_components(components, corr_threshold=0.5)
    ends = features.top_examples(tensor, 5, components, n=5).values
    assert sorted(map(sorted, ends.tolist())) == [[*range(770, 780, 2)], [*range(771, 780, 2)]]
    with pytest.raises(ValueError, match="result of principal_components"):
        features.top_examples(tensor, 5)
    with pytest.raises(ValueError, match="above the 3 components"):
        features.tensor_of_components(components, k=4)


def test_models_and_a_shuffling_loader_give_the_tensor_in_one_call(tmp_path):
    members = [models.build("mlp", (6,), 3, width=w, device="cpu").double() for w in (9, 12, 10)]
    x, y = torch.randn(50, 6).double(), torch.randint(3, (50,))
    settings = {"k": 4, "corr_threshold": 0.6}
    result = features.tensor_of_models(members, (x, y), batch_size=16, **settings)
    expected = features.interaction_tensor([member[:-1](x) for member in members], **settings)
    xr.testing.assert_allclose(result[list(expected)], expected)
    wrong = [set(torch.nonzero(m(x).argmax(1) != y).flatten().tolist()) for m in members]
    shared = [[2 * len(a & b) / (len(a) + len(b)) for b in wrong] for a in wrong]
    assert_allclose(result.shared_error, shared)
    said = [
        {(n, m(x[n, None]).argmax().item()) for n in w} for m, w in zip(members, wrong, strict=True)
    ]
    identical = [[2 * len(a & b) / (len(a) + len(b)) for b in said] for a in said]
    assert_allclose(result.identical_error, identical)
    assert_allclose(result.confidence, [np.mean([n not in w for w in wrong]) for n in range(50)])
    assert result.accuracy == pytest.approx(result.confidence.mean())

    loader = DataLoader(TensorDataset(x, y), 7, shuffle=True)
    shuffled = features.tensor_of_models(members, loader, **settings)
    for name in ("cluster", "frequency", "shared_error", "gap"):
        assert_allclose(shuffled[name], result[name])
    unlabelled = features.tensor_of_models(members, x, **settings)
    assert unlabelled.agreement == result.agreement
    assert "confidence" not in unlabelled

    analysis.save(result, tmp_path / "tensor.nc")
    looser = features.tensor_of_components(
        analysis.load(tmp_path / "tensor.nc"), corr_threshold=0.2
    )
    assert looser.sizes["feature"] < result.sizes["feature"]
    assert looser.confidence.equals(result.confidence)


def test_two_wrong_answers_are_identical_only_if_they_name_one_class():
    votes = xr.DataArray([[1, 1, 2, 0, 0], [1, 2, 0, 0, 0]], dims=["model", "example"])
    found = xr.Dataset(error_summaries(votes, xr.DataArray([0] * 5, dims="example")))
    assert (found.shared_error[0, 1], found.identical_error[0, 1]) == (2 / 2.5, 1 / 2.5)


def test_what_cannot_fit_is_refused(monkeypatch):
    tensor = features.interaction_tensor(planted(0), k=3, corr_threshold=0.5)
    monkeypatch.setattr(runtime, "free_memory", lambda device: 10_000)
    with pytest.raises(ValueError, match="Select fewer"):
        features.expand(tensor)
    member = models.build("mlp", (6,), 3, device="cpu")
    with pytest.raises(ValueError, match="Use fewer examples"):
        features.read_out(member, DataLoader(TensorDataset(torch.randn(50, 6)), 5))


def test_a_later_leader_takes_a_component_that_matches_it_better():
    similarity = np.array([[1, 0.6, 0.1], [0.6, 1, 0.8], [0.1, 0.8, 1]])
    assert greedy_clusters(similarity, 0.5).tolist() == [0, 1, 1]


def test_rotation_scale_and_offset_change_nothing():
    activations = related(200, [12, 12, 12])
    moved = [5 * h @ np.linalg.qr(h[:12].T).Q + 3 for h in activations]
    before, after = (
        features.interaction_tensor(a, k=5, corr_threshold=0.5) for a in (activations, moved)
    )
    assert before[["cluster", "in_example"]].equals(after[["cluster", "in_example"]])


def test_rescaling_single_units_is_no_invariance():
    h = related(200, [12])[0]
    tensor = features.interaction_tensor(
        [h, h, h * np.arange(1, 13) ** 2], k=3, corr_threshold=0.99
    )
    assert tensor.shared_features.sel(model=0).values.tolist() == [3, 3, 0]


@pytest.mark.parametrize("threshold", [0.5, None])
def test_identical_models_share_every_feature(threshold):
    result = features.interaction_tensor([torch.randn(200, 40)] * 5, k=30, corr_threshold=threshold)
    assert result.in_model.shape == (5, 30)
    assert result.in_model.all()


@pytest.mark.parametrize(
    ("activations", "arguments", "message"),
    [
        ([h.astype("float32") for h in planted(0)], {"k": 4}, "rank of model 0.* is 3"),
        ([np.eye(5), np.eye(5)], {"k": 5}, "rank of model 0.* is 4"),
        ([np.eye(5), np.eye(6)], {"k": 2}, "same examples"),
        ([np.eye(5), np.full((5, 5), np.nan)], {"k": 2}, "model 1 hold NaN"),
        ([np.eye(5), np.eye(5)], {"k": 2, "corr_threshold": 99}, "not a percentile"),
    ],
)
def test_bad_input_is_named(activations, arguments, message):
    with pytest.raises(ValueError, match=message):
        features.interaction_tensor(activations, **arguments)


def test_read_out_gives_the_input_of_the_last_linear_layer():
    model, x = models.build("cnn", (1, 8, 8), 4, device="cpu"), torch.randn(9, 1, 8, 8)
    activations, predictions = features.read_out(model, x, batch_size=4)
    torch.testing.assert_close(activations, model[:-1](x))
    assert torch.equal(predictions, model(x).argmax(1))


def test_a_percentile_that_falls_on_correlations_with_themselves_is_refused():
    same = [torch.randn(200, 10, generator=torch.Generator().manual_seed(0))] * 2
    with pytest.raises(ValueError, match="give corr_threshold"):
        features.interaction_tensor(same, k=5)
    assert features.interaction_tensor(same, k=5, corr_threshold=0.5).sizes["feature"] == 5
