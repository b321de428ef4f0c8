"""Hugging Face's own classes, with tiny random weights."""

import sys

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance, models, partition, probing, tracking, training

TOKENS = torch.randint(1, 30, (12, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) < 3 + torch.arange(12)[:, None] % 7).long()


def gpt():
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=8, n_layer=1, n_head=2, initializer_range=1.0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_language_model_has_the_librarys_own_loss():
    model, inputs = gpt(), {"input_ids": TOKENS, "attention_mask": MASK}
    labels = TOKENS.where(MASK > 0, -100)
    answers = labels.where(torch.arange(9) > 1, -100)  # The prompt is not scored.
    for data, given in [
        (inputs, labels),
        (inputs | {"labels": TOKENS}, labels),
        (inputs | {"labels": answers}, answers),
        (DataLoader(TensorDataset(TOKENS, MASK, labels), 5), labels),
        ((TOKENS[:, :-1], TOKENS[:, 1:]), None),
    ]:
        own = model(TOKENS, labels=TOKENS) if given is None else model(**inputs, labels=given)
        found = tracking.Tracker(model, data, "performance").result["performance"]
        assert found.train_perplexity.item() == pytest.approx(own.loss.exp().item(), rel=1e-4)


def test_a_masked_language_model_is_not_shifted():
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=8, n_layers=1, n_heads=2, hidden_dim=8
    )
    model = transformers.DistilBertForMaskedLM(config).eval()
    batch = {"input_ids": TOKENS, "attention_mask": MASK, "labels": TOKENS.where(MASK > 0, -100)}
    found = training.evaluate(model, batch, batch_size=5)
    assert found["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_an_encoder_and_decoder_have_the_librarys_own_loss():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    batch = {"input_ids": TOKENS, "attention_mask": MASK, "labels": TOKENS.flip(1)}
    found = training.evaluate(model, batch)
    assert found["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_the_layer_matrix_is_the_same_at_two_lengths():
    model, wider = gpt(), torch.nn.ZeroPad1d((0, 4))
    short, long = (
        guidance.compare_layers(model, model, {"input_ids": x, "attention_mask": mask}).similarity
        for x, mask in [(TOKENS, MASK), (wider(TOKENS), wider(MASK))]
    )
    assert abs(short - long).max() < 1e-4


def test_an_image_model_states_its_normalisation_in_its_folder(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    model = transformers.ResNetForImageClassification.from_pretrained(tmp_path)
    assert models.stated_normalisation(model) is None
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.5], "image_std": [0.2]}')
    assert models.stated_normalisation(model) == ((0.5,), (0.2,))


def test_reinitialising_draws_as_the_library_does():
    model = gpt()
    model.config.initializer_range = 0.02
    before = [p.clone() for p in model.parameters() if p.ndim > 1]
    after = [p for p in models.reinitialise(model).parameters() if p.ndim > 1]
    assert not any(map(torch.equal, before, after))
    assert model.transformer.wpe.weight.std().item() == pytest.approx(0.02, rel=0.1)


def small(kind, config, **sizes):
    torch.manual_seed(0)
    return getattr(transformers, kind)(getattr(transformers, config)(vocab_size=30, **sizes)).eval()


BART = {"d_model": 8, "init_std": 0.5, "encoder_ffn_dim": 12, "decoder_ffn_dim": 12}
BART |= {"encoder_layers": 1, "decoder_layers": 1}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "decoder_start_token_id": 0}
GPT = {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, "pad_token_id": 2}
LLAMA = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "pad_token_id": 2}
LLAMA |= {"num_attention_heads": 2, "initializer_range": 0.5}
READERS = {
    "BartForSequenceClassification": ("BartConfig", BART, "right"),
    "BartForConditionalGeneration": ("BartConfig", BART, "right"),
    "T5ForConditionalGeneration": ("T5Config", T5, "right"),
    "GPT2ForSequenceClassification": ("GPT2Config", GPT, "right"),
    "LlamaForSequenceClassification": ("LlamaConfig", LLAMA, "left"),
}


@pytest.mark.parametrize("kind", READERS)
def test_padded_texts_are_read_as_each_is_alone(kind):
    config, sizes, side = READERS[kind]
    model = small(kind, config, **sizes)
    pad, ends = model.config.pad_token_id, [model.config.eos_token_id] if "GPT" not in kind else []
    texts = [
        torch.tensor([*t[m > 0].clamp(min=3), *ends]) for t, m in zip(TOKENS, MASK, strict=True)
    ]
    labels = [t[: 2 + i % 3] if "Generation" in kind else t[:1] % 2 for i, t in enumerate(texts)]

    def collate(rows):
        x, y = zip(*rows, strict=True)
        mask = pad_sequence([*map(torch.ones_like, x)], True, 0, side)
        batch = {"input_ids": pad_sequence(x, True, pad, side), "attention_mask": mask}
        return batch | {"labels": pad_sequence(y, True, -100).squeeze(1)}

    rows = [*zip(texts, labels, strict=True)]
    singles = [collate([row]) for row in rows]
    options = {"radius": 0.5, "at": probing.first_embedding(model)}
    alone = [partition.local_complexity(model, one, **options).crossings.sum() for one in singles]
    own = model(**collate(rows)).loss.item()
    for data in (collate(rows), DataLoader(rows, 5, collate_fn=collate), singles):
        found = tracking.Tracker(model, data, "performance").result["performance"]
        assert found.train_loss.item() == pytest.approx(own, rel=1e-4)
        counted = partition.local_complexity(model, data, **options).crossings.sum()
        assert counted == pytest.approx(sum(alone).item(), abs=2)


def test_without_a_mask_a_language_models_end_token_counts_though_it_also_pads():
    model, x = small("LlamaForCausalLM", "LlamaConfig", **LLAMA), TOKENS.where(TOKENS > 8, 2)
    own = model(x, labels=x).loss.item()
    assert training.evaluate(model, x)["loss"] == pytest.approx(own, rel=1e-5)


def test_without_a_mask_the_config_tells_the_padding():
    model = small("GPT2ForSequenceClassification", "GPT2Config", **GPT)
    assert torch.equal(probing.real_positions(model, (TOKENS + 2).where(MASK > 0, 2)), MASK > 0)


@pytest.mark.parametrize("kind", ["BartForSequenceClassification", "GPT2ForSequenceClassification"])
@pytest.mark.parametrize("padding", [None, 0])
def test_a_factorys_model_is_fitted_to_padded_texts(tmp_path, monkeypatch, kind, padding):
    config, sizes, _ = READERS[kind]
    source = (
        f"import transformers as t\nmake = lambda: t.{kind}(t.{config}(vocab_size=30, **{sizes}))"
    )
    (tmp_path / "hf.py").write_text(source)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    options = {"vocabulary": 30, "padding": padding, "device": "cpu"}
    model = models.build(f"{tmp_path}/hf.py:make", (6,), 3, **options).eval()
    text = [7, 8, 2] if "Bart" in kind else [7, 8, 9]
    filler = getattr(transformers, config)(**sizes).pad_token_id if padding is None else padding
    torch.testing.assert_close(*(model(torch.tensor([text + [filler] * n])) for n in (0, 3)))
