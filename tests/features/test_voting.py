from fractions import Fraction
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
    result = features.agreement(votes, labels)
    assert result.gap_low < 0 < result.gap_high < 0.01
    assert result.calibration_error == pytest.approx(0.07, abs=0.015)  # The floor from 20 votes.


@pytest.mark.parametrize("n_models", [2, 7, 10, 45])
def test_the_calibration_error_equals_its_sum_over_examples_and_classes(n_models):
    random, bins = np.random.default_rng(0), [0] * 10
    labels = random.integers(4, size=60)
    votes = np.where(random.random((n_models, 60)) < random.random(60), labels, labels[::-1])
    for example, label in enumerate(labels):
        for candidate in range(4):
            share = Fraction(int((votes[:, example] == candidate).sum()), n_models)
            bins[min(int(10 * share), 9)] += int(candidate == label) - share
    expected = float(sum(map(abs, bins)) / 60)
    assert features.agreement(votes, labels).calibration_error == pytest.approx(expected)


@pytest.mark.parametrize(("n_models", "n_examples"), [(5, 300), (12, 40), (30, 600)])
def test_intervals_cover_the_truth_when_models_and_examples_both_vary(n_models, n_examples):
    random, covered = np.random.default_rng(0), []
    # A model's skill times an example's ease is its chance of the right one of two classes.
    mean, mean_square = 0.8 * 0.75, 0.8**2 * (0.75**2 + 0.5**2 / 12)
    truth = {"accuracy": mean, "agreement": 1 - 2 * mean + 2 * mean_square}
    truth["gap"] = truth["agreement"] - mean
    for _ in range(200):
        chance = np.outer(random.uniform(0.7, 0.9, n_models), random.uniform(0.5, 1, n_examples))
        result = features.agreement(random.random(chance.shape) < chance, [True] * n_examples)
        covered.append(
            [result[f"{n}_low"].item() < v < result[f"{n}_high"].item() for n, v in truth.items()]
        )
    assert np.mean(covered, 0).min() > 0.92
    assert np.mean(covered) < 0.995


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
