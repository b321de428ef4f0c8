import pickle
import struct
from urllib.error import URLError

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torch.testing import assert_close

from analysis import data

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.integers(256, size=(30, 5, 6, 3), dtype=np.uint8), np.arange(30) % 3
EXPECTED = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255


@pytest.fixture
def load(tmp_path):
    def save_and_load(label=None, **arrays):
        np.savez(tmp_path / "my data.npz", **arrays)
        return data.load(tmp_path / "my data.npz", label=label)

    return save_and_load


def test_the_embedded_data_is_all_of_fashion_mnist():
    fashion = data.load("fashion-mnist-14")
    assert (fashion.shape, fashion.classes[9]) == ((1, 14, 14), "Ankle boot")
    assert fashion.train.y.bincount().tolist() == [6000] * 10
    assert fashion.test.y.bincount().tolist() == [1000] * 10
    assert fashion.train.x.mean() == pytest.approx(0.2860, abs=1e-4)
    assert (fashion.train.x.dtype, fashion.train.x.min(), fashion.train.x.max()) == (
        torch.float32,
        0,
        1,
    )


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES / 255,
        IMAGES.astype(float),
        IMAGES.astype(">i4"),
        IMAGES.astype("uint16") * 257,
    ],
)
@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        LABELS[:, None],
        10.0 * LABELS + 1,
        np.eye(3)[LABELS],
        np.array(["a", "b", "c"])[LABELS],
    ],
)
def test_arrays_as_people_save_them_read_alike(load, images, labels):
    loaded = load(
        X_train=images[:20], y_train=labels[:20], test_images=images[20:], Y_TEST=labels[20:]
    )
    assert_close(torch.cat([loaded.train.x, loaded.test.x]), EXPECTED)
    assert torch.cat([loaded.train.y, loaded.test.y]).tolist() == LABELS.tolist()
    assert len(loaded.classes) == 3


def test_an_unsplit_table_gets_a_repeatable_stratified_split(load):
    table = np.arange(60.0).reshape(30, 2)
    first, again = load(x=table, y=LABELS), load(x=table, y=LABELS)
    assert first.test.y.bincount().tolist() == [2, 2, 2]
    assert torch.equal(first.test.x, again.test.x)
    assert (
        torch.cat([first.train.x, first.test.x])[:, 0].sort().values.tolist()
        == table[:, 0].tolist()
    )


def test_label_chooses_one_array_or_several(load):
    arrays = {"x": IMAGES, "shape": LABELS, "colour": np.array(["red", "blue"] * 15)}
    assert load("colour", **arrays).classes == ["blue", "red"]
    both = load(["shape", "colour"], **arrays)
    assert (both.train.y.shape, both.classes) == ((24, 2), [["0", "1", "2"], ["blue", "red"]])


@pytest.mark.parametrize("images", [IMAGES / 50 - 2, IMAGES / 7, IMAGES.astype("i2") * 9 - 1000])
def test_values_in_no_usual_range_of_pixels_stay(load, images):
    loaded = load(x_train=images, y_train=LABELS, x_test=images[:4], y_test=LABELS[:4])
    assert_close(loaded.train.x, torch.tensor(images).permute(0, 3, 1, 2).float())
    assert loaded.test.x.equal(loaded.train.x[:4])


@pytest.mark.parametrize(("train", "test"), [(IMAGES, IMAGES / 255), (IMAGES / 255, IMAGES * 1.0)])
def test_splits_on_two_usual_scales_are_brought_onto_one(load, train, test):
    loaded = load(x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)
    assert_close([loaded.train.x, loaded.test.x], [EXPECTED, EXPECTED])


@pytest.mark.parametrize("step", [1, -1])
def test_raw_pixels_beside_standardised_ones_are_refused(load, step):
    train, test = [IMAGES, IMAGES / 50 - 2][::step]
    with pytest.raises(ValueError, match="Save them on one scale"):
        load(x_train=train, y_train=LABELS, x_test=test, y_test=LABELS)


def test_standardising_uses_the_training_split_channel_by_channel(load):
    loaded = load(
        x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:4], y_test=LABELS[:4]
    ).standardised()
    assert_close(torch.std_mean(loaded.train.x, (0, 2, 3)), (torch.ones(3), torch.zeros(3)))
    assert_close(loaded.test.x, loaded.train.x[:4])
    assert [len(x) for x, _ in loaded.train.batches(16)] == [16, 14]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, r"no array 'x' among \['pictures'\].*numpy.savez"),
        ({"x": IMAGES, "y": LABELS[:5]}, "30 inputs have labels"),
        ({"x": IMAGES, "y": 0 * LABELS}, "at least two classes"),
        ({"x": IMAGES, "y": LABELS / 2}, "label 1 is 0.5"),
        ({"x": np.where(LABELS == 2, np.nan, 0)[:, None], "y": LABELS}, "input 2 .*NaN"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "never unpickled"),
        ({"x": LABELS, "y": LABELS}, "Give rows"),
    ],
)
def test_a_broken_archive_is_explained(load, arrays, message):
    with pytest.raises(ValueError, match=f"my data.npz.*{message}"):
        load(**arrays)


def test_wrong_names_and_files_are_explained(tmp_path):
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(IMAGES))
    for source, message in [
        ("cifar-11", "Did you mean 'cifar10'"),
        (tmp_path / "missing.npz", "no file or folder"),
        (tmp_path / "pickle.npz", "not a whole .npz"),
        (tmp_path, "a folder of images for each class"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.load(source)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setenv("ANALYSIS_DATA", str(tmp_path))
    for module in ("mnist", "cifar"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.download_and_extract_archive", refuse)
    monkeypatch.setattr("torchvision.datasets.svhn.download_url", refuse)


@pytest.mark.parametrize(
    ("name", "file", "folder"),
    [
        ("MNIST", "train-images-idx3-ubyte.gz", "MNIST/raw"),
        ("Fashion-MNIST", "t10k-labels-idx1-ubyte.gz", "FashionMNIST/raw"),
        ("CIFAR-10", "cifar-10-python.tar.gz", ""),
        ("cifar100", "cifar-100-python.tar.gz", ""),
        ("SVHN", "train_32x32.mat and .*test_32x32.mat", "SVHN"),
    ],
)
def test_without_a_network_the_error_says_where_to_put_the_files(
    offline, tmp_path, name, file, folder
):
    with pytest.raises(ValueError, match=file) as error:
        data.load(name)
    assert f"into {tmp_path / folder}." in str(error.value)


def test_files_put_there_by_hand_are_read(offline, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        header = struct.pack(">4I", 2051, 30, 5, 6)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + IMAGES[..., 0].tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 30) + bytes(LABELS.tolist())
        )
    mnist = data.load("mnist")
    assert_close(mnist.test.x, EXPECTED[:, :1])
    assert mnist.classes == ["0 - zero", "1 - one", "2 - two"]


def test_svhn_is_read_with_its_examples_last_and_ten_for_zero(offline, tmp_path, monkeypatch):
    (folder := tmp_path / "SVHN").mkdir()
    images, digits = IMAGES[:, :, :5], np.arange(30) % 10
    for split, rows in [("train", slice(20)), ("test", slice(20, 30))]:
        arrays = {"X": images[rows].transpose(1, 2, 3, 0), "y": (digits[rows, None] - 1) % 10 + 1}
        savemat(folder / f"{split}_32x32.mat", arrays)
    # torchvision accepts only the checksums of the real files.
    monkeypatch.setattr("torchvision.datasets.svhn.download_url", lambda *_: None)
    monkeypatch.setattr("torchvision.datasets.svhn.check_integrity", lambda *_: True)
    svhn = data.load("svhn")
    assert_close(svhn.train.x, EXPECTED[:20, :, :, :5])
    assert_close(svhn.test.x, EXPECTED[20:, :, :, :5])
    assert [svhn.classes[y] for y in svhn.test.y] == [*"0123456789"]
    assert svhn.also_read == (str(folder),)


def test_tiny_imagenet_is_read_from_its_folder(tiny_imagenet):
    loaded = data.load(tiny_imagenet)
    assert (loaded.shape, loaded.classes, len(loaded.train), len(loaded.test)) == (
        (3, 8, 8),
        ["n00", "n01"],
        16,
        4,
    )
    for split in (loaded.train, loaded.test):
        assert torch.equal(split.x.mean((1, 2, 3)).round().long(), split.y)
    (tiny_imagenet / "val" / "images" / "17.JPEG").write_text("broken")
    with pytest.raises(ValueError, match=r"17\.JPEG is missing or is not a whole image"):
        data.load(tiny_imagenet)


def test_cifar10_16_is_cifar10_averaged_over_squares_of_four_pixels(monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)

    class Downloaded:
        def __init__(self, root, train, download):
            self.data, self.targets, self.classes = pixels, [0, 1] * 10, ["cat", "dog"]

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Downloaded)
    whole, halved = data.load("cifar10").train, data.load("cifar10-16").train
    assert torch.equal(halved.y, whole.y)
    assert (halved.x - torch.nn.functional.avg_pool2d(whole.x, 2)).abs().max() < 0.51 / 255
