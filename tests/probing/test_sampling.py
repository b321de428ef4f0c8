"""`n_examples` of the data are a seeded sample of all of it."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from analysis import guidance, partition, probing, tracking
from analysis.data import Split

Y = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([300, 200, 100]))
X = torch.arange(600.0)[:, None]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.examples = [*zip(x, y, strict=True)]

    def __iter__(self):
        return iter(self.examples)


FORMS = {
    "generator": lambda x, y: zip(x.split(32), y.split(32), strict=True),
    "streaming loader": lambda x, y: DataLoader(Stream(x, y), 32),
    "pair": lambda x, y: (x, y),
    "mapping": lambda x, y: {"input": x, "labels": y},
    "split": Split,
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 32),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 32, shuffle=True),
    "list of batches": lambda x, y: [*zip(x.split(32), y.split(32), strict=True)],
}


@pytest.mark.parametrize(
    "order", [torch.arange(600), torch.arange(600).flip(0), torch.randperm(600)]
)
@pytest.mark.parametrize("form", FORMS)
def test_class_shares_do_not_depend_on_the_order(form, order):
    shares = []
    for seed in range(20):
        x, y = probing.sample(FORMS[form](X[order], Y[order]), 120, seed)
        rows = probing.tensors_in(x)[0][:, 0].long()
        assert len(rows.unique()) == 120 and torch.equal(Y[rows], y)
        shares.append(y[:60].bincount() / 60)  # Any part of a sample is one too.
    assert np.mean(shares, 0) == pytest.approx([1 / 2, 1 / 3, 1 / 6], abs=0.055)  # Four errors.
    assert torch.equal(probing.sample(FORMS[form](X[order], Y[order]), 120, 19).labels, y)


def test_only_the_sample_is_read():
    read = []

    class Large(Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, row):
            read.append(row)
            return torch.rand(2), row

    before = torch.get_rng_state()
    assert probing.sample(DataLoader(Large(), 8, shuffle=True), 50).labels.max() > 5 * 10**5
    assert len(read) == 50 and torch.equal(torch.get_rng_state(), before)


def test_a_loader_keeps_its_subset_and_its_order():
    def loader():
        sampler = SubsetRandomSampler(range(250, 350), torch.Generator().manual_seed(1))
        return DataLoader(TensorDataset(X, Y), 16, sampler=sampler)

    x = probing.sample(used := loader(), 40).inputs
    assert x.min() >= 250 and x.max() < 350
    assert all(torch.equal(a[0], b[0]) for a, b in zip(used, loader(), strict=True))


def test_a_stream_sorted_by_class_gets_the_score_of_all_of_it():
    model = nn.Linear(1, 3)
    model.weight.data.zero_(), model.bias.data.copy_(torch.tensor([0, 1, 0]))
    found = tracking.Tracker(model, FORMS["generator"](X, Y), "performance").result["performance"]
    assert found.train_accuracy.item() == pytest.approx(1 / 3, abs=0.09)  # Four errors.


def test_a_streams_sample_does_not_depend_on_its_batches():
    first, second = (probing.sample(iter(X.split(size)), 20).inputs for size in (7, 600))
    assert torch.equal(first, second)
    assert len(probing.sample(iter(X.split(7)), 1000).inputs) == 600


@pytest.mark.parametrize("labels", [Y, nn.functional.one_hot(Y), X[:, 0], None])
def test_an_endless_stream_is_sampled_only_if_it_is_mixed(labels):
    def endless(order):
        return itertools.repeat((X[order], None if labels is None else labels[order]))

    assert probing.sample(endless(torch.randperm(600)), 200).inputs.mean() == pytest.approx(
        300, 0.2
    )
    with pytest.raises(ValueError, match="come sorted"):
        probing.sample(endless(torch.arange(600)), 200)


def test_examples_of_many_lengths_are_all_sampled_or_refused():
    series = [torch.ones(1 + i % 9, 2) for i in range(90)]
    loader = DataLoader(series, 2, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True))
    assert len(probing.sample(loader, 60).inputs) == 60
    with pytest.raises(ValueError, match="differ in shape"):
        probing.sample([*loader], 60)


def test_instruments_see_beyond_the_first_class():
    x = nn.functional.one_hot(Y).float()  # The first 300 are all alike.
    model = nn.Sequential(nn.Linear(3, 3, bias=False))
    nn.init.eye_(model[0].weight)
    assert guidance.layer_dimensions(model, x, n_examples=100).intrinsic_dimension == 2
    assert partition.usual_radius(model, x) == pytest.approx(0.1 * (2 * 11 / 18) ** 0.5, rel=0.05)
