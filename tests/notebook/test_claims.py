from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from analysis.notebook import claims, tables


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("repeats", [3, 5, 20])
def test_intervals_cover_a_known_effect_95_percent_of_the_time(repeats, log):
    random, trials = np.random.default_rng(0), 4000
    luck = 5 * random.normal(size=(trials, repeats))  # Shared by both arms of a repeat.
    arms = luck + np.array([0.3, 0])[:, None, None] + random.normal(size=(2, trials, repeats))
    made = [
        claims.greater("", a, b, "", log=log)
        for a, b in zip(*(10**arms if log else arms), strict=True)
    ]
    coverage = np.mean([claim.low < 0.3 < claim.high for claim in made])
    assert coverage == pytest.approx(0.95, abs=0.01)


def test_the_interval_is_the_paired_t_tests():
    a, b = np.random.default_rng(1).normal(size=(2, 6))
    claim = claims.less("", a, b, "")
    assert (claim.low, claim.high) == pytest.approx(stats.ttest_rel(a, b).confidence_interval())


@pytest.mark.parametrize(
    ("differences", "greater", "less", "within"),
    [
        ([2.0, 2.1, 1.9], "holds", "fails", "fails"),
        ([-0.5, -0.51, -0.49], "fails", "holds", "holds"),
        ([0.9, 1.0, 1.1], "holds", "fails", "inconclusive"),
        ([-3.0, 0, 4], "inconclusive", "inconclusive", "inconclusive"),
        ([0.0, 0, 0], "fails", "fails", "holds"),
        *((few, *["inconclusive"] * 3) for few in ([5.0], [5, 5.01])),
        *(([5, 5, broken], *["not tested"] * 3) for broken in (np.nan, np.inf)),
    ],
)
def test_verdicts(differences, greater, less, within):
    assert claims.greater("", differences, 0, "").verdict == greater
    assert claims.less("", differences, 0, "").verdict == less
    assert claims.within("", differences, 0, "", margin=1).verdict == within


@pytest.mark.parametrize(
    ("error", "verdict"), [(1e-9, "holds"), (-0.1, "fails"), (np.nan, "not tested")]
)
def test_an_exact_claim_takes_the_worst_value(error, verdict):
    assert claims.exact("", np.array([1, 1 + error]), 1, "", tolerance=1e-6).verdict == verdict


def test_a_pair_is_the_arm_and_then_its_control():
    values = xr.DataArray([[1, 2], [3, 4]], {"guide": ["none", "trained"], "repeat": [0, 1]})
    assert [v.values.tolist() for v in claims.pair(values, guide=["trained", "none"])] == [
        [3, 4],
        [1, 2],
    ]


def test_steps_cannot_pass_for_repeats():
    with pytest.raises(ValueError, match="one value per repeat"):
        claims.greater("", xr.DataArray([1, 2, 3], dims="step"), 0, "")


def test_the_saved_claims_keep_each_repeat():
    made = [
        claims.greater("up", [1, 2, 6], 0, "zero"),
        claims.exact("same", 1, 1, "one", tolerance=0),
    ]
    saved = claims.to_dataset(("trial", claim) for claim in made)
    np.testing.assert_array_equal(saved.difference, [[1, 2, 6], [np.nan] * 3])
    assert claims.table(saved).iloc[0].tolist() == [
        "up",
        "zero",
        "3",
        "-3.57 to 9.57",
        "> 0",
        "inconclusive",
    ]
    assert claims.table(claims.to_dataset([])).empty


@pytest.mark.parametrize(
    ("value", "verdict"), [(0.03, "holds"), (0.02, "fails"), (np.nan, "not tested")]
)
def test_a_computed_number_is_compared_with_its_bound_and_shows_no_interval(value, verdict):
    claim = claims.computed("It is large", value, "a closed form", above=0.02)
    row = claims.table(claims.to_dataset([("theory", claim)])).iloc[0]
    assert (row.verdict, row.region, row["95% interval"]) == (verdict, "> 0.02", "")


def test_a_value_is_not_compared_with_itself_but_two_arms_may_share_a_ceiling():
    values, ceiling = np.array([1.0, 2, 3]), np.ones(3)
    assert claims.less("", values, values, "").verdict == "not tested"
    assert "the same" in claims.within("", values, values, "", margin=1).reason
    assert claims.within("", ceiling, ceiling, "", margin=1).verdict == "holds"


def test_a_premise_must_hold_in_every_repeat_and_its_reason_is_saved():
    claim = claims.greater("Up", [2.0, 2.1, 1.9], 0, "zero")
    assert claim.given([True] * 3, "Unfit.") == claim
    untested = claim.given([True, False, True], "Unfit.")
    assert (untested.verdict, untested.reason, untested.effect) == ("not tested", "Unfit.", 2)
    assert claims.from_dataset(claims.to_dataset([("fit", untested)])) == [("fit", untested)]


@pytest.mark.parametrize("pairs", [1, 15])
def test_the_repeats_asked_for_would_decide_and_one_fewer_would_not(pairs):
    def with_repeats(n):
        spread = np.arange(n) - (n - 1) / 2
        return claims.greater("", 0.3 + spread / spread.std(ddof=1), 0, "", pairs=pairs)

    needed = int(with_repeats(5).repeats_needed)
    assert f"repeats to about {needed} " in with_repeats(5).reason
    assert (with_repeats(needed - 1).verdict, with_repeats(needed).verdict) == (
        "inconclusive",
        "holds",
    )
    assert "even 1,000" in claims.greater("", np.array([-1.0, 0, 1]), 0, "").reason


@pytest.mark.parametrize("published", [0.001, 0.2, 3, np.nan])
@pytest.mark.parametrize(("sign", "verdict"), [(1, "holds"), (-1, "fails")])
def test_the_published_effect_changes_no_verdict(published, sign, verdict):
    claim = claims.greater("", sign * np.array([4.0, 5, 6]), 0, "")  # The interval is ±2.48.
    cited = claim.paper("Table 1", effect=published)
    assert (cited.verdict, cited.reason) == (verdict, "")
    np.testing.assert_equal(cited.published_effect, published)


def test_among_six_equal_models_a_corrected_pair_is_seldom_called():
    trials = np.random.default_rng(0).normal(size=(400, 6, 5))

    def share_with_a_call(pairs):
        made = [
            {claims.greater("", a, b, "", pairs=pairs).verdict for a, b in combinations(models, 2)}
            for models in trials
        ]
        return np.mean([verdicts != {"inconclusive"} for verdicts in made])

    assert 0.02 < share_with_a_call(15) < 0.07
    assert share_with_a_call(1) > 0.3


def test_a_corrected_interval_is_the_t_tests_at_its_share_of_the_error_and_says_so():
    a, b = np.random.default_rng(1).normal(size=(2, 6))
    claim = claims.less("", a, b, "accuracy", pairs=10)
    assert (claim.low, claim.high) == pytest.approx(
        stats.ttest_rel(a, b).confidence_interval(0.995)
    )
    assert claim.control == "accuracy, corrected for 10 pairs"


def test_a_correlations_interval_ends_at_1_and_keeps_its_verdict():
    claim = claims.greater("", [1, 1, 0.7], 0, "")
    cut = claim.between(-1, 1)
    assert claim.high > 1
    assert (cut.low, cut.high, cut.verdict) == (claim.low, 1, "holds")


def test_origins_are_saved_and_never_counted_together():
    wins = claims.greater("Wins", np.array([1, 1.1, 1.2]), 0, "")
    made = [claims.exact("Sums", 1, 1, "", tolerance=0), wins, wins.paper("Fig. 2", "7 <of> 9")]
    found = claims.to_dataset(("one", claim) for claim in [*made, wins.reviewer()])
    assert found.origin.values.tolist() == ["identity", "ours", "paper", "reviewer"]
    assert [line.partition(": ")[2] for line in tables.totals(found)] == ["holds 1."] * 4
    shown, folded = tables.of_claims(found).split("<details>")
    assert "Sums" in folded and "Sums" not in shown and "Fig. 2: 7 &lt;of&gt; 9" in shown
    assert [claim.origin for _, claim in claims.from_dataset(found)] == [*found.origin.values]
    earlier = claims.from_dataset(found.drop_vars(["origin", "source", "published"]))
    assert {claim.origin for _, claim in earlier} == {""}
