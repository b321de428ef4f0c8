import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance


def net(width):
    return nn.Sequential(nn.Linear(5, width), nn.ReLU(), nn.Linear(width, 3)).double()


def unbiased_hsic(x, y):
    """Song et al. (2012), times n (n − 3)."""
    k, m = (side @ side.T * (1 - torch.eye(len(x))) for side in (x, y))
    n = len(x)
    return (k @ m).trace() + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * (k @ m).sum() / (n - 2)


@torch.no_grad()
def test_minibatch_cka_sums_unbiased_hsic_and_keeps_a_short_tail():
    a, b, x = net(6), net(4), torch.randn(22, 5).double()
    result = guidance.compare_layers(a, b, x, layers_a=["2", "1"], batch_size=10)

    def hsic(f, g):
        return sum(unbiased_hsic(f(part), g(part)) for part in (x[:10], x[10:]))

    exact = [[hsic(f, g) / (hsic(f, f) * hsic(g, g)).sqrt() for g in (b[0], b)] for f in (a, a[:2])]
    assert_allclose(result.similarity, exact, rtol=1e-9)
    assert result.layer_a.values.tolist() == ["2", "1"]
    assert result.attrs["n_examples"] == 22


@pytest.mark.parametrize("debiased", [False, True])
def test_one_batch_equals_cka_however_the_loader_cuts_it(debiased):
    a, b, x = net(6), net(4), torch.randn(30, 5).double()
    result = guidance.compare_layers(a, b, DataLoader(x, 3, shuffle=True), debiased=debiased)
    assert_allclose(result.similarity[-1, -1], guidance.cka(a(x), b(x), debiased=debiased).item())


def test_a_model_equals_itself_under_a_shuffling_loader():
    model, loader = net(6), DataLoader(torch.randn(40, 5), 8, shuffle=True)
    result = guidance.compare_layers(model, model, loader, batch_size=8)
    assert_allclose(np.diag(result.similarity), 1)


def test_a_constant_layer_gives_a_named_nan_and_spares_the_rest():
    a, b = net(6), net(4)
    a[2].weight.data.zero_()
    with pytest.warns(UserWarning, match=r"\['2'\] of model a"):
        similarity = guidance.compare_layers(a, b, torch.randn(20, 5)).similarity
    assert similarity.isnull().values.tolist() == [[False, False], [True, True]]


def test_the_memory_guard_counts_every_layers_matrix(monkeypatch):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)))
    x = torch.randn(100, 3)
    monkeypatch.setattr("analysis.runtime.free_memory", lambda device: 40 * 8 * 100**2)
    guidance.compare_layers(model, model, x, layers_a=["0"], layers_b=["1"])
    with pytest.raises(ValueError, match="CKA of 40 layers on batches of 100"):
        guidance.compare_layers(model, model, x)


def sorted_classes():
    """Two layers that share the classes and nothing else, and examples sorted by class."""
    y = torch.arange(1200) // 400
    x = torch.cat([4 * torch.eye(3)[y], torch.randn(1200, 2)], 1)
    a, b = (nn.Sequential(nn.Linear(5, 4, bias=False)) for _ in "ab")
    a[0].weight.data, b[0].weight.data = torch.eye(5)[[0, 1, 2, 3]], torch.eye(5)[[0, 1, 2, 4]]
    return a, b, x, y


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: x,
        lambda x, y: (x, y),
        TensorDataset,
        lambda *xy: DataLoader(TensorDataset(*xy)),
    ],
)
def test_data_sorted_by_class_gives_the_cka_of_all_of_it(form):
    a, b, x, y = sorted_classes()
    result = guidance.compare_layers(a, b, form(x, y))
    assert_allclose(result.similarity, guidance.cka(a(x), b(x), debiased=True).item(), atol=0.01)
    assert result.attrs["n_examples"] == len(x)


def test_sorted_data_that_cannot_be_shuffled_is_refused():
    a, b, x, _ = sorted_classes()
    for data, data_b in [(x, x), (iter(x.split(100)), None)]:
        with pytest.raises(ValueError, match="come sorted"):
            guidance.compare_layers(a, b, data, data_b=data_b)
