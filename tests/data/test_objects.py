"""Data given in Python, named arrays, and the summary."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from analysis import data

X, Y = np.random.default_rng(0).integers(256, size=(30, 6, 6), dtype=np.uint8), np.arange(30) % 2
PICTURES = [*map(Image.fromarray, X)]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": None}


def like_hugging_face(names, **columns):
    import pyarrow

    class Rows:
        data, features = pyarrow.table(columns), {"label": SimpleNamespace(names=names)}
        to_pandas, __len__ = data.to_pandas, data.__len__

    return Rows()


SOURCES = {
    "arrays": lambda: (X, Y),
    "tensors and a list": lambda: (torch.tensor(X) / 255, Y.tolist()),
    "a dict": lambda: {"images": X, "labels": Y},
    "a Dataset": lambda: TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "a Dataset of pictures": lambda: Subset([*zip(PICTURES, Y, strict=True)], range(30)),
    "a Dataset of dicts": lambda: Subset(
        [{"pixels": torch.tensor(x), "label": torch.tensor(y)} for x, y in zip(X, Y, strict=True)],
        range(30),
    ),
    "Arrow images": lambda: like_hugging_face(["z", "a"], image=[*map(png, PICTURES)], label=Y),
    "Arrow lists": lambda: like_hugging_face(["z", "a"], pixels=X.tolist(), label=Y),
}


@pytest.mark.parametrize("form", SOURCES)
def test_python_objects_read_like_their_file(tmp_path, form):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    expected, source = data.load(tmp_path / "a.npz"), SOURCES[form]()
    found = data.load(source, image_size="auto")
    torch.testing.assert_close([found.test.x, found.test.y], [expected.test.x, expected.test.y])
    for both in [(source, source), {"train": source, "validation": source}] * (form != "a dict"):
        assert data.load(both, image_size="auto").test.y.tolist() == Y.tolist()


def test_a_frame_of_inputs_takes_labels_by_place_and_stays_unchanged():
    frame = pd.DataFrame({"v": Y + 0.5, "Site": [" a", "b "] * 15}, index=range(30, 0, -1))
    before, loaded = frame.copy(), data.load((frame, pd.Series(Y)))
    assert loaded.train.x[:, 0].equal(loaded.train.y + 0.5) and frame.equals(before)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (3, {}, "A dataset is"),
        ((X, Y), {"drop": "a"}, "no table"),
        ((X, Y), {"missing": "fill"}, "Choose from: refuse, impute"),
        ((X, np.array(["a", "b"])[Y]), {"task": "regression"}, "needs numbers"),
        (([X[0], X[1, :3]], Y[:2]), {}, "differ in shape"),
    ],
)
def test_a_wrong_request_is_explained(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data.load(source, **options)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"x_val": X, "y_val": Y}, "'x_val', 'y_val' are not used"),
        ({"y_test": Y + 1}, "Only the test split has the classes '2'"),
    ],
)
def test_named_arrays_hide_nothing(more, message):
    with pytest.warns(UserWarning, match=message):
        loaded = data.load({"x": X, "y": Y, "x_test": X, "y_test": Y} | more)
    torch.testing.assert_close(loaded.test.x, loaded.train.x)


def test_names_saved_as_bytes_are_text():
    names = np.array([b"cat", "café".encode()])
    assert data.load({"x": X, "y": Y, "classes": names}).classes == ["cat", "café"]


def test_gaps_in_series_are_filled_by_channel():
    x = np.ones((30, 2, 20)) * [[1], [5]]
    gappy = np.where(np.arange(20) == 3, np.nan, x)
    with pytest.warns(UserWarning, match="60 NaNs are filled"):
        assert (
            data.load((gappy, Y), series=True, missing="impute").test.x.tolist() == x[:6].tolist()
        )


def test_the_summary_tells_what_was_done_and_keeps_text_as_text():
    frame = pd.DataFrame({"<i>v": Y + 0.5, "gone": 1, "label": ["<script>", "b", "b"] * 10})
    loaded = data.load(frame, drop="gone")
    page = BeautifulSoup(loaded._repr_html_(), "html.parser")
    assert not page.find(["script", "i"])
    for fact in ["24 for training, 6 for testing", "<script> (8), b (16)", "<i>v", "['gone']"]:
        assert fact in page.text and fact in loaded.summary()


@pytest.mark.parametrize("series", [False, True])
def test_the_summary_shows_examples_beside_their_labels(series):
    x = np.where(Y[:, None, None], np.arange(6), 5 - np.arange(6)).repeat(6, 1)
    page = BeautifulSoup(data.load((x, Y), series=series)._repr_html_(), "html.parser")
    assert len(page("img")) == 8
    for tag in page("img"):
        image = Image.open(io.BytesIO(base64.b64decode(tag["src"].partition(",")[2])))
        is_dark_at_top_left = image.convert("L").getpixel((0, 0)) < 200
        assert is_dark_at_top_left == (tag["alt"] == "10"[series])
