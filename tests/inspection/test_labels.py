import pytest
import torch
import xarray as xr

from analysis import plotting
from analysis.inspection import plots
from analysis.inspection.labels import match
from analysis.probing import Task

ANIMALS = [["tabby", "tabby cat", "n01"], ["tiger cat", "n02"], ["beagle", "n03"], ["pug", "n04"]]
MOODS = [["NEGATIVE"], ["POSITIVE"]]


def matched(classes, labels, **given):
    return match(classes, labels, len(labels) or 4, given, Task("classes"))


@pytest.mark.parametrize(
    ("classes", "labels", "outputs"),
    [
        (["Pug", "tabby_cat"], ANIMALS, [(3,), (0,)]),
        (["n03", "n02"], ANIMALS, [(2,), (1,)]),
        (["pos", "neg"], MOODS, [(1,), (0,)]),
        (["1", "3"], [], [(1,), (3,)]),
        (["a", "b", "c", "d"], [], [(0,), (1,), (2,), (3,)]),
    ],
)
def test_classes_are_matched_by_name_or_else_by_number(classes, labels, outputs):
    assert matched(classes, labels).outputs == outputs


def test_pairing_by_number_in_spite_of_names_is_said():
    assert "paired by number. To the model, bad is NEGATIVE" in matched(["bad", "good"], MOODS).note


def test_a_class_may_stand_for_several_labels_share_one_or_be_left_out():
    pets = matched(["cat", "dog", "eel"], ANIMALS, cat="tabby|tiger cat", dog="pug", eel="")
    assert pets(None, (), torch.tensor([[1.0, 2, 9, 4]])).tolist() == [[2, 4]]
    stars = matched(
        [*"12345"], MOODS, **dict(zip("12345", ["neg", "neg", "", "pos", "pos"], strict=True))
    )
    assert stars.names == ["1+2", "4+5"] and stars.numbers == {"1": 0, "2": 0, "4": 1, "5": 1}


@pytest.mark.parametrize(
    ("classes", "labels", "given", "message"),
    [
        (["pug", "dog"], ANIMALS, {}, "'dog' is none of the model's 4 labels"),
        ([*"12345"], MOODS, {}, "label_map '1=NEGATIVE'"),
        (["a", "b"], MOODS, {"c": "pos"}, "label_map names 'c'"),
        (["a", "b"], MOODS, {"a": "pos", "b": "pos"}, "the same output"),
    ],
)
def test_what_cannot_be_matched_says_how_to_map_it(classes, labels, given, message):
    with pytest.raises(ValueError, match=message):
        matched(classes, labels, **given)


def test_long_layer_names_stay_apart_in_a_figure():
    names = [f"distilbert.transformer.layer.{i}.attention.output_projection" for i in (0, 1, 11)]
    found = xr.Dataset({"dead_share": (("network", "layer"), [[0] * 3] * 2)}, {"layer": names})
    with plotting.collected() as figures:
        plots.plot_health(found)
    shown = {label.get_text() for label in figures[0].axes[0].get_yticklabels()}
    assert len(shown) == 3 and max(map(len, shown)) <= 22
