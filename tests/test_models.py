from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import get_model

from analysis import models


@pytest.mark.parametrize("shape", [(1, 16, 17), (3, 9, 20), (2, 1, 1)])
@pytest.mark.parametrize("name", models.ZOO)
def test_every_model_adapts_to_the_data(name, shape):
    shape = shape[::2] if name == "cnn1d" else shape
    with torch.device("meta" if name.startswith("imagenet") else "cpu"):
        x, build = torch.randn(4, *shape), partial(models.build, name, shape, device="cpu")
        assert build(7)(x).shape == (4, 7)
        assert build((5, 2), width=3, depth=1)(x).shape == (4, 5, 2)


@pytest.mark.parametrize(
    ("name", "size"),
    [("lenet", 62_006), ("resnet18", 11_173_962), ("resnet9", 6_575_370), ("vit", 4_046_602)],
)
def test_the_papers_models_have_their_usual_sizes_on_cifar(name, size):
    with torch.device("meta"):
        model = models.build(name, (3, 32, 32), 10, device="cpu")
    assert sum(parameter.numel() for parameter in model.parameters()) == size


@pytest.mark.parametrize(
    ("name", "twin"), [("resnet18", "resnet18"), ("resnet50", "resnet50"), ("vit", "vit_b_16")]
)
def test_the_imagenet_models_have_the_sizes_and_cost_of_torchvisions(name, twin):
    def size_and_cost(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.empty(2, 3, 224, 224))
        return sum(p.numel() for p in model.parameters()), counter.get_total_flops()

    with torch.device("meta"):
        ours = models.build(f"imagenet_{name}", (3, 224, 224), 1000, device="cpu")
        assert size_and_cost(ours) == size_and_cost(get_model(twin))


@pytest.mark.parametrize(("name", "passes"), [("resnet50", True), ("plain50", False)])
def test_only_a_shortcut_carries_a_signal_past_a_silenced_block(name, passes):
    block = models.build(f"imagenet_{name}", (3, 8, 8), 2, device="cpu").block2
    block.conv3.weight.data.zero_()
    assert block(torch.randn(2, 256, 2, 2)).any() == passes


@pytest.mark.parametrize("name", models.ZOO)
def test_the_style_reaches_every_layer(name):
    def kinds(**style):
        with torch.device("meta"):
            model = models.build(
                name, (1, 16, 16)[: 3 - (name == "cnn1d")], 2, device="cpu", **style
            )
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


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize(
    ("make", "sees_ahead"),
    [
        (partial(models.Recurrent, depth=3), False),
        (partial(models.LSTM, depth=2), False),
        (partial(models.Transformer, causal=True), False),
        (partial(models.Transformer, causal=True, shared=True), False),
        (models.Transformer, True),
    ],
)
@torch.no_grad()
def test_no_rnn_and_no_causal_transformer_sees_the_future(make, sees_ahead, mode):
    model, tokens = make(7, 5).train(mode == "train"), torch.randint(6, (3, 9))
    for position in range(1, 9):
        changed = tokens.index_fill(1, torch.tensor(position), 6)
        moved = (model(changed) != model(tokens)).any(1)
        assert moved[:, :position].any() == sees_ahead
        assert moved[:, position].all()


@pytest.mark.parametrize("make", [models.Recurrent, models.LSTM, models.Transformer])
def test_padding_does_not_change_the_answer_for_a_sequence(make):
    model, padded = make(3, 4, padding=2), torch.tensor([[0, 1, 1, 2, 2], [1, 0, 0, 1, 0]])
    alone = torch.cat([model(padded[:1, :3]), model(padded[1:])])
    torch.testing.assert_close(model(padded), alone)
    assert alone.shape == (2, 4)
