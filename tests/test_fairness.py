"""No premise of a notebook knows which way its claim goes."""

from functools import cache

import numpy as np
import pytest

from analysis import results
from analysis.notebook import claims, saving
from tests.evidence import SHIPPED, Evidence

MIRRORED = {"holds": "fails", "fails": "holds"}
PAIRED = "difference", "log10 ratio"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A notebook's definitions at a full preset, and its shipped outcomes."""

    @cache
    def load(name, preset="full"):
        found = Evidence(name, preset, output_dir=tmp_path_factory.mktemp(name))
        return found, saving.outcomes_in(results.load(found.path))

    return load


def judged(notebook, experiment, result=None):
    found, outcomes = notebook
    record, result = outcomes[experiment].record, result or outcomes[experiment].result
    made = found.study.experiments[experiment].judged(found.offline, record, result).claims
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


@pytest.mark.parametrize(("name", "preset"), SHIPPED)
def test_mirroring_an_effect_swaps_holds_and_fails_and_changes_no_premise(
    monkeypatch, shipped, name, preset
):
    notebook = shipped(name, preset)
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
