import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from analysis import features, models
from analysis.features.clustering import greedy_clusters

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
