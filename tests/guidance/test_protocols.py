"""How the replication scores its arms, and its better starts."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

from replications.guidance.arms import restart
from replications.guidance.judging import beats, has_settled
from replications.guidance.penalties import disconnect

FLAT, FALLING = [2, 1.5, 1.3, 1.2, 1.19, 1.18], [2, 1.8, 1.6, 1.4, 1.2, 1]
OVERFITTING, NEAR_ZERO = [1.5, 1, 1.2, 1.5, 1.8, 2], [1, 0.3, 0.1, 0.04, 0.02, 0.01]


def result(first, second, must_settle=True):
    dimensions = "repeat", "arm", "step"
    accuracy = np.array([[0.9, 0.5], [0.8, 0.5], [0.85, 0.5]])[..., None].repeat(6, 2)
    curves = {"validation_loss": [[first, second]] * 3, "test_accuracy": accuracy}
    variables = {name: (dimensions, values) for name, values in curves.items()}
    return xr.Dataset(variables | {"must_settle": must_settle}, {"arm": ["a", "b"]})


def test_a_loss_that_is_flat_rising_or_near_zero_has_settled_and_a_falling_one_has_not():
    assert has_settled(result(FLAT, FALLING)).values.tolist() == [True, False]
    assert has_settled(result(OVERFITTING, NEAR_ZERO)).all()


@pytest.mark.parametrize("losses", [(FLAT, FALLING), (FALLING, FLAT)])
def test_either_arm_that_is_still_improving_voids_a_claim_that_must_settle(losses):
    assert beats("A wins", result(*losses), "a", "b").verdict == "not tested"
    assert beats("A wins", result(*losses, must_settle=False), "a", "b").verdict == "holds"
    assert beats("A wins", result(FLAT, FLAT), "a", "b").verdict == "holds"


def test_a_gain_that_ends_when_the_guide_is_dropped_does_not_count_as_remaining():
    arms = ["none", "trained, dropped", "untrained, dropped"]
    accuracy = np.array([[0.5, 0.5, 0.5], [0.9, 0.4, 0.4], [0.9, 0.8, 0.8]])
    accuracy = accuracy * np.array([0.99, 1, 1.01])[:, None, None]
    found = xr.Dataset({"test_accuracy": (("repeat", "arm", "step"), accuracy)})
    found = found.assign(validation_loss=1 - found.test_accuracy, arm=arms, step=[10, 20, 30])
    made = disconnect._claims(found, SimpleNamespace(steps=30, disconnect_step=None))
    assert [claim.verdict for claim in made] == ["fails", "holds"]


def test_after_an_identity_start_layers_of_one_size_pass_their_input_on():
    layers = nn.Conv2d(3, 3, 3, padding=1), nn.Flatten(), nn.Linear(48, 48)
    x = torch.randn(5, 3, 4, 4)
    assert torch.allclose(restart(nn.Sequential(*layers), "identity start")(x), x.flatten(1))


def test_a_kaiming_start_keeps_a_signals_size_which_the_usual_one_loses():
    torch.manual_seed(0)
    network = nn.Sequential(*(one for _ in range(10) for one in (nn.Linear(256, 256), nn.ReLU())))
    x = torch.randn(64, 256)
    assert network(x).square().mean() < 0.01
    assert 0.3 < restart(network, "Kaiming start")(x).square().mean() < 3
    state = restart(nn.RNN(4, 8), "Kaiming start").weight_hh_l0
    assert torch.allclose(state @ state.T, torch.eye(8), atol=1e-5)
