"""Given weights are fed as they were trained, and an untrained control has none of them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from analysis import catalogue, data, models, training
from analysis.models.normalisation import IMAGENET
from analysis.notebook import definitions

FACTORIES = """
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 1))

def loaded():
    model = plain()
    model.load_state_dict(torch.load("raw.pt"))
    return model

def stating():
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    model.pretrained_cfg = {"mean": (0.1, 0.2, 0.3), "std": (1, 2, 4)}
    return model
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Bright and brighter images, and weights that tell them apart on raw pixels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    level = np.random.default_rng(0).choice([230, 231, 232, 233, 234, 235], 300)
    x = np.broadcast_to(level[:, None, None], (300, 4, 4)).astype(np.uint8)
    np.savez("light.npz", x=x, y=level > 230)
    np.savez("levels.npz", x=x, y=level / 255 - 230.5 / 255)
    Path("mine.py").write_text(FACTORIES)
    torch.save(
        {"1.weight": torch.full((1, 16), 1 / 16), "1.bias": torch.tensor([-230.5 / 255])}, "raw.pt"
    )


def setting(notebook="compare_architectures", **given):
    path, own = catalogue.find(notebook), {"dataset": "light.npz", "device": "cpu"}
    own |= {"rivals": ["wide_fcn"]} if notebook == "compare_architectures" else {}
    return definitions.load(path, catalogue.cells(path), own | given).now()


def score(p, **start):
    return training.evaluate(p.build(p.model, **start), p.data.standardised().test)[p.score]


@pytest.mark.parametrize("dataset", ["light.npz", "levels.npz"])
@pytest.mark.parametrize(
    "given", [{"model": "mine.py:plain", "weights": "raw.pt"}, {"model": "mine.py:loaded"}]
)
def test_weights_for_raw_inputs_are_refused_and_then_fed_so(given, dataset):
    given = given | {"task": "regression" if dataset == "levels.npz" else None}
    with pytest.raises(ValueError, match="with input_scale raw"):
        setting(dataset=dataset, **given)
    for scale in ("raw", "0, 1"):
        p = setting(dataset=dataset, input_scale=scale, **given)
        assert score(p) == pytest.approx(1, abs=1e-3)
        assert not any("input_scale" in note for note in p.record.notes)


@pytest.mark.parametrize(
    "given", [{"model": "mine.py:plain", "weights": "raw.pt"}, {"model": "mine.py:loaded"}]
)
def test_an_untrained_control_has_no_loaded_weights(given):
    p = setting(input_scale="raw", **given)
    assert (p.build(p.model)[1].weight == 1 / 16).all()
    assert not (p.build(p.model, untrained=True)[1].weight == 1 / 16).any()


def test_a_stated_normalisation_reaches_the_first_layer():
    p, received = setting(model="mine.py:stating"), []
    network = p.build(p.model)
    network[0].register_forward_pre_hook(lambda _, args: received.append(args[0]))
    network(p.data.standardised().test.x)
    mean, deviation = torch.tensor([[0.1, 0.2, 0.3], [1, 2, 4]])[..., None, None]
    torch.testing.assert_close(received[0], (p.data.test.x - mean) / deviation)


def test_torchvision_states_imagenets():
    with torch.device("meta"):
        from torchvision.models import ResNet18_Weights, resnet18

        assert models.stated_normalisation(nn.Sequential(resnet18())) == IMAGENET
    own = ResNet18_Weights.DEFAULT.transforms()
    assert (tuple(own.mean), tuple(own.std)) == IMAGENET


@pytest.mark.parametrize(
    ("scale", "message"), [("0.5", "the means and then"), ("0,0,1,1", "1 channels")]
)
def test_a_scale_that_cannot_apply_is_refused(scale, message):
    with pytest.raises(ValueError, match=message):
        setting(model="mine.py:plain", weights="raw.pt", input_scale=scale)


@pytest.mark.parametrize("notebook", ["geometry_bias", "partition_density"])
def test_on_texts_no_padding_stands_among_the_inputs(notebook):
    rows = [
        f"{' '.join(['so'] * (1 + i % 10))} {['bad', 'good'][i % 2]},{i % 2}" for i in range(200)
    ]
    Path("texts.csv").write_text("\n".join(["text,label", *rows]))
    short, long = (
        setting(notebook, dataset="texts.csv", model="transformer", text_length=n) for n in (6, 30)
    )
    assert torch.equal(short.data.train.x, long.data.train.x)
    vectors = long.data.train.x.flatten(0, 1).unique(dim=0)
    assert len(vectors) <= len(data.load("texts.csv").vocabulary) - 2  # Nor is any word unknown.
