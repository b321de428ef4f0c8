"""The race and its advice, on made-up runs."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from analysis.comparison import judging, racing
from analysis.comparison.judging import Standings, lead
from analysis.comparison.trials import Run


def runs(*scores, train=1.0, by_part=0.0):
    return [Run(0.01, train, score + by_part * np.tile([-1, 1], 20)) for score in scores]


def test_a_lead_over_repeats_alone_is_welchs():
    a, b = [0.8, 0.83, 0.85], [0.7, 0.78, 0.74, 0.71]
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert lead(runs(*a), runs(*b))[1:3] == pytest.approx(tuple(expected))


def test_a_lead_over_test_examples_alone_is_paired():
    a, b = np.random.default_rng(0).random((2, 40))
    expected = stats.ttest_rel(a, b).confidence_interval()
    assert lead([Run(1, 1, a)], [Run(1, 1, b)])[1:3] == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("metric", "values", "examples", "expected"),
    [
        ("accuracy", [0.1, 0.9], 50, (0, 1)),
        ("accuracy", [1, 1, 0.97], 10_000, (0.947, 1)),
        ("accuracy", [1, 1, 1], 20, (0.025 ** (1 / 20), 1)),
        ("accuracy", [0, 0, 0], 20, (0, 1 - 0.025 ** (1 / 20))),
        ("accuracy", [0.4, 0.5, 0.6], 10_000, (0.2516, 0.7484)),
        ("accuracy", [0.5], 20, (0.272, 0.728)),
        ("r2", [0.9, 0.5, 0.1], 20, (-0.4937, 1)),
    ],
)
def test_a_scores_interval_stays_in_its_range_and_is_never_a_point(
    metric, values, examples, expected
):
    found = judging.with_interval(runs(*values), metric, examples)
    np.testing.assert_allclose([found["low"], found["high"]], expected, atol=1e-4)


def test_the_interval_covers_other_seeds_and_other_test_examples():
    source = np.random.default_rng(0)

    def drawn():
        shared = 0.06 * source.normal(size=40)
        return [Run(1, 1, shared + 0.01 * source.normal()) for _ in range(3)]

    leads = [lead(drawn(), drawn()) for _ in range(1000)]
    assert 0.93 < np.mean([found.low < 0 < found.high for found in leads]) < 0.97


@pytest.mark.parametrize(
    ("cheap", "choice", "certainty", "words"),
    [
        (runs(0.88, 0.895, 0.91), "cheap", "tied", "tied with dear, and no"),
        (runs(0.897, 0.898, 0.897), "dear", "clear", "beats the runner-up, cheap, by 0.3 points"),
        (runs(0.85, 0.87, 0.89), "dear", "likely", "lead over cheap is 3.0 points"),
        (runs(0.88, 0.895, 0.91, train=0.5), "dear", "likely", "not certain"),
        (runs(0.95, math.nan, 0.95), "dear", "clear", "no other model finished"),
    ],
)
def test_the_cheaper_model_is_chosen_only_in_a_tie(cheap, choice, certainty, words):
    both = {"dear": runs(0.9, 0.9, 0.9), "cheap": cheap}
    standings = Standings(both, {"dear": (9, 9), "cheap": (1, 1)}, guessing=0.1)
    found, reason = judging.recommendation(standings, [*both], "accuracy")
    assert (standings.choice(), found) == (choice, certainty)
    assert reason.startswith(f"Train {choice}.") and words in reason


class MadeUp:
    """Stands in for the training. A design's score moves from `early` to `late`."""

    def __init__(self, designs, seed=0):
        self.designs, self.source = designs, np.random.default_rng(seed)
        self.tried, self.steps_taken = {}, 0

    def guessing(self):
        return 0.1

    def again(self, name, steps, rate, repeat):
        early, late, gap, noise, diverging = self.designs[name]
        self.steps_taken += steps
        score = early + (late - early) * steps / 400 + noise * self.source.normal()
        score = math.nan if self.source.random() < diverging else score
        return Run(rate, score + gap, score + noise * self.source.normal(size=40))

    def best(self, name, steps, rates):
        run = [self.again(name, steps, rate, 0) for rate in rates][-1]
        self.tried[name, steps, run.rate] = run.test.mean()
        return run


def raced(designs, costs, seed=0):
    trials = MadeUp(designs, seed)
    history = racing.race(trials, costs, 400, racing.RATES, repeats=3, finalists=2)
    return history, Standings(racing.longest(history), costs, 0.1), trials


SCORES = [0.1, 0.5, 0.8, 0.805, 0.82, 0.9]
TRAITS = [SCORES, SCORES, [-0.3, 0, 0.1, 0.5], [0, 0.003, 0.05], [0, 0, 0, 0.3, 1]]


def test_the_advice_never_contradicts_its_table():
    certainties = {checked_advice(seed) for seed in range(300)}
    assert certainties == {"clear", "likely", "tied", "none"}


def checked_advice(seed):
    draw = random.Random(seed)
    designs = {f"m{i}": [*map(draw.choice, TRAITS)] for i in range(draw.randint(1, 9))}
    costs = {name: (draw.randint(1, 4), 1) for name in designs}
    history, table, _ = raced(designs, costs, seed)
    choice, finalists = table.choice(), [name for name in history if 400 in history[name]]
    certainty, reason = judging.recommendation(table, finalists, "accuracy")
    assert all(history.values()) and len(history[choice][400]) == 3 and choice in reason

    finished = [name for name in designs if not math.isnan(table.score(name))]
    if not finished:
        assert certainty == "none"
        return certainty
    unbeaten = [n for n in finished if all(table.lead(o, n).low <= 0 for o in finished)]
    most = max(map(table.train_score, unbeaten))
    fitting = [n for n in unbeaten if table.train_score(n) >= min((0.1 + most) / 2, most)]
    assert choice in fitting
    best = max(map(table.score, fitting))
    assert all(costs[choice] <= costs[n] for n in fitting if table.score(n) >= best - 0.0099)
    if certainty == "clear":
        assert all(table.lead(choice, n).low > 0 for n in {*finalists} & {*finished} - {choice})
    if certainty in ("clear", "likely"):
        assert table.score(choice) == best
    return certainty


def test_eight_candidates_are_halved_twice_and_a_slow_starter_can_win():
    designs = {f"m{i}": (0.1 * i, 0.1 * i + 0.1, 0, 0.001, 0) for i in range(7)}
    designs["slow"] = 0.4, 0.95, 0, 0.001, 0
    history, table, trials = raced(designs, dict.fromkeys(designs, (1, 1)))
    assert sorted(max(own) for own in history.values()) == [50] * 4 + [100] * 2 + [400] * 2
    assert table.choice() == "slow"
    assert trials.steps_taken == 8 * 5 * 50 + 4 * 2 * 100 + 2 * 4 * 400 < 8 * 7 * 400 / 3


def test_a_fast_riser_stays_in_place_of_one_that_is_just_ahead():
    designs = {f"m{i}": (0.1 * i, 0.1 * i, 0, 0, 0) for i in range(1, 8)}
    designs["riser"] = 0.46, 0.99, 0, 0, 0  # It has 0.59 after 100 steps, and m6 has 0.6.
    assert raced(designs, dict.fromkeys(designs, (1, 1)))[1].choice() == "riser"


def test_one_that_left_early_comes_back_if_the_finalists_get_worse():
    designs = {"a": (0.9, 0.5, 0, 0, 0), "b": (0.9, 0.5, 0, 0, 0), "steady": (0.7, 0.7, 0, 0, 0)}
    history, table, _ = raced(designs, dict.fromkeys(designs, (1, 1)))
    assert table.choice() == "steady" and len(history["steady"][400]) == 3
