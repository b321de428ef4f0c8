import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from analysis import checks, features, models, training
from analysis.runtime import derive_seed

X, Y = torch.linspace(0, 900, 600).sin().reshape(100, 1, 2, 3).double(), torch.arange(100) % 3


def mlp(name="mlp", **options):
    return models.build(name, (1, 2, 3), 3, **{"width": 5} | options, device="cpu").double()


def assert_trained_as_one_by_one(members, **options):
    twins, untrained = copy.deepcopy(members), copy.deepcopy(members[0].state_dict())
    subsets = {"subsets": options.pop("subsets", "disjoint"), "n_examples": 14}
    options |= {"steps": 9, "batch_size": 4, "lr": 0.05}
    result = features.train_ensemble(members, (X, Y), **subsets, **options, seed=3)
    for i, (member, twin, rows) in enumerate(zip(members, twins, result.row.values, strict=True)):
        training.train(twin, (X[rows], Y[rows]), **options, seed=derive_seed(3, "member", i))
        assert_close(member.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
        assert (
            result.train_accuracy[i] == (twin.eval()(X[rows]).argmax(1) == Y[rows]).double().mean()
        )
    assert not members[0].head.weight.equal(untrained["head.weight"])


@pytest.mark.parametrize("subsets", features.SUBSETS)
@pytest.mark.parametrize("optimizer", training.OPTIMIZERS)
def test_stacked_members_get_the_weights_of_a_loop(stacks, optimizer, subsets):
    members = [mlp(), mlp(activation="gelu"), mlp(), mlp("cnn"), mlp(activation="gelu"), mlp()]
    options = {"optimizer": optimizer, "weight_decay": 0.01, "schedule": "trapezoid"}
    assert_trained_as_one_by_one(members, subsets=subsets, **options)
    assert stacks == [3] * 8 + [2] * 8


@pytest.mark.parametrize(
    ("arguments", "size", "distinct"),
    [
        ({}, 25, [100]),
        ({"subsets": "shared", "n_examples": 60}, 60, [60]),
        ({"subsets": "pooled", "n_examples": 20, "pool": 30}, 20, range(27, 31)),
        ({"subsets": "pooled", "n_examples": 50}, 50, range(85, 101)),
    ],
)
def test_subsets_overlap_as_their_name_says(arguments, size, distinct):
    rows = features.train_ensemble([mlp() for _ in range(4)], (X, Y), steps=0, **arguments).row
    assert [len(set(own)) for own in rows.values] == [size] * 4
    assert len(np.unique(rows)) in distinct


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_examples": 51}, "need 102 examples, and the data has 100"),
        ({"subsets": "pooled", "n_examples": 20, "pool": 10}, "pool must be .* at least 20"),
        ({"pool": 10}, "applies to pooled"),
        ({"subsets": "disjont"}, "Did you mean 'disjoint'"),
        ({"models": [mlp()] * 2}, "separate models"),
    ],
)
def test_bad_requests_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        features.train_ensemble(
            **{"models": [mlp(), mlp()], "data": (X, Y), "steps": 1} | arguments
        )


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("lr", [1e4, 1e200])
def test_one_member_that_diverges_is_reported_among_many_that_do_not(stacks, stacked, lr):
    """Only the first can learn, and its loss ends finite or infinite. The others' stays ln 3."""
    members = [mlp(depth=1) for _ in range(20)]
    for member in members[1:]:
        for weight in member.parameters():
            nn.init.zeros_(weight)
    options = {"subsets": "shared", "steps": 9, "optimizer": "sgd", "lr": lr, "stacked": stacked}
    with pytest.warns(checks.DivergedWarning):
        features.train_ensemble(members, (X[:99], Y[:99]), n_examples=99, **options)
    assert stacks == [20] * 8 * (stacked and lr < 1e200)  # NaN fails the check of a stack.
