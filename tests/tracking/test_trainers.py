"""Models as other people's training code wraps and calls them."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning import Fabric
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from analysis import training
from analysis.tracking import Tracker

TEXT = torch.randint(11, (24, 7), generator=torch.Generator().manual_seed(0))
X, Y = TEXT[:, :-1], TEXT[:, 1:]


class Sampler(nn.Module):
    """Without targets it answers only where the next token is drawn."""

    def __init__(self, last):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 9), nn.ReLU())
        self.head, self.last = nn.Linear(9, 11), last

    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.layers(idx)[:, self.last]), None
        logits = self.head(self.layers(idx))
        return logits, cross_entropy(logits.view(-1, 11), targets.reshape(-1))


@pytest.mark.parametrize("last", [[-1], -1, slice(None)])
@pytest.mark.parametrize(
    "data", [(X, Y), DataLoader(TensorDataset(X, Y), 5), {"idx": X, "targets": Y}]
)
def test_a_model_that_needs_targets_to_answer_everywhere_gets_them(last, data):
    model, plain = Sampler(last), Sampler(slice(None))
    plain.load_state_dict(model.state_dict())
    chosen = ["performance", "partition", "gradients", "guidance"]
    found, expected = (Tracker(m, data, chosen, test=data).result for m in (model, plain))
    assert found["performance"].train_loss.item() == pytest.approx(model(X, Y)[1].item())
    assert found["partition"].local_complexity == expected["partition"].local_complexity
    assert found["gradients"].gap.item() == pytest.approx(expected["gradients"].gap.item())
    assert training.evaluate(model, data) == pytest.approx(training.evaluate(plain, data))


def test_targets_that_are_not_the_inputs_are_scored_where_they_stand():
    model, corrupted = Sampler([-1]), X.where(torch.rand(X.shape) < 0.8, 0)
    found = Tracker(model, (corrupted, Y), "performance", task="next_token").result
    assert found["performance"].train_loss.item() == pytest.approx(model(corrupted, Y)[1].item())


def accelerated(model):
    AcceleratorState._reset_state(True)  # It is shared with every Trainer in the process.
    try:
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(True)


def in_fabric(model):
    return Fabric(accelerator="cpu", precision="bf16-mixed").setup(model)


@pytest.mark.parametrize("wrap", [accelerated, in_fabric])
def test_mixed_precision_stays_in_training_and_does_not_reach_a_measurement(wrap):
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 11))
    data, chosen = (X.float(), Y[:, 0]), ["performance", "geometry"]
    exact, expected = model(data[0]), Tracker(model, data, chosen).result
    wrapped = wrap(model)
    found = Tracker(wrapped, data, chosen).result
    np.testing.assert_array_equal(found["geometry"].eigenvalue, expected["geometry"].eigenvalue)
    assert found["performance"].train_loss == expected["performance"].train_loss
    assert not torch.equal(wrapped(data[0]), exact)
