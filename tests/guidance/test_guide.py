from functools import partial

import pytest
import torch
from torch.testing import assert_close

from analysis import guidance, models


def mlp(depth, width=7):
    return models.build("mlp", (5,), 3, width=width, depth=depth, device="cpu").double()


def output_of(model, name, x):
    return model[: [n for n, _ in model.named_children()].index(name) + 1](x)


@pytest.mark.parametrize(
    ("n_guide", "n_target", "targets"),
    [(4, 10, [0, 3, 6, 9]), (3, 6, [0, 2, 5]), (6, 3, [0, 0, 1, 1, 2, 2]), (1, 4, [0])],
)
def test_layers_are_spread_evenly(n_guide, n_target, targets):
    assert [t for _, t in guidance.spread_pairs(range(n_guide), range(n_target))] == targets


@pytest.mark.parametrize(
    ("metric", "function"),
    [
        ("cka", guidance.cka),
        ("debiased_cka", partial(guidance.cka, debiased=True)),
        ("rsa", guidance.rsa),
        ("ridge", guidance.ridge_similarity),
        (lambda ours, theirs: (ours.mean(1) * theirs.std(1)).mean(),) * 2,
    ],
)
def test_the_penalty_and_its_gradient_are_the_sum_over_pairs(metric, function):
    target, guide, x = mlp(2), mlp(3, width=9), torch.randn(12, 5).double()
    target.relu1.inplace = guide.relu1.inplace = True
    pairs = [("dense1", "dense1"), ("dense2", "dense1"), ("dense3", "dense2")]
    terms = [
        1 - function(output_of(target, t, x), output_of(guide, g, x).detach()) for g, t in pairs
    ]
    guided = guidance.Guidance(target, guide, metric=metric, weight=0.5)
    for _ in range(2):
        output, penalty = guided(x)
        assert guided.pairs == pairs
        assert_close(output, target(x))
        assert_close(penalty, 0.5 * sum(terms))
        assert_close(guided.similarity, 1 - torch.stack(terms).detach())
    expected = torch.autograd.grad(0.5 * sum(terms), target.dense1.weight)[0]
    penalty.backward()
    assert_close(target.dense1.weight.grad, expected)
    assert all(parameter.grad is None for parameter in guide.parameters())


def test_the_target_runs_once_in_its_own_mode():
    target, calls = models.build("deep_fcn", (5,), 2, depth=2, device="cpu"), []
    target.register_forward_hook(lambda module, args, output: calls.append(module.training))
    guidance.Guidance(target, mlp(2))(torch.randn(64, 5))
    assert calls == [True]
    assert target.norm1.num_batches_tracked == 1


def test_a_batch_too_short_for_the_metric_has_no_penalty():
    output, penalty = guidance.Guidance(mlp(1), mlp(1), metric="ridge")(torch.randn(3, 5).double())
    assert output.shape == (3, 3)
    assert penalty == 0


def test_autocast_barely_changes_the_penalty():
    guided, x = guidance.Guidance(mlp(2).float(), mlp(2).float()), 100 * torch.randn(32, 5)
    with torch.autocast("cpu", torch.float16):
        low = guided(x)[1]
    assert_close(low, guided(x)[1], atol=5e-3, rtol=0)


def test_torchvisions_resnet18_has_21_taps():
    from torchvision.models import resnet18

    target = models.build("mlp", (3, 32, 32), 2, device="cpu")
    guided = guidance.Guidance(target, resnet18())
    guided(torch.rand(4, 3, 32, 32))
    assert len(guided.pairs) == 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": [("dense1", "dense1.weight")]}, "is a parameter. Did you mean 'dense1'"),
        ({"pairs": [("dens1", "dense1")]}, "Did you mean 'dense1'"),
        ({"pairs": [("dense1#2", "dense1")]}, "no more calls than it makes"),
        ({"pairs": ("dense1", "dense1")}, "list of"),
        ({"pairs": []}, "no layer"),
        ({"metric": "ckaa"}, "Did you mean 'cka'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        guidance.Guidance(mlp(1), mlp(1), **arguments)(torch.randn(8, 5).double())
