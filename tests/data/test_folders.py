from itertools import islice

import pytest
import torch
from PIL import Image
from torchvision import transforms

from analysis import data, models, training
from analysis.runtime import derive_seed, seeded


def test_a_folder_streams_central_crops_with_their_classes(imagenet):
    images = data.load(imagenet, image_size=8)
    assert (images.classes, images.shape) == (["n00", "n01"], (3, 8, 8))
    assert (len(images.train), len(images.test)) == (16, 8)
    state = torch.get_rng_state()
    batches = list(images.train.sample(11, seed=0).batches(4))
    assert [tuple(x.shape) for x, _ in batches] == [(4, 3, 8, 8), (4, 3, 8, 8), (3, 3, 8, 8)]
    assert all(x.mean((1, 2, 3)).round().equal(y.float()) for x, y in batches)
    assert torch.get_rng_state().equal(state)


def test_training_batches_are_full_varied_and_the_same_with_threads(imagenet, monkeypatch):
    train = data.load(imagenet, image_size=8).train

    def drawn(seed):
        return [*map(torch.cat, zip(*islice(train.training_batches(5, seed), 7), strict=True))]

    x, y = drawn(seed=1)
    assert len(x.unique(dim=0)) == 35
    assert x.mean((1, 2, 3)).round().equal(y.float())
    assert not drawn(seed=2)[1].equal(y)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert drawn(seed=1)[0].equal(x)


def test_a_training_crop_is_the_one_that_torchvision_draws(imagenet):
    one = data.load(imagenet, image_size=8).train[:1]
    crop = transforms.Compose([transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()])
    for epoch, (x, _) in enumerate(islice(one.training_batches(1, seed=0), 6)):
        with seeded(derive_seed(0, "crop", epoch, 0)), Image.open(one.paths[0]) as image:
            assert x[0].equal(transforms.ToTensor()(crop(image.convert("RGB"))))


def test_a_stream_is_standardised_and_trained_on(imagenet):
    images = data.load(imagenet, image_size=8).standardised()
    deviation, mean = torch.std_mean(images.train.in_memory().x, (0, 2, 3))
    torch.testing.assert_close([mean, deviation], [torch.zeros(3), torch.ones(3)])
    model = models.build("mlp", images.shape, 2, device="cpu")
    training.train(model, images.train, steps=6, batch_size=8)
    assert training.evaluate(model, images.test)["accuracy"] == 1


def test_a_broken_image_is_named(imagenet):
    (imagenet / "val" / "n01" / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(ValueError, match=r"cut\.jpg is missing or is not a whole image"):
        data.load(imagenet, image_size=8).test.in_memory()


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("val/loose.JPEG", "a folder of images for each class"),
        ("val/n07/1.png", "'n07' has no training examples"),
        ("train/n07/notes.txt", "n07 holds no images"),
    ],
)
def test_a_folder_in_another_layout_is_refused(imagenet, stray, message):
    (imagenet / stray).parent.mkdir(exist_ok=True)
    (imagenet / stray).touch()
    with pytest.raises(ValueError, match=message):
        data.load(imagenet)


def test_a_stream_gives_its_tensor_on_request_if_that_fits(imagenet, monkeypatch):
    images = data.load(imagenet, image_size=8)
    assert images.test.x.shape == (8, 3, 8, 8)
    monkeypatch.setattr("analysis.runtime.free_memory", lambda device: 1000)
    with pytest.raises(ValueError, match="Lower image_size"):
        _ = images.train.x
