"""A second source, read in the terms of the first."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from analysis import data, gradients
from analysis.probing import UNSCORED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
HOME = pd.DataFrame(
    {
        "mass": RANDOM.normal(50, 1, 60),
        "site": ["dock", "07", "mill", "mill", "7"] * 12,
        "day": ["2024-01-01 06:00", "2024-01-02 00:00"] * 30,
        "label": ["ant", "bee", "cat"] * 20,
    }
)
AWAY = {"label": "Cat", "day": "1970-01-03", "site": ["07", "07"], "mass": [1.5, 2.5]}
PIXELS, NAMES = RANDOM.integers(256, size=(30, 6, 6), dtype=np.uint8), HOME.label[:30].to_numpy(str)


@pytest.fixture(params=["csv", "xlsx", "frame"])
def away(request, tmp_path):
    def read(columns, **options):
        source = frame = pd.DataFrame(columns)
        if request.param != "frame":
            source = tmp_path / f"away.{request.param}"
            (frame.to_csv if request.param == "csv" else frame.to_excel)(source, index=False)
        return data.load(source, like=data.load(HOME, **options), **options)

    return read


def without(name):
    return {key: cells for key, cells in AWAY.items() if key != name}


def test_a_table_takes_the_known_columns_categories_and_classes(away):
    found, known = away(AWAY | {"remark": "new"}), data.load(HOME)
    assert (found.columns, found.classes) == (known.columns, known.classes)
    assert found.test.x.tolist() == [[1.5, 1, 0, 0, 0, 2, 0], [2.5, 1, 0, 0, 0, 2, 0]]
    assert found.test.y.tolist() == [2, 2]
    assert found.train is found.test and found.has_test_split and not known.has_test_split


@pytest.mark.parametrize("columns", [without("label"), AWAY | {"label": None}])
def test_a_table_may_lack_its_labels(away, columns):
    found = away(columns)
    assert found.test.y.tolist() == [UNSCORED] * 2 and found.test.x.equal(away(AWAY).test.x)
    assert "0 for training, 2 for testing" in found.summary()


def test_gaps_are_filled_from_the_known_training_split(away):
    found = away(AWAY | {"mass": [None, 2.5], "site": ["7", None]}, missing="impute")
    median = np.median(data.load(HOME).train.x[:, 0])
    assert found.test.x[:, :5].tolist() == [[median, 0, 1, 0, 0], [2.5, 0, 0, 0, 1]]


def test_an_unseen_category_is_none_of_the_known_ones(away):
    with pytest.warns(UserWarning, match="lacks 'farm' in 'site'"):
        found = away(AWAY | {"site": ["farm", "dock"]})
    assert found.test.x[:, 1:5].tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (without("mass"), "lacks the columns 'mass'"),
        (AWAY | {"label": ["cat", "dog"]}, "has the class 'dog'"),
        (AWAY | {"site": ["D", "M"]}, "'site' is 'D', and the known data has only"),
        (AWAY | {"mass": ["low", "high"]}, "'mass' is 'low', which is no number"),
    ],
)
def test_what_the_two_do_not_share_is_refused_by_name(away, columns, message):
    with pytest.raises(ValueError, match=message):
        away(columns)


def test_a_regression_stays_one_however_few_its_values(away):
    found = away(AWAY | {"mass": [3, 3]}, label="mass")
    assert (found.targets, found.test.y.tolist()) == (["mass"], [3, 3])


def test_texts_take_the_known_vocabulary():
    known = data.load((["a good day", "a bad day"] * 10, [1, 0] * 10))
    found = data.load(["bad new day"], like=known)
    assert [known.vocabulary[i] for i in found.test.x[0]] == ["bad", "<unknown>", "day"]


GENES = ["".join(letters) for letters in RANDOM.choice([*"acgt"], (60, 9))]
NAMED = [f"item{i} sold" for i in range(30)] * 4


@pytest.mark.parametrize(
    ("texts", "others", "first"),
    [
        (GENES, ["gat"], [*"gat", "<padding>", "<padding>"]),
        (GENES, ["gattaca"], [*"gatta"]),
        (NAMED, [f"item{i}" for i in range(30)], ["item0", "<padding>"]),
    ],
)
def test_texts_are_split_cut_and_padded_as_the_known_ones(texts, others, first):
    known = data.load((texts, np.arange(len(texts)) % 2), text_length=5)
    assert [known.vocabulary[i] for i in data.load(others, like=known).test.x[0]] == first


@pytest.mark.parametrize(
    ("known", "given", "expected"),
    [
        (PIXELS, PIXELS // 40, PIXELS // 40 / 255),
        (PIXELS, PIXELS / 255, PIXELS / 255),
        (PIXELS, PIXELS - 30.0, (PIXELS - 30.0) / 255),
        (PIXELS / 255, PIXELS, PIXELS / 255),
        (PIXELS / 255, PIXELS // 64.0, PIXELS // 64.0),
        (PIXELS / 50 - 2, PIXELS / 60, PIXELS / 60),
    ],
)
def test_arrays_are_brought_onto_the_known_scale(known, given, expected):
    known = data.load((known, NAMES))
    for source in [given, {"x_test": given}, TensorDataset(torch.tensor(given))]:
        found = data.load(source, like=known).test
        torch.testing.assert_close(found.x[:, 0], torch.tensor(expected).float())
        assert (found.y == UNSCORED).all()


def test_a_scale_that_cannot_be_matched_is_refused():
    with pytest.raises(ValueError, match="one scale"):
        data.load(PIXELS, like=data.load((PIXELS / 50 - 2, NAMES)))
    with pytest.raises(ValueError, match="`like` is transformed"):
        data.load(PIXELS, like=data.load((PIXELS, NAMES)).standardised())


def test_numbers_mean_the_known_names_and_a_test_split_stays():
    known = data.load({"x": PIXELS, "y": np.arange(30) % 3 + 1, "classes": [*"zyxw"]})
    splits = {"x_train": PIXELS[:3], "y_train": [1] * 3, "x_test": PIXELS[:2], "y_test": [3, 2]}
    found = data.load(splits, like=known)
    assert [found.classes[y] for y in found.test.y] == ["w", "x"] and len(found.train) == 3


@pytest.mark.parametrize(("inner", "y"), [("n01", 1), ("", UNSCORED)])
@pytest.mark.parametrize("stream", [False, "always"])
def test_a_folder_may_have_one_class_or_none(imagenet, tmp_path, inner, y, stream):
    (folder := tmp_path / "away" / inner).mkdir(parents=True)
    Image.new("L", (5, 9), 51).save(folder / "a.png")
    known = data.load(imagenet, image_size=8, stream=stream)
    found = data.load(tmp_path / "away", like=known)
    assert type(found.test) is type(known.test) and found.test.y.tolist() == [y]
    torch.testing.assert_close(found.test.x, torch.full((1, 3, 8, 8), 0.2))


def test_colour_files_become_as_grey_and_small_as_the_known_arrays(tmp_path):
    Image.new("RGB", (20, 30), (0, 255, 0)).save(tmp_path / "a.png")
    found = data.load(tmp_path, like=data.load((PIXELS, NAMES)))
    torch.testing.assert_close(found.test.x, torch.full((1, 1, 6, 6), 150 / 255))


def test_the_control_of_a_shift_never_trains_on_the_probes():
    known = data.load(HOME)
    seen, probed = gradients.ShiftedData(known, data.load(HOME, like=known)).new
    assert len({*seen.x[:, 0].tolist(), *probed.x[:, 0].tolist()}) == len(seen) + len(probed) == 60
