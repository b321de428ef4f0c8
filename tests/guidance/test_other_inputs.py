"""A guide that needs another input, and a teacher that rules a class out."""

import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance, models

X, Y = torch.randn(24, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 2
SMALL = avg_pool2d(X, 2)


def mlp(x, **design):
    return models.build("mlp", x.shape[1:], 2, device="cpu", **design)


def test_each_model_gets_its_own_input():
    a, b = mlp(X), mlp(SMALL)
    loader = DataLoader(TensorDataset(SMALL, Y), 5)
    found = guidance.compare_layers(a, b, (X, Y), data_b=loader).similarity
    expected = guidance.cka(a[:2](X), b[:2](SMALL), debiased=True).item()
    assert found.sel(layer_a="dense1", layer_b="dense1").item() == pytest.approx(expected, abs=1e-5)
    assert guidance.layer_pairs(a, b, X, guide_input=SMALL) == [("dense1",) * 2, ("dense2",) * 2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (SMALL[:20], "numbers differ"),
        ((SMALL, 1 - Y), "labels differ"),
        (DataLoader(TensorDataset(SMALL), 5, shuffle=True), "shuffle off"),
    ],
)
def test_inputs_that_are_other_examples_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        guidance.compare_layers(mlp(X), mlp(SMALL), (X, Y), data_b=other)


def test_a_class_that_the_teacher_rules_out_adds_nothing():
    student, teacher = nn.Linear(64, 3), nn.Linear(64, 3)
    teacher.bias.data[2], x = -torch.inf, X.flatten(1)
    taught = guidance.Distillation(student, teacher, temperature=1)
    found = taught.loss(taught(x), Y)
    theirs, ours = teacher(x)[:, :2].softmax(1), student(x).softmax(1)[:, :2]
    divergence = (theirs * (theirs / ours).log()).sum(1).mean()
    torch.testing.assert_close(found, (cross_entropy(student(x), Y) + divergence) / 2)
    assert torch.autograd.grad(found, student.weight)[0].isfinite().all()
