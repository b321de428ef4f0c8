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
    mlp, cnn = article.result("decision").test_accuracy.mean("repeat").values
    assert article.says(f"wins, by {100 * (mlp - cnn):.1f} points")
    assert article.verdicts("decision") == {"mlp does better than cnn": "holds"}


def test_the_fit(article):
    result = article.result("fit")
    fitted = result.train_accuracy.max("lr").mean("repeat")
    assert article.says("accuracies of {:.0%} and {:.0%}".format(*fitted.values))
    assert result.chosen_lr.sel(model="cnn").median() == result.lr.max()
    assert (fitted - result.test_accuracy.mean("repeat") < 0.1).all()


def test_the_responses(article):
    mlp, cnn = article.result("geometry").response.mean("repeat").values
    assert article.says(f"a response of {mlp:.1f},") and article.says(f"one has {cnn:.1f},")
