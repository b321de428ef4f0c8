import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from analysis import guidance, models
from analysis.runtime import seeded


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
    guided = guidance.Guidance(target, guide, metric=metric, weight=0.5, safeguard=False)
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


@pytest.mark.parametrize(("name", "taps"), [("resnet18", 21), ("resnet50", 54)])
def test_the_papers_guides_have_its_number_of_taps(name, taps):
    from torchvision.models import get_model

    target = models.build("mlp", (3, 32, 32), 2, device="cpu")
    for guide in (get_model(name), models.build(f"imagenet_{name}", (3, 32, 32), 2, device="cpu")):
        guided = guidance.Guidance(target, guide)
        guided(torch.rand(4, 3, 32, 32))
        assert len(guided.pairs) == taps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": [("dense1", "dense1.weight")]}, "is a parameter. Did you mean 'dense1'"),
        ({"pairs": [("dens1", "dense1")]}, "Did you mean 'dense1'"),
        ({"pairs": [("dense1#2", "dense1")]}, "no more calls than it makes"),
        ({"pairs": ("dense1", "dense1")}, "list of"),
        ({"pairs": []}, "no layer"),
        ({"metric": "ckaa"}, "Did you mean 'cka'"),
        ({"metric": lambda x, y: guidance.cka(x, y).detach()}, "without a gradient"),
        ({"metric": lambda x, y: x.mean(0)}, "one number"),
        ({"collisions": "mean"}, "sum, last"),
        ({"guide_mode": "train", "cache": True}, "Turn cache off"),
        ({"batch_axis": 2}, "no axis 2"),
        ({"disconnect": -1}, "at least 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        guidance.Guidance(mlp(1), mlp(1), **arguments)(torch.randn(8, 5).double())


def test_last_wins_keeps_the_last_guide_layer_of_each_collision():
    target, guide, x = mlp(3), mlp(6), torch.randn(12, 5).double()
    kept = [("dense2", "dense1"), ("dense4", "dense2"), ("dense6", "dense3")]
    every = guidance.layer_pairs(target, guide, x)
    assert len(every) == 6
    assert guidance.layer_pairs(target, guide, x, collisions="last") == kept
    expected = guidance.Guidance(target, guide, pairs=kept)(x)[1]
    for pairs in (None, every):
        guided = guidance.Guidance(target, guide, pairs=pairs, collisions="last")
        assert_close(guided(x)[1], expected)
        assert guided.pairs == kept


@pytest.mark.parametrize("metric", guidance.METRICS)
def test_first_and_second_derivatives_of_the_penalty(metric):
    target, guide = mlp(2, width=4), mlp(3)
    target.relu1 = target.relu2 = nn.Tanh()
    guided, seen = guidance.Guidance(target, guide, metric=metric), torch.randn(6, 5).double()

    def penalty(x):
        return guided(x, guide_input=seen)[1]

    x = torch.randn(6, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(penalty, x)
    assert torch.autograd.gradgradcheck(penalty, x)


def test_the_triangle_metric_is_the_triangle_of_rsa():
    target, guide, x = mlp(1), mlp(1, width=4), torch.randn(9, 5).double()
    expected = 1 - guidance.rsa(target.dense1(x), guide.dense1(x), triangle=True)
    assert_close(guidance.Guidance(target, guide, metric="triangle_rsa")(x)[1], expected)


def test_the_cka_gradient_is_orthogonal_to_the_layer_and_its_columns_sum_to_zero():
    x = torch.randn(12, 5, dtype=torch.float64, requires_grad=True)
    target = nn.Sequential(nn.Identity())
    guidance.Guidance(target, mlp(1), pairs=[("relu1", "0")])(x)[1].backward()
    assert x.grad.norm() > 0.01
    assert abs((x.grad * x).sum()) < 1e-12
    assert x.grad.sum(0).abs().max() < 1e-12


@pytest.mark.parametrize("metric", guidance.METRICS)
@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_layer_scores_zero_and_leaves_the_gradients_finite(metric, dead):
    pair = [mlp(2), mlp(2)]
    pair[dead].dense1.bias.data.fill_(-100)
    guided = guidance.Guidance(*pair, metric=metric)
    guided(torch.randn(12, 5).double())[1].backward()
    assert guided.similarity[0] > 0
    assert guided.similarity[1] == 0
    assert all(p.grad.isfinite().all() for p in pair[0][:-1].parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("metric", guidance.METRICS)
def test_autocast_barely_changes_the_gradient_even_around_the_backward_pass(metric, dtype):
    target, x = mlp(1).float(), 100 * torch.randn(32, 5)
    guided = guidance.Guidance(target, mlp(1).float(), metric=metric)
    (exact,) = torch.autograd.grad(guided(x)[1], target.dense1.weight)
    with torch.autocast("cpu", dtype):
        (low,) = torch.autograd.grad(guided(x)[1], target.dense1.weight)
    assert (low - exact).norm() < 0.05 * exact.norm()


def test_the_history_has_each_guided_step_and_stops_at_the_disconnect():
    target, guide = mlp(2), mlp(3)
    guided, calls, logged = guidance.Guidance(target, guide, disconnect=300), [], {}
    assert guided.history().similarity.shape == (0, 0)
    guide.register_forward_hook(lambda *_: calls.append(guided.step))
    for step in range(302):
        penalty = guided(torch.randn(1 if step == 2 else 6, 5).double())[1]
        assert (penalty == 0) == (step == 2 or step >= 300)
        logged |= {step: guided.similarity} if penalty else {}
        if step == 5:
            with torch.no_grad():  # Validation is no step.
                guided(torch.randn(6, 5).double())
    history = guided.history()
    assert max(calls) == 299
    assert history.step.values.tolist() == list(logged)
    assert_close(torch.tensor(history.similarity.values), torch.stack(list(logged.values())))
    assert history.target_layer.values.tolist() == ["dense1", "dense1", "dense2"]


@pytest.mark.parametrize("metric", ["cka", "ridge"])
def test_the_cache_spares_the_guide_only_for_the_very_same_batch(metric):
    target, guide, calls, x = mlp(2), mlp(3), [], torch.randn(12, 5).double()
    batches = [x, x.flip(0), x.clone(), x + 1e-9, x.flip(0)]
    expected = [guidance.Guidance(target, guide, metric=metric)(batch)[1] for batch in batches]
    guide.register_forward_hook(lambda *_: calls.append(1))
    cached = guidance.Guidance(target, guide, metric=metric, cache=True)
    assert [cached(batch)[1] for batch in batches] == expected
    assert len(calls) == 3


def test_a_full_cache_warns_once_and_stays_right(monkeypatch):
    monkeypatch.setattr("analysis.guidance.guide.CACHE_BYTES", 1500)
    target, guide, batches = mlp(1), mlp(1), torch.randn(4, 12, 5).double()
    cached = guidance.Guidance(target, guide, cache=True)
    with pytest.warns(UserWarning, match="full after 2 batches") as caught:
        penalties = [cached(x)[1] for x in [*batches, *batches]]
    assert len(caught) == 1
    assert penalties == [guidance.Guidance(target, guide)(x)[1] for x in batches] * 2


def test_a_guide_in_training_mode_uses_batch_statistics_and_comes_back_unchanged():
    guide = models.build("deep_fcn", (5,), 2, depth=2, device="cpu").double().eval()
    target, x, before = mlp(1), 3 * torch.randn(12, 5).double(), copy.deepcopy(guide)
    guided = guidance.Guidance(target, guide, pairs=[("relu2", "dense1")], guide_mode="train")
    expected = guidance.cka(target.dense1(x), copy.deepcopy(guide).train()[:-1](x))
    assert_close(guided(x)[1], 1 - expected)
    assert_close(guide.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not any(module.training for module in guide.modules())


def test_a_guides_dropout_is_fresh_at_each_step_and_leaves_the_global_stream_alone():
    target, guide, x = mlp(1), nn.Sequential(nn.Dropout(), mlp(1)), torch.randn(12, 5).double()
    state = torch.get_rng_state()
    for mode, distinct in [("eval", 1), ("train", 3)]:
        guided = guidance.Guidance(target, guide, guide_mode=mode)
        assert len({guided(x)[1].item() for _ in range(3)}) == distinct
    assert torch.get_rng_state().equal(state)


class Reader(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        with seeded(0):
            self.rnn, self.head = nn.RNN(5, 4, batch_first=batch_first), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[1][0])


@pytest.mark.parametrize("length", [6, 8])
def test_a_time_first_model_is_read_along_its_batch_axis_even_if_both_are_as_long(length):
    x, guide = torch.randn(8, length, 5), models.build("mlp", (length, 5), 2, device="cpu")
    expected = guidance.Guidance(Reader(batch_first=True), guide)(x)[1]
    time_first = guidance.Guidance(Reader(batch_first=False), guide, batch_axis=(1, 0))
    for _ in range(2):
        assert_close(time_first(x.transpose(0, 1), guide_input=x)[1], expected)
    both = guidance.Guidance(Reader(False), Reader(False), batch_axis=1)
    assert abs(both(x.transpose(0, 1))[1]) < 1e-6


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("metric", guidance.METRICS)
def test_activation_checkpointing_gives_the_same_gradient_or_is_refused(metric):
    target, guide, x = mlp(2), mlp(2), torch.randn(12, 5).double().requires_grad_()

    def gradient(model):
        output, penalty = guidance.Guidance(model, guide, metric=metric)(x)
        return torch.autograd.grad(output.sum() + penalty, target.dense1.weight)

    assert_close(gradient(Checkpointed(target, reentrant=False)), gradient(target))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        guidance.Guidance(Checkpointed(target, reentrant=True), guide, metric=metric)(x)


@pytest.mark.parametrize("metric", guidance.METRICS)
def test_a_guidance_can_be_sent_to_another_process(metric):
    guided, x = (
        guidance.Guidance(mlp(2), mlp(2), metric=metric, cache=True),
        torch.randn(8, 5).double(),
    )
    penalty = guided(x)[1]
    assert pickle.loads(pickle.dumps(guided))(x)[1] == penalty


def test_a_guide_input_of_other_examples_is_refused():
    with pytest.raises(ValueError, match="8 examples and guide_input 6"):
        guidance.Guidance(mlp(1), mlp(1))(torch.randn(8, 5), guide_input=torch.randn(6, 5))


@pytest.mark.parametrize("noise", guidance.NOISES)
def test_aligning_on_noise_feeds_both_the_same_noise_and_aligns_them_on_new_inputs(noise):
    target, guide, like = mlp(2), mlp(2), 2 + torch.rand(32, 5).double()
    head, fed = target.head.weight.clone(), {target: [], guide: []}
    for model in fed:
        model.register_forward_pre_hook(lambda module, args: fed[module].append(args[0]))
    guided = guidance.Guidance(target, guide)
    history = guidance.align_on_noise(guided, like, steps=80, lr=0.02, noise=noise)
    ours, theirs = (torch.cat(inputs) for inputs in fed.values())
    assert ours.equal(theirs)
    assert len(ours.unique(dim=0)) == 80 * 32
    moments = [0, 1] if noise == "gaussian" else [2.5, 12**-0.5]
    assert [ours.mean().item(), ours.std().item()] == pytest.approx(moments, abs=0.03)
    assert (history.similarity[0] < 0.8).any()
    assert (history.similarity[-1] > 0.9).all()
    assert target.head.weight.equal(head)


def test_a_token_model_is_aligned_on_random_tokens():
    target, fed = models.Recurrent(9, 2, width=4), []
    target.register_forward_pre_hook(lambda module, args: fed.append(args[0]))
    guided = guidance.Guidance(target, models.Transformer(9, 2))
    guidance.align_on_noise(guided, torch.randint(3, 7, (16, 5)), steps=3)
    assert torch.cat(fed).unique().tolist() == [3, 4, 5, 6]
