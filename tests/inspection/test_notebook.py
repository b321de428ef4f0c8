"""`analysis inspect` on each kind of model. The libraries' own are tiny, and lie in folders."""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

import analysis
from analysis import catalogue, inspection, training
from analysis.cli import main
from analysis.models import published
from analysis.notebook import definitions

MINE = """
from torch import nn

def make():
    return nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path.copy())
    published._load.cache_clear()


def reading(name, **given):
    path = catalogue.find("inspect_model")
    study = definitions.load(path, catalogue.cells(path), given | {"n_points": 8})
    return study.experiments[name].run()


performance = partial(reading, "performance")


def folder_of(*classes):
    """Its test images with their classes' places."""
    source, tests = np.random.default_rng(0), []
    for i in range(48):
        path = Path("photos", "test" if i < 32 else "train", classes[i % 2], f"{i}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = source.integers(256, size=(2, 3, 3), dtype=np.uint8)
        (image := Image.fromarray(pixels).resize((40 + i, 50))).save(path)
        tests += [(image, i % 2)] * (i < 32)
    return tests


def assert_as_directly(found, logits, outputs, tests):
    y, predicted = torch.tensor([label for _, label in tests]), logits[:, outputs].argmax(1)
    assert 0 < predicted.sum() < len(y)
    assert found.matched_accuracy == (predicted == y).double().mean().item()
    is_right = logits.argmax(1) == torch.tensor(outputs)[y]
    assert found.test_accuracy == is_right.double().mean().item()
    assert found.confusion.sel(predicted="another label").sum() == sum(
        best not in outputs for best in logits.argmax(1).tolist()
    )


def balanced(head, logits, outputs):
    """Move the head's bias so that random weights name both classes."""
    head.bias.data[outputs] -= logits[:, outputs].median(0).values + torch.tensor([0, 1e-6])


@torch.no_grad()
def test_a_timm_model_gets_its_own_crops_and_labels():
    tests, model = folder_of("cat", "dog"), timm.create_model("test_resnet", num_classes=3).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.6}
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([prepare(image) for image, _ in tests])
    balanced(model.fc, model(x), [2, 0])
    timm.models._hub.save_for_hf(
        model, "net", {"label_names": ["dog", "eel", "cat"]}, safe_serialization=True
    )
    with torch.enable_grad():
        found = performance(model="timm:net", dataset="photos")
    assert_as_directly(found, model(x), [2, 0], tests)
    with torch.enable_grad():
        loaded = timm.create_model("local-dir:net", pretrained=True)
        assert analysis.inspect(loaded, "photos", n_points=8)["performance"].confusion.equals(
            found.confusion
        )


@torch.no_grad()
def test_a_torchvision_name_gets_its_weights_crops_and_labels(monkeypatch):
    tests, model = folder_of("goldfish", "tench"), torchvision.models.shufflenet_v2_x0_5()
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    x = torch.stack([weights.transforms()(image) for image, _ in tests])
    torch.optim.swa_utils.update_bn([x], model)
    balanced(model.fc, model.eval()(x), [1, 0])
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: model.state_dict())
    with torch.enable_grad():
        found = performance(model="shufflenet_v2_x0_5", dataset="photos")
    assert_as_directly(found, model(x), [1, 0], tests)


@pytest.mark.slow
def test_a_hugging_face_classifier_of_texts_goes_through_the_command(capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "so", "very", "fit"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(vocab_size=10, id2label={0: "UP", 1: "<b>DOWN"}, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained("net")
    texts = [" ".join(np.random.default_rng(i).choice(words[5:], 3 + i % 9)) for i in range(200)]
    table = pd.DataFrame({"text": texts, "stars": np.arange(200) % 3})
    table.to_csv("reviews.csv", index=False)
    command = ["inspect", "net", "reviews.csv", "--out", "out", "-p", "labels", "stars"]
    assert main(command) == 2 and "label_map '0=UP'" in capsys.readouterr().err
    assert main([*command, "-p", "label_map", "0=<b>down, 1=, 2=up"]) == 0

    test = table.query("stars != 1")
    inputs = tokenizer([*test.text], padding=True, return_tensors="pt", return_token_type_ids=False)
    right = model(**inputs).logits.argmax(1).numpy() == (test.stars == 0)
    result, page = analysis.load("out/inspect_model.nc"), Path("out/index.html").read_text("utf-8")
    assert result["performance"].test_accuracy == pytest.approx(right.mean())
    assert {*result.children} > {"findings", *analysis.inspection.READINGS} - {"duplicates"}
    assert pd.read_csv("out/suspects.csv").source.str.startswith("row ").all()
    assert "- Its accuracy on" in capsys.readouterr().out
    assert (
        "Its accuracy on" in page
        and "<b>" not in page
        and "Not run: duplicates, shift, estimate" in page
    )


@pytest.mark.parametrize("standardised", [False, True])
def test_a_regression_is_scored_on_the_scale_that_it_was_trained_on(standardised):
    x = np.random.default_rng(0).normal([0, 3, -2], [1, 4, 1], (300, 3))
    pd.DataFrame(x, columns=[*"abc"]).assign(y=5 + x @ [1, 0.5, -2]).to_csv(
        "table.csv", index=False
    )
    Path("mine.py").write_text(MINE)
    model, data = runpy.run_path("mine.py")["make"](), analysis.data.load("table.csv")
    data = data.standardised() if standardised else data
    training.train(model, data.train, steps=100, lr=0.02)
    torch.save(model.state_dict(), "mine.pt")
    found = performance(model="mine.py:make", dataset="table.csv", weights="mine.pt")
    x, y = torch.cat([data.train.x, data.test.x]), torch.cat([data.train.y, data.test.y])
    expected = 1 - (model(x)[:, 0] - y).square().mean() / y.var(correction=0)
    assert expected > 0.9 and found.test_r2 == pytest.approx(expected.item(), abs=1e-5)


def test_the_layers_are_compared_with_the_first_checkpoint():
    data = analysis.data.load("fashion-mnist-14")
    model, _ = inspection.trained("example", data, None, "cpu")
    Path("run").mkdir()
    torch.save(model.state_dict(), "run/step_2.pt")
    next(model.parameters()).data /= 4
    torch.save(model.state_dict(), "run/step_1.pt")
    moved = reading("layers", checkpoints="run").moved
    assert moved[0] == pytest.approx(0.75) and not moved[1:].any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "cnn"}, "no trained weights"),
        ({"model": "timm:no_such_net"}, "could not be loaded"),
        ({"label_map": "Coat"}, "must be pairs"),
        (
            {"model": "mlp", "weights": catalogue.SHIPPED / "data/example.safetensors"},
            "does not fit",
        ),
    ],
)
def test_a_wrong_request_says_why(given, message):
    with pytest.raises(ValueError, match=message):
        performance(**given)
