import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from analysis import partition


@pytest.mark.parametrize("confidence", [1, 1e4])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_linear_model_survives_exactly_where_its_worst_corner_is_right(outputs, confidence):
    model, x = nn.Linear(6, outputs).double(), torch.rand(300, 6).double()
    model.weight.data *= confidence
    sides = torch.tensor([-1.0, 1]).double()[-outputs:]
    w = sides @ model.weight.data
    model.bias.data = -w.sum() / 2 * sides / outputs
    y = ((x - 0.5) @ w > 0).long()
    y[:20] = 1 - y[:20]
    sign = 2 * y - 1
    worst = (x - 0.1 * sign[:, None] * w.sign()).clamp(0, 1)
    result = partition.pgd_accuracy(model, (x, y), epsilon=0.1)
    assert_array_equal(result.robust, sign * ((worst - 0.5) @ w) > 0)
    assert 0.1 < result.robust_accuracy < result.accuracy == 280 / 300


def test_the_batch_size_changes_nothing_and_the_seed_does():
    model = nn.Sequential(nn.Linear(7, 20), nn.ReLU(), nn.Linear(20, 3, bias=False))
    x = 3 * torch.randn(200, 7)
    data, weak = (x, model(x).argmax(1)), {"epsilon": 2, "step_size": 1e-3, "bounds": None}
    whole = partition.pgd_accuracy(model, data, **weak)
    assert whole.identical(partition.pgd_accuracy(model, data, **weak, batch_size=3))
    assert not whole.robust.equals(partition.pgd_accuracy(model, data, **weak, seed=1).robust)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((torch.full((2, 3), 2.0), torch.zeros(2).long()), "outside bounds"),
        (torch.rand(2, 3), "one class number"),
        ((torch.rand(2, 3), torch.tensor([0, 3])), "one class number"),
    ],
)
def test_what_cannot_be_attacked_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        partition.pgd_accuracy(nn.Linear(3, 3), data, epsilon=0.1)
