"""Layouts of folders, and images that are more than 8 bits of RGB."""

import numpy as np
import pytest
import torch
from PIL import Image

from analysis import data

PIXELS = np.arange(48, dtype=np.uint8).reshape(6, 8)


def fill(root, folders, image=None, suffix="png", **options):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for i in range(3):
            (image or Image.fromarray(PIXELS)).save(root / folder / f"{i}.{suffix}", **options)


def test_two_levels_that_could_each_be_the_classes_are_asked_about(tmp_path):
    fill(tmp_path, ["cat/mon", "cat/fri", "dog/mon", "dog/fri"])
    with pytest.raises(ValueError, match="label='context' for the former"):
        data.load(tmp_path, image_size=4)
    outer = data.load(tmp_path, image_size=4, label="context", stream="always")
    assert outer.classes == ["cat", "dog"] and len(outer.train.paths) == 10
    both = data.load(tmp_path, image_size=4, label=["class", "context"])
    assert both.classes == [["fri", "mon"], ["cat", "dog"]]


@pytest.mark.parametrize(
    "splits",
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test"), ("Train2017", "val2017")],
)
def test_split_folders_have_many_names(tmp_path, splits):
    fill(tmp_path, [f"{split}/{animal}" for split in splits for animal in ("cat", "dog")])
    loaded = data.load(tmp_path, image_size="auto")
    assert (loaded.classes, len(loaded.train), len(loaded.test)) == (["cat", "dog"], 6, 6)


def test_classes_may_sound_like_splits(tmp_path):
    fill(tmp_path, ["freight_train", "blood_test"])
    assert data.load(tmp_path, image_size=4).classes == ["blood_test", "freight_train"]


def test_links_are_followed_but_not_in_circles(tmp_path, links):
    fill(tmp_path, ["photos/cat", "photos/dog", "more"])
    (tmp_path / "photos/cat/more").symlink_to(tmp_path / "more", target_is_directory=True)
    (tmp_path / "photos/dog/up").symlink_to(tmp_path / "photos", target_is_directory=True)
    loaded = data.load(tmp_path / "photos", image_size=4)
    assert torch.cat([loaded.train.y, loaded.test.y]).bincount().tolist() == [6, 3]
    assert loaded.also_read == (str(tmp_path / "more"),)


def test_an_image_is_turned_upright_before_it_is_cropped(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    fill(tmp_path, "ab", exif=exif)
    x = data.load(tmp_path, image_size="auto").train.x
    assert (255 * x[0, 0]).round().tolist() == np.rot90(PIXELS, -1).tolist()


@pytest.mark.parametrize(
    ("dtype", "factor", "white"), [("u2", 4, 255), ("u2", 1000, 65535), ("f4", 500, 1)]
)
def test_deep_images_keep_their_values_on_one_scale(tmp_path, dtype, factor, white):
    for name, values in [("a", PIXELS.astype(dtype)), ("b", PIXELS.astype(dtype) * factor)]:
        fill(tmp_path, [f"train/{name}", f"test/{name}"], Image.fromarray(values), "tif")
    x = data.load(tmp_path, image_size="auto").test.x
    torch.testing.assert_close(x[0, 0], torch.tensor(PIXELS) / white)
    torch.testing.assert_close(x[-1], factor * x[0])
    streamed = data.load(tmp_path, image_size=6).test.x
    torch.testing.assert_close(streamed, x[..., 1:7].expand(-1, 3, -1, -1))


@pytest.mark.parametrize("ink", [0, 255])
def test_strokes_on_a_transparent_ground_stay(tmp_path, ink):
    strokes = np.dstack([np.full_like(PIXELS, ink), PIXELS % 2 * 255])
    fill(tmp_path, "ab", Image.fromarray(strokes))
    x = data.load(tmp_path, image_size="auto").train.x
    assert (255 * x[0, 0, 0, :2]).round().tolist() == [128, ink]
