"""Models from torchvision and from the user's own files, and their weights."""

import argparse
import os
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from analysis import models, training

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from torch import nn

@dataclass
class Sizes:
    hidden: int = 6

def ten():
    first = nn.Linear(12, Sizes().hidden)
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 10))

def told(input_shape, num_classes, depth=1):
    return nn.Sequential(nn.Conv2d(input_shape[0], num_classes, input_shape[1:]), nn.Flatten())

def headless():
    return told((1, 3, 4), 7)

def needy(hidden): ...

def lazy():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.ReLU(), nn.Linear(4, 2))

def bare():
    return nn.Linear(12, 9)

class Reader(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.words, self.head = nn.Embedding(vocab_size, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask=None):
        return {"logits": self.head((self.words(input_ids) * attention_mask[..., None]).sum(1))}

instance = ten()
"""
X = torch.rand(5, 1, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my nets").mkdir()
    (tmp_path / "my nets" / "nets.py").write_text(SOURCE)
    (tmp_path / "importable_nets.py").write_text(SOURCE)


def build(factory, outputs=3, **options):
    name = f"my nets/nets.py:{factory}"
    return models.build(name, X.shape[1:], outputs, device="cpu", **options).eval()


@pytest.mark.parametrize("factory", ["ten", "told", "lazy", "bare"])
def test_a_factory_is_fitted_to_the_data_and_draws_new_weights_each_time(factory):
    first, second = build(factory), build(factory)
    assert first(X).shape == (5, 3)
    assert not torch.equal(first(X), second(X))
    assert build(factory, (3, 2))(X).shape == (5, 3, 2)


def test_an_adapted_model_keeps_its_layer_names_and_its_function():
    adapted = models.build("importable_nets:ten", X.shape[1:], 10, device="cpu").eval()
    plain = sys.modules.pop("importable_nets").ten().eval()
    plain.load_state_dict(adapted.state_dict())
    assert torch.equal(adapted(X), plain(X.flatten(1)))


def test_an_edited_file_is_read_again(tmp_path):
    file, before = tmp_path / "my nets" / "nets.py", build("bare", 9)
    file.write_text(SOURCE.replace("nn.Linear(12, 9)", "nn.Linear(12, 9, bias=False)"))
    os.utime(file, ns=(0, file.stat().st_mtime_ns + 1))
    assert (len([*before.parameters()]), len([*build("bare", 9).parameters()])) == (2, 1)


def test_a_token_model_gets_its_vocabulary_and_a_mask():
    reader = models.build("my nets/nets.py:Reader", (4,), 3, vocabulary=7, padding=1, device="cpu")
    assert reader.words.num_embeddings == 7
    padded, short = (reader(torch.tensor([row])) for row in ([0, 6, 1, 1], [0, 6]))
    torch.testing.assert_close(padded, short)


@pytest.mark.parametrize("name", ["torchvision:resnet18", "squeezenet1_1"])
def test_torchvision_models_take_small_grey_images(name):
    model = models.build(name, (1, 14, 14), 4, device="cpu").eval()
    assert model(torch.rand(2, 1, 14, 14)).shape == (2, 4)
    assert type(model).__module__.startswith("torchvision")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build("tne"), "Did you mean 'ten'"),
        (lambda: build("instance"), "builds a new model each time"),
        (lambda: build("needy"), "needs the argument 'hidden'"),
        (lambda: build("Sizes"), "must return a torch.nn.Module"),
        (lambda: build("headless"), "take the argument num_classes"),
        (lambda: build("ten", width=3), "zoo models only"),
        (lambda: models.build("my nets/nets.py:ten", (5,), 2), r"floats of shape \(5,\)"),
        (lambda: models.build("nets.py:ten", (5,), 2), "no model file"),
        (lambda: models.build("no_such_package:net", (5,), 2), "Importing no_such_package fails"),
        (lambda: models.build("resnet43", (5,), 2), "Did you mean 'resnet34'"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


SAVED_AS = {
    "plain.pt": lambda s: s,
    "parallel.pth": lambda s: prefixed(s, "module."),
    "compiled.pt": lambda s: {"model": prefixed(s, "module._orig_mod."), "epoch": 3},
    "tutorial.tar": lambda s: {"model_state_dict": s, "optimizer_state_dict": {"state": {}}},
    "lightning.ckpt": lambda s: {"state_dict": prefixed(s, "net.") | {"loss.weight": X}},
    "arguments.pt": lambda s: {"state_dict": s, "args": argparse.Namespace(lr=0.1)},
    "own key.bin": lambda s: {"encoder": s, "step": 1},
    "model.safetensors": lambda s: prefixed(s, "module."),
}


@pytest.mark.parametrize("file", SAVED_AS)
def test_weights_load_however_they_were_saved(file):
    source = build("ten")
    (save_file if file.endswith("safetensors") else torch.save)(
        SAVED_AS[file](source.state_dict()), file
    )
    assert torch.equal(build("ten", weights=file)(X), source(X))
    other_classes = build("ten", 2, weights=file)
    assert torch.equal(other_classes[0].weight, source[0].weight)
    assert other_classes(X).shape == (5, 2)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda s: {"state_dict": s, "trap": Trap()}, "never unpickled"),
        (lambda s: nn.Linear(1, 1), "never unpickled"),
        (
            lambda s: {"student": s, "teacher": s | {"1.bias": s["1.bias"] + 1}},
            "several sets of weights",
        ),
        (lambda s: s | {"0.weight": X}, r"has '0.weight' as \[5, 1, 3, 4\], not \[6, 12\]"),
        (lambda s: s | {"extra": X}, "'extra', which the model has not"),
        (lambda s: {k: v for k, v in s.items() if k != "1.bias"}, "lacks '1.bias'"),
        (lambda s: [1, 2], "holds no state dict"),
    ],
)
def test_unfit_weights_are_refused_and_nothing_in_them_runs(tmp_path, contents, message):
    torch.save(contents(build("ten").state_dict()), "weights.pt")
    for outputs in (3, 2):
        with pytest.raises(ValueError, match=message):
            build("ten", outputs, weights="weights.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("ending", "classes", "probabilities"),
    [
        ("nn.Linear(12, 1)", 2, lambda out: torch.cat([1 - out.sigmoid(), out.sigmoid()], 1)),
        ("nn.Linear(12, 1), nn.Sigmoid()", 2, lambda out: torch.cat([1 - out, out], 1)),
        ("nn.Linear(12, 3), nn.Softmax(1)", 3, lambda out: out),
    ],
)
def test_one_logit_or_probabilities_become_logits_and_keep_their_layer(
    tmp_path, ending, classes, probabilities
):
    (tmp_path / "ends.py").write_text(
        f"from torch import nn\nmake = lambda: nn.Sequential({ending})"
    )
    model = models.build("ends.py:make", (12,), classes, device="cpu")
    own = nn.Sequential(*model)(X.flatten(1))
    torch.testing.assert_close(model(X.flatten(1)).softmax(1), probabilities(own))


def test_the_head_is_the_layer_that_made_the_logits(tmp_path):
    (tmp_path / "two.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.head, self.extra = nn.Linear(12, 9), nn.Linear(12, 9)\n"
        "    def forward(self, x):\n"
        "        return {'logits': self.head(x), 'projection': self.extra(x)}\n"
    )
    model = models.build("two.py:Net", (12,), 4, device="cpu")
    assert (model.head.out_features, model.extra.out_features) == (4, 9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_auxiliary_heads_trains():
    model = models.build("inception_v3", (1, 3, 4), 2, device="cpu")
    before = model.fc.weight.clone()
    training.train(model, (X[:2], torch.arange(2)), steps=1)
    assert not torch.equal(model.fc.weight, before)
