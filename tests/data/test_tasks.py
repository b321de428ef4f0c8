"""Regressions and series."""

import numpy as np
import pandas as pd
import pytest
import torch

from analysis import data

X = np.random.default_rng(0).normal(size=(40, 2, 9)).astype(np.float32)


@pytest.fixture(params=["csv", "npz"])
def saved(request, tmp_path):
    def save(x, y):
        np.savez(tmp_path / "mine.npz", x=x, y=y)
        pd.DataFrame(x).add_prefix("t").assign(y=y).to_csv(tmp_path / "mine.csv", index=False)
        return tmp_path / f"mine.{request.param}"

    return save


def test_many_different_fractions_are_a_regression(saved):
    loaded = data.load(saved(X[:, 0], 2 * X[:, 0, 0]))
    assert (loaded.classes, loaded.targets, len(loaded.test)) == ([], ["y"], 8)
    assert loaded.train.y.equal(2 * loaded.train.x[:, 0])


def test_whole_numbers_are_a_regression_on_request(saved):
    path = saved(X[:, 0], 10 * (X[:, 0, 0] > 0))
    assert data.load(path).classes == ["0", "10"]
    test = data.load(path, task="regression").test
    assert test.y.equal(10.0 * (test.x[:, 0] > 0))


def test_rows_are_series_of_one_channel_on_request(saved):
    path = saved(X[:, 0], np.arange(40) % 2)
    assert data.load(path, series=True).train.x.equal(data.load(path).train.x[:, None])


def test_series_keep_their_values_and_may_have_several_targets(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=X[..., 0], x_test=X[:5], y_test=X[:5, :, 0])
    loaded = data.load(tmp_path / "a.npz", series=True)
    assert loaded.train.x.equal(torch.tensor(X)) and loaded.outputs == 2
    assert loaded.test.y.equal(loaded.test.x[..., 0])


@pytest.mark.parametrize("x", [X, X[..., :5], np.ones((40, 50, 4), np.uint8)])
def test_what_may_be_series_or_grey_images_is_asked_about(x):
    y = np.arange(40) % 2
    with pytest.raises(ValueError, match="series or grey images"):
        data.load((x, y))
    assert data.load((x[:, None], y)).shape == (1, *x.shape[1:])


def test_more_channels_than_steps_need_their_layout_stated():
    y, swapped = np.arange(40) % 2, X.swapaxes(1, 2)
    with pytest.raises(ValueError, match="series='channels_last'"):
        data.load((swapped, y), series=True)
    expected = data.load((X, y), series=True).test.x
    assert data.load((swapped, y), series="channels_last").test.x.equal(expected)
    assert data.load((swapped, y), series="channels_first").test.x.equal(expected.mT)


def test_rows_on_two_scales_are_refused_and_an_outlier_is_not():
    rows, y = X[:, 0], np.arange(40) % 2
    with pytest.raises(ValueError, match="Save them on one scale"):
        data.load(((rows, y), (255 * rows, y)))
    odd = np.where(rows == rows[0, 0], 1e6, rows)
    assert data.load(((rows, y), (odd, y))).test.x.max() == 1e6
    shifted = data.load({"test": (255 * rows, y)}, like=data.load((rows, y)))
    assert shifted.test.x.equal(torch.tensor(255 * rows))
