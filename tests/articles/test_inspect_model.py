import pytest

from replications.inspect_model import toy
from tests.studies import study_of


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    """The default run trains nothing, so it is made here."""
    study = study_of("inspect_model", output_dir=tmp_path_factory.mktemp("inspected"))
    return lambda name: study.experiments[name].run()


def test_a_stamp_is_named_early_in_a_corner_and_missed_at_the_side():
    corner, side = toy.train("stamp in a corner"), toy.train("stamp at the side")
    assert corner[1].test_accuracy < 0.55 and side[1].test_accuracy < 0.55
    assert corner[0.25].warnings and corner[0].test_accuracy - corner[0.25].test_accuracy < 0.05
    assert corner[1].train_accuracy > corner[0].train_accuracy
    assert not corner[0].warnings and not side[1].warnings


def test_dead_units_cost_little_and_bring_a_false_alarm():
    dead = toy.train("dead units")
    assert dead[0.75].test_accuracy > dead[0].test_accuracy - 0.03
    assert any("corner" in said for outcome in dead.values() for said in outcome.warnings)


def test_the_score_and_the_weak_class(article, reading):
    result = reading("performance")
    assert article.says(f"gets {result.test_accuracy:.1%} of the test pictures right")
    trained, control = result.class_accuracy
    assert article.says(f"weak class is {trained.idxmin().item()}, at {trained.min():.0%}")
    assert result.confusion.sel(label="Shirt").drop_sel(predicted="Shirt").idxmax() == "T-shirt/top"
    assert control.idxmax() == "Trouser"
    assert not any(reading("findings").defect.values)


def test_health(article, reading):
    result = reading("health")
    assert 0.2 < result.dead_share.sel(network="trained", layer="relu1") < 0.3
    assert article.says(f"gets {result.train_accuracy.sel(scale='from 0 to 1'):.0%} right")


def test_directions_and_features(article, reading):
    trained, control = reading("directions").class_share.values
    assert article.says(f"rebuild {trained:.0%} of") and article.says(f"against {control:.0%} for")
    features = reading("features")
    assert article.says(f"explain {features.explained[0, 0]:.0%} of it")
    ends = [{*feature.values.ravel()} for feature in features.label]
    assert ends[0] >= {"Ankle boot", "Trouser"} and ends[1] >= {"Pullover", "Trouser"}
