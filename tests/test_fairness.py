"""No premise of a notebook knows which way its claim goes, and no model is chosen by luck."""

from functools import cache

import numpy as np
import pytest
import xarray as xr

from analysis import catalogue, results
from analysis.notebook import claims, saving
from replications.compare_architectures.verdicts import advice, ranked_table
from tests.evidence import Evidence

MIRRORED = {"holds": "fails", "fails": "holds"}
PAIRED = "difference", "log10 ratio"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A notebook's definitions at the full preset, and its shipped outcomes."""

    @cache
    def load(name):
        found = Evidence(name, output_dir=tmp_path_factory.mktemp(name))
        return found, saving.outcomes_in(results.load(found.path))

    return load


def judged(notebook, experiment, result=None):
    found, outcomes = notebook
    record, result = outcomes[experiment].record, result or outcomes[experiment].result
    made = found.study.experiments[experiment].judged(found.p, record, result).claims
    return {claim.statement: claim for claim in made}


def mirrored(monkeypatch, notebook, experiment, statements):
    """The experiment's claims, of which these have had their arm and their control exchanged."""
    paired = claims._paired

    def exchanged(statement, measured, baseline, *rest):
        arms = (baseline, measured) if statement in statements else (measured, baseline)
        return paired(statement, *arms, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(claims, "_paired", exchanged)
        return judged(notebook, experiment)


@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_mirroring_an_effect_swaps_holds_and_fails_and_changes_no_premise(
    monkeypatch, shipped, name
):
    notebook = shipped(name)
    for experiment, outcome in notebook[1].items():
        paired = {c.statement: c for c in outcome.claims if c.scale in PAIRED}
        together = mirrored(monkeypatch, notebook, experiment, paired)
        for statement, claim in paired.items():
            swaps = {} if claim.region.startswith("±") else MIRRORED
            expected, found = swaps.get(claim.verdict, claim.verdict), together[statement]
            if found.verdict != expected:  # Its premise may be another claim's verdict.
                found = mirrored(monkeypatch, notebook, experiment, [statement])[statement]
            assert found.effect == pytest.approx(-claim.effect, nan_ok=True), statement
            assert found.verdict == expected, statement


# A notebook's experiment, words of its claims, and their two arms. Then a value for the first arm,
# and perhaps the second, that would trip a premise which looked at one arm alone.
ONE_SIDED = [
    "guidance | guides | A trained guide helps | guide: none, trained | test_accuracy 0.99",
    "guidance | language | guidance beats | guide: distillation, trained | test_loss 0.1",
    "guidance | rank | than no guide | guide: none, untrained | early_dimension 99",
    "guidance | overfitting | A trained guide | guide: none, trained | validation_loss 1",
    "guidance | overfitting | Under a trained | guide: none, trained | train_accuracy 0.5",
    "guidance | probes | reads little | guide: trained, untrained | accuracy 0.05",
    "geometry_bias | donut | hidden | plane: aligned, hidden | accuracy 0.5",
    "geometry_bias | memorisation | Memorising | covariance: G, flip G | accuracy 0.5",
    "geometry_bias | simplicity | donut | direction: 255, 0 | accuracy 0.99",
    "geometry_bias | learning_rate | much higher | factor: 1.0, 10.0 | accuracy 0.5 0.9",
    "geometry_bias | underparameterised | worse | direction: 0, 255 | accuracy 0.5 0.9",
    "geometry_bias | real_index | clean labels | direction: 0, 186 | accuracy 0.5",
    "geometry_bias | unseen_removal | hurts less | basis: random, unseen | accuracy 1",
    "geometry_bias | conditioning | as it is | rotation: none, towards G | accuracy 0.1",
    "partition_density | layers | Early layers | points: train, test | crossings 99",
    "partition_density | data_size | flattens | n_examples: 10000, 1000 | peak 0",
    "compare_architectures | partition | clears | arm: trained, untrained | share_switching 0",
]


@pytest.mark.parametrize("case", ONE_SIDED)
def test_exchanging_two_arms_values_changes_no_premise(shipped, case):
    name, experiment, words, arms, change = case.split(" | ")
    (dimension, labels), (variable, *values) = arms.split(": "), change.split()
    notebook = shipped(name)
    result = notebook[1][experiment].result.copy(deep=True)
    a, b = np.array(labels.split(", ")).astype(result[dimension].dtype)

    def untested(first, second):
        result[variable].loc[{dimension: a}], result[variable].loc[{dimension: b}] = first, second
        made = judged(notebook, experiment, result)
        return [claim.verdict == "not tested" for text, claim in made.items() if words in text]

    first, second, *_ = *map(float, values), result[variable].sel({dimension: b}).values.copy()
    as_given, exchanged = untested(first, second), untested(second, first)
    assert as_given and as_given == exchanged


def decision(test, operations=None):
    """A result of compare_architectures, from each model's test accuracy in each repeat."""
    names = [*test]
    scores = xr.DataArray([*test.values()], {"model": names}, ("model", "repeat")).T
    curve = scores.expand_dims(step=[1])
    facts = dict.fromkeys(["forecast", "forecast_error", "parameters"], np.ones(len(names)))
    facts["operations"] = operations or range(len(names), 0, -1)
    return xr.Dataset(
        {"test_accuracy": scores, "train_accuracy": curve, "validation_accuracy": curve}
        | {"guessing": 0 * scores + 0.1, "chosen_lr": 0 * scores + 0.01, "test_examples": 40}
        | {name: ("candidate", list(values)) for name, values in facts.items()},
        {"candidate": names},
    )


def test_a_lead_that_is_called_between_two_models_is_too_close_among_six(shipped):
    found, _ = notebook = shipped("compare_architectures")
    luck = np.array([-2, -1, 0, 1, 2]) / 100
    two = {"best": 0.93 + luck, "cheap": np.full(5, 0.9)}
    six = {name: np.full(5, 0.7) for name in "abcd"} | two
    for test, verdict, chosen in [(two, "holds", "best"), (six, "inconclusive", "cheap")]:
        result = decision(test)
        assert (
            judged(notebook, "decision", result)["best does better than cheap"].verdict == verdict
        )
        said = {name: advice(result, found.p, name) for name in test}
        assert [name for name in test if said[name].startswith("Train this one")] == [chosen]
    assert "up to 0.074 behind best" in said["cheap"]  # 0.03 + 6.254 × 0.0158 / √5.


def test_a_model_that_does_not_fit_is_never_the_cheap_choice(shipped):
    found, _ = shipped("compare_architectures")
    result = decision({"sound": [0.9, 0.6, 0.95], "cheap": [0.2, 0.6, 0.1]})
    said = [advice(result, found.p, name) for name in ("sound", "cheap")]
    assert said[0].startswith("Train this one") and said[1].startswith("It does not fit")


def test_the_ranked_table_shows_only_scores_that_can_be():
    result = decision({"perfect": [1, 1, 1], "erratic": [1, 0.1, 0.1], "lost": [1, np.nan, 1]})
    shown = ["1.000 (0.912 to 1.000)", "0.400 (0.000 to 1.000)", "diverged"]
    assert ranked_table(result).iloc[:, 0].tolist() == shown
    result = decision({"good": [0.99, 0.9, 0.99], "wild": [-1, -1, 0.5]})
    result = result.rename({name: name.replace("accuracy", "r2") for name in result})
    assert ranked_table(result).iloc[:, 0].tolist() == ["0.960 (0.831 to 1.000)", "at most -0.500"]
