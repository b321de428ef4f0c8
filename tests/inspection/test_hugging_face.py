"""Tiny random models label texts one by one through their library. Their score must then be 1."""

import os
import random
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import analysis
from analysis import catalogue
from analysis.models import published
from analysis.notebook import definitions

WORDS = ["sun", "rain", "wind", "snow", "fog", "hail", "mist"]
SPECIAL = ["<unk>", "<s>", "</s>", "<fill>"]
SHARED = {"vocab_size": 11, "id2label": {0: "wet", 1: "dry", 2: "cold"}}
ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ENCODER |= SHARED | {"initializer_range": 1.0}
GPT = SHARED | {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
BART = {
    f"{side}coder_{name}": 2
    for side in ("en", "de")
    for name in ("layers", "attention_heads", "ffn_dim")
}
BART |= SHARED | {"d_model": 8, "init_std": 1.0, "pad_token_id": 3}
XLNET = SHARED | {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "initializer_range": 1.0}
WITH_TYPES = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}

# A configuration, the tokenizer's template, and its other settings.
CASES = {
    "no pad token": (hf.GPT2Config(**GPT), "$A", {}),
    "types of zero": (hf.GPT2Config(**GPT), "$A", WITH_TYPES),
    "left padding": (
        hf.GPT2Config(**GPT, pad_token_id=3),
        "$A",
        {"pad_token": "<fill>", "padding_side": "left"},
    ),
    "pads with its end": (
        hf.LlamaConfig(**ENCODER, pad_token_id=2),
        "<s> $A </s>",
        {"pad_token": "</s>"},
    ),
    "needs its end": (hf.BartConfig(**BART), "<s> $A </s>", {"pad_token": "<fill>"}),
    "token types": (
        hf.XLNetConfig(**XLNET, pad_token_id=3),
        "$A </s> <s>:2",
        {"pad_token": "<fill>", "padding_side": "left", **WITH_TYPES},
    ),
    "few positions": (
        hf.BertConfig(**ENCODER, max_position_embeddings=8),
        "<s> $A",
        {"pad_token": "<fill>"},
    ),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    published._load.cache_clear()
    random.seed(0)


def tokenizer_with(template, **settings):
    inner = Tokenizer(models.WordLevel({t: i for i, t in enumerate(SPECIAL + WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)


@torch.no_grad()
def write_its_answers(model, tokenizer, names=SHARED["id2label"], longest=99):
    texts = [" ".join(random.choices(WORDS, k=random.randint(2, 11))) for _ in range(120)]
    inputs = [tokenizer(t, return_tensors="pt", truncation=True, max_length=longest) for t in texts]
    logits = torch.cat([model.eval()(**one).logits for one in inputs])
    if isinstance(model, hf.BertForSequenceClassification):  # Or it gives one answer to everything.
        model.classifier.bias -= logits.mean(0)
        logits -= logits.mean(0)
    labels = [names[i] for i in logits.argmax(1).tolist()]
    pd.DataFrame({"text": texts, "label": labels}).to_csv("texts.csv", index=False)
    return texts, logits.argmax(1)


def by_the_notebook(name):
    path = catalogue.find("inspect_model")
    given = {"model": name, "dataset": "texts.csv", "n_points": 8}
    return definitions.load(path, catalogue.cells(path), given).experiments["performance"].run()


@pytest.mark.parametrize("case", CASES)
def test_texts_are_fed_as_their_library_would(case):
    config, template, settings = CASES[case]
    model = hf.AutoModelForSequenceClassification.from_config(config)
    tokenizer = tokenizer_with(template, **settings)
    write_its_answers(model, tokenizer, longest=8 if case == "few positions" else 99)
    for part in (model, tokenizer):
        part.save_pretrained("net")
    assert by_the_notebook("net").test_accuracy == 1
    loaded = hf.AutoModelForSequenceClassification.from_pretrained("net")
    found = analysis.inspect(loaded, "texts.csv", n_points=16)
    assert found["performance"].test_accuracy == 1


def test_the_loader_pads_as_the_tokenizer_does():
    tokenizer = tokenizer_with("<s> $A", pad_token="<fill>", padding_side="left")
    tokenizer.save_pretrained("words")
    texts = ["sun", "rain wind fog"] * 3
    for tokens in (tokenizer, "words", "words/tokenizer.json"):
        found = analysis.data.load(((texts, [0, 1] * 3),) * 2, tokens=tokens)
        assert found.test.x.tolist() == tokenizer(texts, padding=True)["input_ids"]


def test_a_tokenizer_in_python_and_a_folder_with_a_colon():
    folder = str(Path("net").absolute()) if os.name == "nt" else "D:/net"
    model = hf.BertForSequenceClassification(hf.BertConfig(**ENCODER | {"vocab_size": 384}))
    write_its_answers(model, tokenizer := hf.ByT5Tokenizer())
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    assert by_the_notebook(folder).test_accuracy == 1


def test_a_batch_keeps_its_mask_where_the_pad_token_is_also_real():
    config, template, settings = CASES["pads with its end"]
    model, tokenizer = (
        hf.LlamaForSequenceClassification(config),
        tokenizer_with(template, **settings),
    )
    texts, y = write_its_answers(model, tokenizer)
    batch = {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": y}
    assert analysis.inspect(model, batch, n_points=16)["performance"].test_accuracy == 1


def test_a_model_without_its_tokenizer_is_refused():
    model = hf.BertForSequenceClassification(hf.BertConfig(**ENCODER))
    write_its_answers(model, tokenizer := tokenizer_with("<s> $A"))
    with pytest.raises(ValueError, match="Give its tokenizer"):
        analysis.inspect(model, "texts.csv")
    found = analysis.inspect(model, "texts.csv", tokens=tokenizer, n_points=16)
    assert found["performance"].test_accuracy == 1


def test_an_adapter_brings_its_own_head_to_its_base():
    tokenizer = tokenizer_with("<s> $A", pad_token="<fill>")
    for part in (hf.BertModel(hf.BertConfig(**ENCODER | {"id2label": None})), tokenizer):
        part.save_pretrained("base")
    base = hf.AutoModelForSequenceClassification.from_pretrained("base", num_labels=4)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    write_its_answers(model := peft.get_peft_model(base, lora), tokenizer, names=range(4))
    model.save_pretrained("adapter")
    assert by_the_notebook("adapter").test_accuracy == 1
    assert analysis.inspect(model, "texts.csv", n_points=16)["performance"].test_accuracy == 1


def test_labels_go_by_their_numbers():
    config = hf.BertConfig(**ENCODER)
    config.id2label = {"2": "cold", "0": "wet", "1": "dry"}
    labels = published.described(hf.BertForSequenceClassification(config), False).labels
    assert labels == [["wet"], ["dry"], ["cold"]]


@pytest.mark.parametrize(
    ("name", "library"),
    [("hf-hub:timm/a.b", "timm"), ("hf_hub:me/a", "timm"), ("me/a", "hf"), ("me.py:a", None)],
)
def test_a_name_tells_its_library(name, library):
    assert published.library_of(name) == library
