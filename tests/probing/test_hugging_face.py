"""Hugging Face's own classes, with tiny random weights."""

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance, models, tracking, training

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


def test_reinitialising_keeps_no_matrix():
    model = gpt()
    before = [p.clone() for p in model.parameters() if p.ndim > 1]
    after = [p for p in models.reinitialise(model).parameters() if p.ndim > 1]
    assert not any(map(torch.equal, before, after))
