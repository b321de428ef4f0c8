import pytest
import torch
import xarray as xr

from analysis import plotting
from analysis.data import Split
from analysis.inspection import plots
from analysis.inspection.pairing import Pairing

ANIMALS = [["tabby", "tabby cat", "n01"], ["tiger cat", "n02"], ["beagle", "n03"], ["pug", "n04"]]
MOODS = [["NEGATIVE"], ["POSITIVE"]]


def matched(classes, labels, **given):
    return Pairing(classes, labels, len(labels) or 4, given)


@pytest.mark.parametrize(
    ("classes", "labels", "outputs"),
    [
        (["Pug", "tabby_cat"], ANIMALS, [(3,), (0,)]),
        (["n03", "n02"], ANIMALS, [(2,), (1,)]),
    ],
)
def test_classes_are_matched_by_name(classes, labels, outputs):
    assert matched(classes, labels).outputs == outputs


@pytest.mark.parametrize(("classes", "labels"), [(["pos", "neg"], MOODS), (["1", "3"], [])])
def test_what_no_name_settles_is_left_to_the_examples(classes, labels):
    assert matched(classes, labels).outputs == []


def test_a_class_may_stand_for_several_labels_share_one_or_be_left_out():
    pets = matched(["cat", "dog", "eel"], ANIMALS, cat="tabby|tiger cat", dog="pug", eel="")
    assert pets(None, (), torch.tensor([[1.0, 2, 9, 4]])).tolist() == [[2, 4, 9]]
    stars = matched(
        [*"12345"],
        MOODS,
        **dict(zip("12345", ["negative", "negative", "", "positive", "positive"], strict=True)),
    )
    kept = stars.renumbered(Split(torch.arange(1, 6), torch.arange(5)), [*"12345"])
    assert stars.names == ["1+2", "4+5"]
    assert kept.x.tolist() == [1, 2, 4, 5] and kept.y.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("classes", "labels", "given", "message"),
    [
        (["pug", "dog"], ANIMALS, {}, "'dog' is none of the model's 4 labels"),
        ([*"12345"], MOODS, {}, "label_map '1=NEGATIVE'"),
        (["a", "b"], MOODS, {"c": "pos"}, "label_map names 'c'"),
        (["a", "b"], MOODS, {"a": "positive", "b": "positive"}, "the same output"),
        (["a", "b"], MOODS, {"a": "pos", "b": "neg"}, "such as NEGATIVE, POSITIVE"),
    ],
)
def test_what_cannot_be_matched_says_how_to_map_it(classes, labels, given, message):
    with pytest.raises(ValueError, match=message):
        matched(classes, labels, **given)


def test_labels_that_differ_only_in_their_signs_stay_apart():
    assert Pairing([">50K", "<=50K"], [["<=50K"], [">50K"]], 2, {}).outputs == [(1,), (0,)]


def test_long_layer_names_stay_apart_in_a_figure():
    names = [f"distilbert.transformer.layer.{i}.attention.output_projection" for i in (0, 1, 11)]
    found = xr.Dataset({"dead_share": (("network", "layer"), [[0] * 3] * 2)}, {"layer": names})
    with plotting.collected() as figures:
        plots.plot_health(found)
    shown = {label.get_text() for label in figures[0].axes[0].get_yticklabels()}
    assert len(shown) == 3 and max(map(len, shown)) <= 22
