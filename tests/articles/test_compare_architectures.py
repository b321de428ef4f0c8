import pandas as pd
from scipy import stats

from replications.compare_architectures import pictures, toy


def test_each_toy_does_badly_on_a_task_that_another_learns():
    scores = pd.DataFrame([pictures.toy_scores(task) for task in toy.TASKS])
    assert (scores.max(axis=1) > 0.85).all()
    assert (scores.rsub(scores.max(axis=1), axis=0).max() > 0.25).all()


def test_the_close_race_is_close():
    races = [pictures.toy_scores("left or right", seed) for seed in range(5)]
    leads = [race["pooled"] - race["dense"] for race in races]
    low, high = stats.ttest_1samp(leads, 0).confidence_interval()
    assert round(100 * leads[0]) == 1 and abs(low) < 0.003 and 0 < (low + high) / 2 < 0.01


def test_the_playground_shows_three_ways_to_lose():
    boards, few, many = (
        toy.train(task, 0.4, examples)
        for task, examples in [
            ("checkerboard", 1000),
            ("wandering bar", 100),
            ("wandering bar", 1000),
        ]
    )
    assert "is blind" in toy.diagnosis(boards, "pooled")
    assert "does not fit" in toy.diagnosis(boards, "convolutional")
    assert "memorises: 100% right" in toy.diagnosis(few, "dense")
    assert "learns" in toy.diagnosis(many, "dense")
    assert pd.Series(few.responses).isna().all()


def test_the_decision(article):
    result = article.result("decision")
    assert result.cause.values.tolist() == ["chosen", "tied", "slow", "too deep"]
    assert article.says(f"with a test accuracy of {result.score[0]:.1%}")
    assert article.says(f"left after {result.steps[2]:d} steps") and result.steps[3] == 75
    assert result.lr[1] == result.rate.max() and "scramble" in result.why[3].item()
    assert result.behind[1] <= 0.01 and result.validation[3].max() < 0.2
