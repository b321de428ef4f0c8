import pytest
import torch

from analysis import models


@pytest.mark.parametrize("shape", [(1, 16, 17), (3, 9, 20), (2, 1, 1)])
@pytest.mark.parametrize("name", models.ZOO)
def test_every_model_adapts_to_the_data(name, shape):
    x = torch.randn(4, *shape)
    assert models.build(name, shape, 7, device="cpu")(x).shape == (4, 7)
    assert models.build(name, shape, (5, 2), width=3, depth=1, device="cpu")(x).shape == (4, 5, 2)


@pytest.mark.parametrize(
    ("name", "size"),
    [("lenet", 62_006), ("resnet18", 11_173_962), ("resnet9", 6_575_370), ("vit", 4_046_602)],
)
def test_the_papers_models_have_their_usual_sizes_on_cifar(name, size):
    with torch.device("meta"):
        model = models.build(name, (3, 32, 32), 10, device="cpu")
    assert sum(parameter.numel() for parameter in model.parameters()) == size


@pytest.mark.parametrize("name", models.ZOO)
def test_the_style_reaches_every_layer(name):
    def kinds(**style):
        with torch.device("meta"):
            model = models.build(name, (1, 16, 16), 2, device="cpu", **style)
        return " ".join({type(module).__name__ for module in model.modules()})

    plain = kinds(normalised=False, activation="gelu", pooling="max")
    assert not any(word in plain for word in ("Norm", "ReLU", "AvgPool"))
    assert "Norm" in kinds(normalised=True)


def test_he_initialisation_has_variance_two_over_fan_in():
    layer = models.build("mlp", (400,), 2, init="he").dense1
    assert layer.weight.var().item() == pytest.approx(2 / 400, rel=0.03)
    assert not layer.bias.any()


def test_a_convolutional_model_refuses_a_table():
    with pytest.raises(ValueError, match="Choose 'mlp'"):
        models.build("cnn", (30,), 2)
