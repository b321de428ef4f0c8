import numpy as np

from analysis.notebook import shipped
from replications.partition_density import pictures, toy


def test_the_opening_describes_the_shipped_run():
    result = shipped("partition_density")
    claims = result["claims"].to_dataset()
    assert (claims.verdict[claims.experiment.isin(["phases", "robustness"])] == "holds").all()
    steps = result["slice"].step.values.tolist()
    assert result["phases"].repeat.size == 4
    assert [*pictures.MOMENTS] == steps[1:]
    assert (result["phases"].accuracy.sel(points="train", step=steps[2:]) > 0.99).all()
    assert (claims.verdict[claims.experiment == "migration"] == "holds").all()


def test_the_toy_dips_and_climbs_and_four_units_are_too_few():
    run = toy.train("spiral", 16, 2)
    start, dip, end = (run.complexity[toy.STEPS.index(step)] for step in (0, 10, 1500))
    assert dip < start < end and end > 0.9 * max(run.complexity)
    assert run.accuracy[-1] > 0.98 and toy.train("spiral", 4, 1).accuracy[-1] < 0.85


def test_phases(article):
    result = article.result("phases").mean("repeat")
    on_train = result.sel(points="train")
    start, dip, peak, end = on_train.local_complexity.sel(step=[0, 30, 1000, 20000]).values
    assert article.says(
        f"starts at {start:.0f}, dips to {dip:.0f}, climbs to {peak:.0f}, "
        f"and falls back to {end:.0f}."
    )
    assert on_train.accuracy.sel(step=1000) > 0.99
    late = result.accuracy.sel(points="test", step=slice(1000, None))
    assert article.says(f"stays at {late.mean():.0%}") and np.ptp(late.values) < 0.015
    assert on_train.dead_share.sel(step=20000) > on_train.dead_share.sel(step=1000)
    assert {*article.verdicts("phases").values()} == {"holds"}


def test_robustness(article):
    result = article.result("robustness").mean("repeat")
    hump, peak, end = result.robust_accuracy.sel(step=[70, 1000, 20000]).values
    assert article.says(f"from {peak:.0%} at step 1,000 to {end:.0%} at the end")
    assert article.says(f"on {hump:.0%} of the pictures") and hump == result.robust_accuracy.max()
    for clean in result.accuracy.sel(step=[1000, 20000]).values:
        assert article.says(f"clean accuracy of the same pictures stays at {clean:.0%}")
    assert {*article.verdicts("robustness").values()} == {"holds"}


def test_train_against_test(article):
    close = article.result("train_test").local_complexity.mean("repeat").sel(radius=0.05)
    assert article.says("at the peak, {:.1f} against {:.1f}".format(*close.sel(step=1000).values))
    assert article.says("they have {:.1f} against {:.1f}".format(*close.sel(step=20000).values))
    assert [*article.verdicts("train_test").values()] == ["fails", "holds"]


def test_the_close_describes_the_shipped_runs_on_mnist():
    wide, narrow = (
        shipped("partition_density", preset)["claims"].verdict.to_series()
        for preset in ("full_mnist_wide", "full_mnist")
    )
    assert wide["In the ascent complexity is higher at training points"] == "holds"
    assert narrow["With large weights the network generalises while complexity falls"] == "fails"
