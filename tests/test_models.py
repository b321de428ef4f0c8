import pytest
import torch

from analysis import models


@pytest.mark.parametrize("shape", [(1, 14, 14), (3, 9, 20), (2, 1, 1)])
@pytest.mark.parametrize("name", models.ZOO)
def test_every_model_adapts_to_the_data(name, shape):
    x = torch.randn(4, *shape)
    assert models.build(name, shape, 7, device="cpu")(x).shape == (4, 7)
    assert models.build(name, shape, (5, 2), width=3, depth=1, device="cpu")(x).shape == (4, 5, 2)


def test_he_initialisation_has_variance_two_over_fan_in():
    layer = models.build("mlp", (400,), 2, init="he").dense1
    assert layer.weight.var().item() == pytest.approx(2 / 400, rel=0.03)
    assert not layer.bias.any()


def test_a_convolutional_model_refuses_a_table():
    with pytest.raises(ValueError, match="Choose 'mlp'"):
        models.build("cnn", (30,), 2)
