"""Guidance with its defaults does not spoil a training run. tests/benchmarks has the whole grid."""

import copy
from functools import cache
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from analysis import guidance, models, training
from analysis.guidance.guide import FAINT, SHARE
from analysis.runtime import seeded


def gram_error(ours, theirs):
    return -1000 * mse_loss(ours @ ours.T, theirs @ theirs.T)


METRICS = [*guidance.METRICS, gram_error]


def plain(depth, outputs=4, seed=0, bias=True):
    with seeded(seed):
        hidden = [nn.Linear(a, b, bias) for a, b in pairwise([8, *[24] * depth])]
        layers = [module for layer in hidden for module in (layer, nn.ReLU())]
        return nn.Sequential(*layers, nn.Linear(24, outputs))


@cache
def blobs():
    y = torch.arange(512) % 4
    with seeded(1):
        return 3 * torch.eye(4, 8)[y] + torch.randn(512, 8), y


def accuracy(target, guide=None, optimizer="adam", **options):
    guided = guide and guidance.Guidance(target, guide, **options)
    budget = {"steps": 120, "batch_size": 32, "lr": 3e-3 if optimizer == "adam" else 0.03}
    training.train(target, blobs(), guided=guided, optimizer=optimizer, schedule="linear", **budget)
    return training.evaluate(target, blobs())["accuracy"]


@cache
def unguided(depth, optimizer="adam"):
    return accuracy(plain(depth), optimizer=optimizer)


@pytest.mark.parametrize("metric", METRICS)
def test_no_metric_spoils_a_deep_plain_network_though_the_papers_formula_does(metric):
    guide = plain(2, seed=1)
    assert accuracy(plain(8), guide, metric=metric) > unguided(8) - 0.05
    if metric == "cka":
        assert accuracy(plain(8), guide, safeguard=False) < unguided(8) - 0.2


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_large_guide_does_not_swamp_the_task(optimizer):
    found = accuracy(plain(3), plain(30, seed=1), optimizer)
    assert found > unguided(3, optimizer) - 0.05


def test_a_network_too_deep_to_train_alone_learns():
    assert accuracy(plain(24), plain(8, seed=1)) > unguided(24) + 0.15


def test_in_an_own_loop_a_tiny_loss_is_not_swamped_and_the_guide_still_teaches():
    x, guide, found = blobs()[0][:128], plain(2, seed=1), []
    y = 0.02 * x[:, :1]
    for weight in (0, 1):
        target = plain(2, outputs=1)
        guided = guidance.Guidance(target, guide, weight=weight)
        optimizer = torch.optim.Adam(target.parameters(), 3e-3)
        for _ in range(150):
            output, penalty = guided(x)
            optimizer.zero_grad()
            (mse_loss(output, y) + penalty).backward()
            optimizer.step()
        found.append([1 - mse_loss(target(x), y) / y.var(), guided.similarity.mean()])
    (r2_alone, similarity_alone), (r2, similarity) = found
    assert r2 > r2_alone - 0.05
    assert similarity > similarity_alone + 0.05


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1e-6, 1e-2])
def test_the_penaltys_gradient_keeps_its_direction_and_is_a_share_of_the_tasks(metric, scale):
    x, y = (part[:32] for part in blobs())
    x = x.double().requires_grad_()
    target = nn.Sequential(nn.Identity(), nn.ReLU(), plain(1)).double()
    options = {"metric": metric, "pairs": [("0", "0")] * 3, "weight": 2}

    def gradient(value):
        return torch.autograd.grad(value, x)[0]

    task = gradient(scale * cross_entropy(target(x), y))
    whole = gradient(guidance.Guidance(target, plain(1), safeguard=False, **options)(x)[1])
    output, penalty = guidance.Guidance(target, plain(1), **options)(x)
    added = gradient(scale * cross_entropy(output, y) + penalty) - task
    assert_close(added / task.norm(), 2 * SHARE * whole / whole.norm())


def test_a_gradient_below_the_share_and_one_without_a_task_are_the_papers():
    (x, y), target, guide = blobs(), plain(2), plain(2, seed=1)

    def gradient(task_weight, safeguard):
        output, penalty = guidance.Guidance(target, guide, safeguard=safeguard)(x)
        value = penalty + task_weight * cross_entropy(output, y) if task_weight else penalty
        return torch.autograd.grad(value, target[0].weight)

    for task_weight in (0, 1e3):
        assert_close(gradient(task_weight, True), gradient(task_weight, False))


def test_the_limit_holds_if_the_task_goes_backward_first_and_under_a_loss_scale():
    (x, y), target, guide = blobs(), plain(1), plain(2, seed=1)
    output, penalty = guidance.Guidance(target, guide)(x)
    task = cross_entropy(output, y)
    task.backward(retain_graph=True)
    penalty.backward(retain_graph=True)
    (scaled,) = torch.autograd.grad(1024 * (task + penalty), target[0].weight)
    assert_close(target[0].weight.grad, scaled / 1024)


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_whose_signal_has_vanished_does_not_read_as_similar(bias):
    target, guide, x = plain(12, bias=bias), plain(2, seed=1), blobs()[0]
    ours, papers = (guidance.Guidance(target, guide, safeguard=on) for on in (True, False))
    ours(x), papers(x)
    assert ours.similarity[0] == papers.similarity[0]
    assert ours.similarity[1] < FAINT < 0.1 < papers.similarity[1]
    assert_close(torch.tensor(ours.history().similarity.values[0]).float(), ours.similarity)


class Awkward(nn.Module):
    """Packing, a last state without its sequence, a layer called twice, and writes into views."""

    def __init__(self):
        super().__init__()
        self.first, self.rnn = nn.Linear(8, 8), nn.LSTM(8, 8, batch_first=True)
        self.shared, self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        steps = self.first(x[:, None].repeat(1, 3, 1)).relu_()
        state = self.rnn(pack_padded_sequence(steps, [3] * len(x), batch_first=True))[1][0][0]
        state = self.shared(self.shared(10 * state))
        self.unused(state)
        return {"logits": self.head(state[:, None]).div_(2), "state": state}


@pytest.mark.parametrize("layer", ["first", "rnn", "shared#2", "unused"])
def test_the_limit_holds_at_any_layer_and_leaves_the_tasks_gradient_alone(layer):
    x, y = (part[:32] for part in blobs())
    with seeded(0):
        target = Awkward()
    target.first.register_forward_hook(lambda module, args, output: 2 * output)

    def gradient(output, penalty):
        value = 1e-4 * cross_entropy(output["logits"][:, 0], y) + penalty
        return torch.autograd.grad(value, target.first.weight)[0]

    task, options = gradient(target(x), 0), {"pairs": [("0", layer)]}
    assert gradient(*guidance.Guidance(target, plain(1), weight=0, **options)(x)).equal(task)
    added = gradient(*guidance.Guidance(target, plain(1), **options)(x)) - task
    assert added.norm() < task.norm()
    assert added.any() == (layer != "unused")
    assert [len(m._forward_hooks) for m in target.children()] == [1, 0, 0, 0, 0]


def test_layers_may_be_named_through_a_wrapper():
    (x, y), target = blobs(), plain(1)
    found = []
    for model, name in [(target, "0"), (nn.DataParallel(target), "module.0")]:
        output, penalty = guidance.Guidance(model, plain(1, seed=1), pairs=[("0", name)])(x)
        found.append(torch.autograd.grad(cross_entropy(output, y) + penalty, target[0].weight))
    assert_close(*found)


@pytest.mark.parametrize(("metric", "size"), [("cka", 1), ("cka", 2), ("ridge", 3)])
def test_a_run_whose_batches_are_all_too_short_is_refused(metric, size):
    guided = guidance.Guidance(target := plain(1), plain(1), metric=metric)
    with pytest.raises(ValueError, match="Raise the batch size"):
        training.train(target, blobs(), steps=20, batch_size=size, guided=guided)


def test_the_guidance_of_another_model_is_refused():
    guided = guidance.Guidance(target := plain(1), plain(1))
    with pytest.raises(ValueError, match="another target"):
        training.train(copy.deepcopy(target), blobs(), steps=1, guided=guided)


def test_the_cache_follows_a_guide_that_changes():
    target, guide, x = plain(1), models.build("mlp", (8,), 4, device="cpu"), blobs()[0]
    cached = guidance.Guidance(target, guide, cache=True)
    before = cached(x)[1]
    training.train(guide, blobs(), steps=5)
    assert before != cached(x)[1] == guidance.Guidance(target, guide)(x)[1]
