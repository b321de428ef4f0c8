import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import guidance, probing, runtime


def with_singular_values(*values):
    """Twelve rows whose centred form has these singular values, rotated and shifted."""
    left = torch.linalg.qr(torch.cat([torch.ones(12, 1), torch.randn(12, len(values))], 1).double())
    right = torch.linalg.qr(torch.randn(7, len(values)).double())
    return left.Q[:, 1:] * torch.tensor(values) @ right.Q.T + torch.randn(7)


def test_the_dimension_penalty_of_a_known_spectrum_is_least_at_its_dimension():
    x, held = with_singular_values(4, 2, 2, 1), torch.tensor([16, 20, 24]).double() / 25
    expected = (5 * (held[:2] - 0.9)).sigmoid().sum() + (5 * (0.9 - held[2])).sigmoid()
    for rows in (x, nn.functional.pad(x, (0, 20))):
        assert_allclose(guidance.dimension_penalty(rows, 3, share=0.9, sharpness=5), expected)
    penalties = [guidance.dimension_penalty(x, t, share=0.9, sharpness=100) for t in range(1, 7)]
    assert 1 + np.argmin(penalties) == guidance.intrinsic_dimension(x, share=0.9) == 3
    x = with_singular_values(4, 3, 2, 1).requires_grad_()  # Equal ones would make a kink.
    assert torch.autograd.gradcheck(lambda x: guidance.dimension_penalty(x, 3), x)
    dead = torch.ones(5, 3, requires_grad=True)
    assert not torch.autograd.grad(guidance.dimension_penalty(dead, 9), dead)[0].any()


def test_effective_rank_of_known_spectra():
    assert guidance.effective_rank(with_singular_values(3, 1)) == pytest.approx(1.754765, abs=1e-6)
    assert guidance.effective_rank(with_singular_values(2, 2, 2)) == pytest.approx(3)


@pytest.mark.parametrize(("share", "count"), [(0.7, 1), (0.75, 2), (0.95, 2), (0.96, 3)])
def test_intrinsic_dimension_counts_components_of_the_variance(share, count):
    x = with_singular_values(4, 5**0.5, 1)  # Variances of 16, 5 and 1, in 22.
    assert guidance.intrinsic_dimension(x, share=share) == count


@pytest.mark.parametrize("measure", [guidance.effective_rank, guidance.intrinsic_dimension])
def test_a_constant_layer_has_no_dimension_and_a_broken_one_nan(measure):
    assert measure(torch.rand(1, 5).repeat(7, 1)) == 0
    assert np.isnan(measure(torch.full((7, 5), torch.nan)))
    with pytest.raises(ValueError, match="two or more"):
        measure(torch.ones(1, 5))


def net(width):
    return nn.Sequential(nn.Linear(5, width), nn.ReLU(inplace=True), nn.Linear(width, 3)).double()


@pytest.mark.parametrize("batch_size", [7, 256])
def test_layer_dimensions_take_a_sample_however_it_is_cut(batch_size):
    model, x = net(9), torch.randn(40, 5).double()
    result = guidance.layer_dimensions(model, x, n_examples=30, batch_size=batch_size)
    drawn = probing.sample(x, 30).inputs
    outputs = [model[0](drawn), model(drawn)]
    assert_allclose(result.effective_rank, [*map(guidance.effective_rank, outputs)], rtol=1e-9)
    assert_allclose(result.intrinsic_dimension, [*map(guidance.intrinsic_dimension, outputs)])


@pytest.mark.parametrize("width", [6, 90])
def test_a_probe_equals_least_squares_with_a_free_intercept(width):
    model, x = net(width), torch.randn(360, 5).double()
    y = 2 * (x[:, :3] + torch.tensor([1, 0, 0])).argmax(1)  # Unbalanced, and numbered with gaps.
    result = guidance.linear_probes(
        model, (x[:60], y[:60]), (x[60:], y[60:]), layers=["1"], penalty=20, batch_size=50
    )
    z = model[:2](x).detach().numpy()
    z = np.c_[(z - z[:60].mean(0)) / (z[:60].std(0, ddof=1) + 1e-5), np.ones(360)]
    rows = np.r_[z[:60], 20**0.5 * np.eye(width, width + 1)]
    weights = np.linalg.lstsq(rows, np.r_[np.eye(5)[y[:60]], np.zeros((width, 5))])[0]
    assert result.accuracy.item() == ((z[60:] @ weights).argmax(1) == y[60:].numpy()).mean() > 0.6


def test_bad_requests_are_refused_by_name(monkeypatch):
    x = torch.randn(20, 5)
    with pytest.raises(ValueError, match="one class for each example"):
        guidance.linear_probes(net(4), x, x)
    monkeypatch.setattr(runtime, "free_memory", lambda device: 1000)
    with pytest.raises(ValueError, match="Name fewer layers"):
        guidance.layer_dimensions(net(4), x)


class Repeating(nn.Module):
    """Calls its cell `first` times up to its first whole batch, and from then on `later` times."""

    def __init__(self, first, later):
        super().__init__()
        self.cell, self.counts = nn.Linear(5, 5), [later, first]

    def forward(self, x):
        count = self.counts[-1]
        if len(x) > 3:
            self.counts = self.counts[:1]
        for _ in range(count):
            x = self.cell(x)
        return x


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
@pytest.mark.parametrize(
    "read",
    [
        lambda m, xy, layers: guidance.compare_layers(m, net(4), xy, layers_a=layers, batch_size=8),
        lambda m, xy, layers: guidance.layer_dimensions(m, xy, layers=layers, batch_size=8),
        lambda m, xy, layers: guidance.linear_probes(m, xy, xy, layers=layers, batch_size=8),
    ],
)
def test_a_model_whose_layers_differ_between_batches_needs_them_named(read, counts):
    data = torch.randn(24, 5), torch.arange(24) % 2
    with pytest.raises(ValueError, match="other layers for other batches"):
        read(Repeating(*counts), data, None)
    assert read(Repeating(*counts), data, ["cell"]).to_dataarray().notnull().all()
