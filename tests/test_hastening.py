"""The quicker training step is the plain one, and leaves an ordinary model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from analysis import hastening, models, training

SOURCE = torch.Generator().manual_seed(0)
X, Y = torch.randn(12, 2, 6, 6, generator=SOURCE, dtype=torch.float64), torch.arange(12) % 3


def plainly_trained(model, optimizer):
    update = training.OPTIMIZERS[optimizer](model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(5):
        update.zero_grad()
        cross_entropy(model(X), Y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        update.step()
    return model.state_dict()


def trained(model, optimizer, **options):
    options |= {"steps": 5, "lr": 0.01, "weight_decay": 0.1, "clip": 0.5, "optimizer": optimizer}
    training.train(model, [(X, Y)], **options)
    return model.state_dict()


@pytest.mark.parametrize("optimizer", training.OPTIMIZERS)
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet", "small_vit"])
def test_it_gives_the_weights_of_a_plain_loop(name, optimizer):
    model = models.build(name, X.shape[1:], 3, device="cpu").double()
    for weight in model.parameters():  # Or Adam blows up rounding where the true gradient is 0.
        weight.data += 0.1 * torch.randn_like(weight)
    assert len(hastening.Weights(model).tensors) == 1
    expected = plainly_trained(copy.deepcopy(model), optimizer)
    torch.testing.assert_close(trained(model, optimizer), expected)
    assert len({w.untyped_storage().data_ptr() for w in model.parameters()}) == len(
        [*model.parameters()]
    )


def test_a_measure_may_do_what_it_likes_with_the_model():
    def meddle(model):
        model.zero_grad()
        for weight in model.parameters():
            weight.data = weight.data.clone()
        return {}

    model = models.build("mlp", X.shape[1:], 3, device="cpu").double()
    expected = plainly_trained(copy.deepcopy(model), "adam")
    torch.testing.assert_close(trained(model, "adam", measure=meddle, at=range(6)), expected)


def test_a_model_of_your_own_keeps_its_unused_weights_and_its_layout():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head, self.spare = nn.Conv2d(2, 2, 3), nn.Linear(32, 3), nn.Linear(2, 2)

        def forward(self, x):
            return self.head(self.conv(x).view(len(x), -1))

    model = Own().double()
    expected = plainly_trained(copy.deepcopy(model), "adamw")
    torch.testing.assert_close(trained(model, "adamw"), expected)
