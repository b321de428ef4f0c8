import pytest

from replications.inspect_model import toy
from tests.studies import study_of


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    """The default run trains nothing, so it is made here."""
    study = study_of("inspect_model", output_dir=tmp_path_factory.mktemp("inspected"))
    return lambda name: study.experiments[name].run()


def test_a_stamp_is_named_early_and_brightness_ruins_at_once():
    side, brighter = toy.train("stamp at the side"), toy.train("brighter coats")
    assert side[1].test_accuracy < 0.55 and brighter[0.25].test_accuracy < 0.55
    assert "shortcut" in side[0.5].warnings and "shortcut" in brighter[0.25].warnings
    assert side[0].test_accuracy - side[0.5].test_accuracy < 0.05
    assert side[1].train_accuracy > side[0].train_accuracy and not side[0].warnings


def test_the_playgrounds_miss_and_its_false_alarm():
    def named(defect, strength):
        return [*toy.defects_of(toy.planted(defect, strength))]

    assert named("wrong labels", 0.25) == ["label errors"] and not named("wrong labels", 1)
    assert named("inverted pictures", 1) == ["shortcut", "weak group"]


def test_the_score_and_the_weak_class(article, reading):
    result = reading("performance")
    assert article.says(f"gets {result.test_accuracy:.1%} of the test pictures right")
    trained = result.class_accuracy[0]
    assert article.says(f"weak class is {trained.idxmin().item()}, at {trained.min():.0%}")
    assert result.confusion.sel(label="Shirt").drop_sel(predicted="Shirt").idxmax() == "T-shirt/top"
    assert not any(reading("findings").defect.values)


def test_the_checks(article, reading):
    parts, group = reading("shortcuts"), reading("groups").isel(group=0)
    most = parts.isel(part=parts.follows.argmax("part"))
    assert most.donor_class == "Ankle boot" and most["name"].item().startswith("20% of the pixels")
    assert article.says(f"run {reading('duplicates').is_copy.sum().item()} test pictures have")
    assert article.says(f"scores {group.accuracy:.0%}, against {group.expected:.0%} for")
    assert 0.8 < group.train_share / group.test_share < 1.2 and group.cohesion < 0.5
    top = [caption.rpartition("\n")[0] for caption in reading("labels").caption.values[:12]]
    assert {"T-shirt/top\nor Bag?", "Trouser\nor Dress?"} <= {*top}
