from itertools import combinations

import numpy as np
import pytest
import torch

from analysis import features


def test_a_case_counted_by_eye():
    result = features.agreement([[0, 0, 1, 1], [0, 1, 1, 0], [0, 0, 1, 0]], [0, 0, 0, 1])
    assert [result.accuracy, result.agreement, result.gap] == pytest.approx([1 / 2, 2 / 3, 1 / 6])


def test_agreement_is_the_mean_over_pairs_of_different_models():
    votes = 1000 * torch.randint(-1, 3, (7, 50))
    result = features.agreement(list(votes))
    pairs = [(a == b).double().mean() for a, b in combinations(votes, 2)]
    assert result.agreement == pytest.approx(np.mean(pairs))
    assert "accuracy" not in result


def test_a_calibrated_ensemble_has_no_gap():
    chances = torch.tensor(np.random.default_rng(0).dirichlet([0.1] * 10, 20000))
    labels, *votes = torch.multinomial(chances, 21, replacement=True).T
    assert abs(features.agreement(votes, labels).gap) < 0.01


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        ([[0, 1]], None, "at least two models"),
        ([[0.2, 0.9], [0.1, 0.4]], None, "argmax"),
        ([[0, 1], [1, 1]], [0, 1, 1], "must be 2 classes"),
        ([[0, 1], [1, 1]], ["0", "1"], "written like the predictions"),
    ],
)
def test_bad_input_is_named(predictions, labels, message):
    with pytest.raises(ValueError, match=message):
        features.agreement(predictions, labels)
