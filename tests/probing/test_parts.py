"""No part of a batch is dropped in silence."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from analysis import probing, training

X, TABLE, Y = torch.randn(12, 4), torch.randn(12, 2), torch.arange(12) % 3
TOKENS = torch.randint(2, 9, (12, 5))
MASK = (torch.arange(5) < 2 + Y[:, None]).long()
TYPES = MASK * 0
pytestmark = pytest.mark.filterwarnings("error")


class Fused(nn.Module):
    def forward(self, image, table): ...


class Bert(nn.Module):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, labels=None): ...


class Gpt(nn.Module):
    def forward(self, input_ids=None, past_key_values=None, attention_mask=None): ...


class Packed(nn.Module):
    def forward(self, x, lengths=None): ...


class WithTargets(nn.Module):
    def forward(self, idx, targets=None): ...


IDS = {"input_ids": TOKENS, "attention_mask": MASK}


@pytest.mark.parametrize("form", [tuple, lambda parts: DataLoader(TensorDataset(*parts), 12)])
@pytest.mark.parametrize(
    ("model", "parts", "inputs", "labels"),
    [
        (Fused(), [X, TABLE, Y], {"image": X, "table": TABLE}, Y),
        (Fused(), [X, TABLE], {"image": X, "table": TABLE}, None),
        (Bert(), [TOKENS, MASK, Y], IDS, Y),
        (Bert(), [TOKENS, Y, MASK], IDS, Y),
        (Bert(), [TOKENS, MASK], IDS, None),
        (Bert(), [TOKENS, TYPES, MASK, Y], IDS | {"token_type_ids": TYPES}, Y),
        (Gpt(), [TOKENS, MASK, TOKENS], IDS, TOKENS),
        (Packed(), [TOKENS, MASK.sum(1), Y], {"x": TOKENS, "lengths": MASK.sum(1)}, Y),
        (Packed(), [TOKENS, Y], TOKENS, Y),
        (WithTargets(), [TOKENS, TOKENS + 1], TOKENS, TOKENS + 1),
    ],
)
def test_forward_says_which_parts_are_inputs(model, parts, inputs, labels, form):
    (batch,) = probing.batches(form(parts), 12, model)
    torch.testing.assert_close(tuple(batch), (inputs, labels))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([X, Y, torch.arange(12)], "part 2 is the label, and part 3 is left out"),
        ([X, torch.arange(12), Y], "part 3 is the label, and part 2 is left out"),
        ([X, ["a.png"] * 12, Y], "part 2 is left out"),
        ({"index": Y, "image": X, "label": Y}, r"\['index'\] is left out"),
        ([X, Y, ["a.png"] * 12], "part 3 is left out"),
        ([X, -X, Y], "part 3 is the label, and part 2 is left out"),
        ({"image": X, "index": Y, "label": Y}, r"\['index'\] is left out"),
        ([[X, -X], Y], "2 views, and the model takes one"),
    ],
)
def test_a_part_that_the_model_cannot_take_is_named_once(item, message):
    model = nn.Linear(4, 3)
    with pytest.warns(UserWarning, match=message) as caught:
        found = training.evaluate(model, [item, item, item])
    assert len(caught) == 1
    assert found == pytest.approx(training.evaluate(model, (X, Y)))


@pytest.mark.parametrize("other", [Y.flip(0), TABLE[:, 0]])
def test_of_several_parts_that_may_be_the_label_none_is_picked(other):
    model, item = nn.Linear(4, 3), (X, other, Y)
    for loss in (None, nn.CrossEntropyLoss()):
        with pytest.raises(ValueError, match="Several parts of a batch may be its labels"):
            training.evaluate(model, item, loss=loss)
    torch.testing.assert_close(training.predict(model, item), model(X))


def test_entries_that_cannot_be_matched_to_arguments_are_refused():
    class Bag(nn.Embedding):
        def forward(self, input_ids, mask=None):
            return super().forward(input_ids).sum(1)

    for model, item in [(Bag(9, 3), IDS), (nn.Linear(4, 3), {"clean": X, "noisy": -X})]:
        with pytest.raises(ValueError, match="the names of those arguments"):
            training.evaluate(model, item | {"labels": Y})


def test_a_model_that_takes_both_views_gets_both():
    class Siamese(nn.Linear):
        def forward(self, views):
            return super().forward(views[0] - 2 * views[1])

    model = Siamese(4, 3)
    torch.testing.assert_close(training.predict(model, [[[X, -X], Y]]), model((X, -X)))


def test_training_feeds_a_mask_and_keeps_the_loaders_batches():
    seen = []

    class Bag(nn.Embedding):
        def forward(self, x, mask):
            seen.append(len(mask))
            return (super().forward(x) * mask[..., None]).sum(1)

    loader = DataLoader(TensorDataset(TOKENS, MASK, Y), 8)
    training.train(Bag(9, 3), loader, steps=3, batch_size=2)
    assert seen == [8, 4, 8]


@pytest.mark.parametrize("form", [TensorDataset, lambda x, y: {"input": x, "label": y}])
def test_examples_without_a_loader_are_shuffled_like_a_pair(form):
    def trained(data):
        torch.manual_seed(0)
        training.train(model := nn.Linear(4, 3), data, steps=7, batch_size=4)
        return model.weight

    assert torch.equal(trained(form(X, Y)), trained((X, Y)))


@pytest.mark.parametrize("spare", [{}, {"index": torch.arange(12)}])
@pytest.mark.parametrize("mask", [{"attention_mask": MASK}, {"lengths": MASK.sum(1)}])
def test_padding_is_not_scored_though_the_model_takes_no_mask(mask, spare):
    class Tagger(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model, tags = Tagger(9, 3), TOKENS % 3
    with pytest.warns(UserWarning, match=r"\['index'\] is left out") if spare else nullcontext():
        found = training.evaluate(model, {"input_ids": TOKENS, "labels": tags} | mask | spare)
    expected = nn.functional.cross_entropy(model(TOKENS)[MASK == 1], tags[MASK == 1])
    assert found["loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("item", [(X + 1, X, Y), {"input": X, "label": Y, "target": Y.flip(0)}])
def test_a_part_that_may_be_the_target_is_not_left_out(item):
    with pytest.raises(ValueError, match="Several parts of a batch may be its labels"):
        training.evaluate(nn.Linear(4, 4), item)


def test_an_entry_that_may_be_an_optional_input_is_not_left_out():
    class Shifted(nn.Linear):
        def forward(self, x, meta=None):
            return super().forward(x if meta is None else x + meta)

    with pytest.raises(ValueError, match="the names of those arguments"):
        training.evaluate(Shifted(4, 3), {"x": X, "metadata": -X, "label": Y})
