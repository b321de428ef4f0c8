"""A claim that a paper makes once counts once."""

import io

import pytest
from PIL import Image

from analysis.notebook import claims
from analysis.report import scorecard

EFFECTS = {"holds": [1, 2, 1.5], "fails": [-1, -2, -1.5], "inconclusive": [1, -1, 0.5]}


def made(statement, verdict):
    claim = claims.greater(statement, EFFECTS.get(verdict, [1, 2, 3]), 0, "against 0")
    return claim.given(verdict != "not tested", "No premise.").paper("Table 2")


def entries(notebook, *pairs):
    return scorecard.entries(notebook, scorecard.tests_in(claims.to_dataset(pairs)))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("holds", "holds", "holds"),
        ("holds", "fails", "fails"),
        ("not tested", "fails", "fails"),
        ("holds", "inconclusive", "inconclusive"),
        ("not tested", "holds", "not tested"),
    ],
)
def test_a_claim_holds_only_if_all_its_tests_do_and_fails_if_any_does(first, second, expected):
    (entry,) = entries(
        "guidance",
        ("copy_paste", made("Copy-paste: a trained guide helps", first)),
        ("copy_paste", made("Copy-paste: an untrained guide helps", second)),
        ("copy_paste", claims.greater("Ours: any guide helps", EFFECTS["fails"], 0, "")),
    )
    assert (entry.verdict, len(entry.tests), entry.is_main) == (expected, 2, True)


@pytest.mark.parametrize(("notebook", "is_drawn"), [("guidance", False), (None, True)])
def test_an_unlisted_test_stands_alone_and_is_main_only_without_an_outline(notebook, is_drawn):
    found = entries(notebook, ("mine", made("It costs $5 or $6", "holds")))
    assert [entry.statement for entry in found] == ["It costs $5 or $6"]
    assert bool(scorecard.picture({"Claim": found})) == is_drawn


def test_further_tests_of_a_claim_do_not_make_the_picture_taller():
    def height(count):
        tests = [("growth", made(f"{i}: the gap grows", "holds")) for i in range(count)]
        drawn = scorecard.picture({"Claim": entries("gradient_directions", *tests)})
        return Image.open(io.BytesIO(drawn)).height

    assert height(30) == height(1)
