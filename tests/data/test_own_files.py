"""Plain folders of images or texts, idx files, and a single text."""

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from analysis import data, gradients

PIXELS = np.random.default_rng(0).integers(256, size=(12, 5, 7), dtype=np.uint8)


def rows_of(loaded):
    splits = (loaded.train, loaded.test)
    return sorted(
        (y.item(), (255 * x).round().tolist())
        for s in splits
        for x, y in zip(s.x, s.y, strict=True)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("splits", [[""] * 12, ["Train"] * 8 + ["TEST"] * 4, ["train"] * 12])
def test_small_grey_images_come_back_exactly(tmp_path, splits):
    for i, (pixels, split) in enumerate(zip(PIXELS, splits, strict=True)):
        folder = tmp_path / split / ["bus", "train"][i % 2] / ("more" * (i > 9))
        folder.mkdir(parents=True, exist_ok=True)
        deep = Image.fromarray(pixels.astype(np.uint16) * 257)
        image = deep if i == 3 else Image.fromarray(pixels).convert(["L", "RGBA", "P"][i % 3])
        image.save(folder / f"{i}.{['png', 'PNG'][i % 2]}")
        for stray in (".DS_Store", "._1.png", "Thumbs.db"):
            (folder / stray).write_text("left by the system")
    (tmp_path / "__MACOSX").mkdir()
    loaded = data.load(tmp_path, image_size="auto")
    assert loaded.classes == ["bus", "train"]
    assert rows_of(loaded) == sorted((i % 2, [p.tolist()]) for i, p in enumerate(PIXELS))
    assert len(loaded.test) == (splits.count("TEST") or 2)


def test_mixed_sizes_get_one_size_and_other_files_are_named(imagenet):
    (imagenet / "train" / "n00" / "photo.heic").touch()
    with pytest.warns(UserWarning, match=r"1 file\(s\) are not read.*photo\.heic"):
        loaded = data.load(imagenet / "train", image_size="auto")
    assert (loaded.shape, len(loaded.train) + len(loaded.test)) == ((3, 26, 26), 16)


def idx_bytes(array):
    return struct.pack(f">BBBB{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_idx_files_are_read_packed_or_not(tmp_path):
    labels = np.arange(12, dtype=np.uint8) % 2
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(PIXELS[:8])))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(labels[:8]))
    assert len(data.load(tmp_path).test) == 2
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS[8:]))
    with pytest.raises(ValueError, match="0 idx files of test labels"):
        data.load(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(labels[8:]))
    loaded = data.load(tmp_path / "t10k-images-idx3-ubyte")
    assert rows_of(loaded) == sorted((i % 2, [p.tolist()]) for i, p in enumerate(PIXELS))
    assert len(loaded.test) == 4
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx_bytes(PIXELS[8:])[:-3])
    with pytest.raises(ValueError, match="t10k-images-idx3-ubyte is not a whole idx file"):
        data.load(tmp_path)


@pytest.fixture
def stories(tmp_path):
    for i in range(20):
        path = tmp_path / "stories" / ["cats", "dogs"][i % 2] / f"{i}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(["The cats sat .", "The dog"][i % 2], ["utf-16", "utf-8"][i % 3 > 0])
    return tmp_path / "stories"


def spelt(loaded, split):
    return {
        (" ".join(loaded.vocabulary[i] for i in x), loaded.classes[y])
        for x, y in zip(split.x, split.y, strict=True)
    }


def test_a_folder_of_texts_is_read_by_words_or_by_a_tokenizer(stories, wikitext):
    words = data.load(stories, text_length=3)
    assert spelt(words, words.test) == {("the cats sat", "cats"), ("the dog <padding>", "dogs")}
    pieces = data.load(stories, text_length=3, tokens=wikitext / "tokenizer.json")
    assert spelt(pieces, pieces.test) == {("The cat ##s", "cats"), ("The [UNK] <padding>", "dogs")}


def test_a_single_text_is_labelled_with_its_next_character(tmp_path):
    (tmp_path / "book.txt").write_text("abc" * 100)
    book = data.load(tmp_path / "book.txt", text_length=2)
    assert spelt(book, book.train) == {("a b", "c"), ("c a", "b"), ("b c", "a")}


def test_a_shifted_set_takes_the_class_numbers_and_the_scale_of_the_data(tmp_path):
    names, x = np.array(["a", "b", "c"] * 10), np.arange(30.0)[:, None] % 3
    np.savez(tmp_path / "home.npz", x=x, y=names)
    np.savez(tmp_path / "away.npz", x=x[names != "a"] + 1, y=names[names != "a"])
    home, away = (data.load(tmp_path / name) for name in ("home.npz", "away.npz"))
    task = gradients.ShiftedData(home, away, standardise=True)
    known, new, control = task.probes(np.array([True, False]), 1, seed=0)
    torch.testing.assert_close(new.x[:, 0], new.y / home.train.x.std())
    torch.testing.assert_close(known.x[:, 0], (known.y - 1) / home.train.x.std())
    assert len(known) == len(new) == len(control) == 3
    assert len(next(task.stream(np.array([True, True]), 100, 0))[0]) == 40
    with pytest.raises(ValueError, match="has the class 'a'"):
        gradients.ShiftedData(away, home)
