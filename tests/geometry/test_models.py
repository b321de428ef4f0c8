"""Models as people write them, and networks that compute nothing."""

import math
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from analysis import geometry
from analysis.runtime import seeded

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*too few", "ignore:Δ is mostly noise", "ignore:.*weight_norm. is deprecated"
)
Y = torch.arange(12) % 2
X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)) + 9 * Y[:, None]


def one(make):
    with seeded(0):
        return make()


READINGS = {
    "G": lambda make, **o: geometry.average_geometry(make, (4,), n_models=30, **o).G,
    "top": lambda make, **o: geometry.top_directions(make, (4,), 2, n_models=30, **o).eigenvalue,
    "Δ": lambda make, **o: geometry.geometry_evolution(make, X, n_models=30, **o).delta,
    "Gᵗ": lambda make, **o: geometry.geometry_at(one(make), (4,), **o).G,
    "rows": lambda make, **o: geometry.input_gradients(one(make), (4,), **o),
    "response": lambda make, **o: (
        geometry.class_visibility(make, X, Y, k=2, n_models=30, **o).response
    ),
}


def assert_same(found, expected):
    assert np.any(np.asarray(expected))
    assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(np.asarray(expected)).max())


def plain():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def checkpointed(reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            def body(h):
                return checkpoint_sequential([*self][:4], 2, h, use_reentrant=reentrant)

            return self[4](checkpoint(body, x, use_reentrant=reentrant))

    return lambda: Recomputed(*plain())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("reading", "at"),
    [(name, None) for name in READINGS] + [(name, "0") for name in READINGS if name != "Δ"],
)
def test_activation_checkpointing_changes_nothing(reading, at, reentrant):
    assert_same(READINGS[reading](checkpointed(reentrant), at=at), READINGS[reading](plain, at=at))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_on_again_afterwards(reentrant):
    model, calls = checkpointed(reentrant)(), []
    geometry.geometry_at(model, (4,))
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    model(X.clone().requires_grad_()).sum().backward()
    assert len(calls) > 1


class Spectral(nn.Module):
    """A complex filter, kept as complex numbers or as pairs of real ones."""

    def __init__(self, kept_complex):
        super().__init__()
        pairs = torch.randn(3, 2)
        self.filter = nn.Parameter(torch.view_as_complex(pairs) if kept_complex else pairs)

    def forward(self, x):
        weights = self.filter if self.filter.is_complex() else torch.view_as_complex(self.filter)
        return torch.fft.irfft(torch.fft.rfft(x) * weights).sin()


@pytest.mark.parametrize("reading", READINGS)
def test_complex_weights_equal_their_real_pairs(reading):
    assert_same(*(READINGS[reading](lambda c=c: Spectral(c)) for c in (True, False)))


@pytest.mark.parametrize("reading", READINGS)
def test_a_complex_output_is_refused(reading):
    class Fourier(nn.Linear):
        def forward(self, x):
            return torch.fft.fft(super().forward(x))

    with pytest.raises(ValueError, match="Return its real part"):
        READINGS[reading](lambda: Fourier(4, 3))


class Normalised(nn.Module):
    """Weight norm, written out."""

    def __init__(self, layer):
        super().__init__()
        self.direction, self.bias = layer.weight, layer.bias
        self.length = nn.Parameter(layer.weight.detach().norm(dim=1, keepdim=True))

    def forward(self, x):
        return x @ (self.length * nn.functional.normalize(self.direction)).T + self.bias


@pytest.mark.parametrize("kind", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("reading", READINGS)
def test_both_kinds_of_weight_norm_equal_the_formula(reading, kind):
    def factory(wrap):
        return lambda: nn.Sequential(*(wrap(m) if i % 2 == 0 else m for i, m in enumerate(plain())))

    assert_same(READINGS[reading](factory(kind)), READINGS[reading](factory(Normalised)))


def said(reading, make, **options):
    """The text of the refusal and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            READINGS[reading](make, **options)
        except ValueError as error:
            caught.append(error)
    return " ".join(str(getattr(thing, "message", thing)) for thing in caught)


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("0.weight", math.nan, "NaN or infinity"),
        ("0.bias", math.nan, "NaN or infinity"),  # These two leave every gradient finite.
        ("2.bias", math.inf, "NaN or infinity"),
        ("2.weight", 0, "Every input gradient is zero"),
        ("0.bias", -1e3, "dead units"),
        ("2.weight", 1e-12, "barely depends on its input"),
    ],
)
def test_a_network_that_computes_nothing_says_so(reading, name, value, message):
    def make():
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
        model.get_parameter(name).data.fill_(value)
        return model

    assert message in (text := said(reading, make))
    assert "batch" not in text


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("gain", [0.01, 100])
def test_fresh_batch_norm_is_named_where_it_matters_and_the_fix_works(reading, gain):
    def make(depth=5):
        layers = [m for _ in range(depth) for m in (nn.Linear(4, 4, False), nn.BatchNorm1d(4))]
        for layer in layers[::2]:
            layer.weight.data *= gain
        return nn.Sequential(*layers)

    assert 'set batch_norm="train"' in said(reading, make)
    assert "its input" not in said(reading, make, batch_norm="train", sigma=1.0)
    assert "batch" not in said(reading, lambda: make(1))
