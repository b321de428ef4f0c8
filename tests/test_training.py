import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from analysis import models, training

X, Y = torch.linspace(-2, 2, 33).reshape(11, 3).sin(), torch.arange(11) % 2


def test_the_loop_equals_momentum_sgd_written_out():
    model = nn.Linear(3, 2)
    reference, velocity = copy.deepcopy(model), [0, 0]
    for step in range(4):
        loss = cross_entropy(reference(X), Y) + reference.weight.square().sum()
        slopes = torch.autograd.grad(loss, [*reference.parameters()])
        scale = min(1, 0.1 / nn.utils.parameters_to_vector(slopes).norm())
        for i, parameter in enumerate(reference.parameters()):
            velocity[i] = 0.9 * velocity[i] + scale * slopes[i] + 0.01 * parameter.data
            parameter.data -= 0.5 * (1 - (step + 0.5) / 4) * velocity[i]

    def guided(x):
        return model(x), model.weight.square().sum()

    settings = {"optimizer": "sgd", "schedule": "linear", "clip": 0.1, "weight_decay": 0.01}
    training.train(model, (X, Y), steps=4, lr=0.5, guided=guided, **settings)
    assert_close(model.state_dict(), reference.state_dict())


def test_measuring_happens_at_the_chosen_steps_and_changes_no_bit():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    plain, reseeded = copy.deepcopy(model), copy.deepcopy(model)

    def measure(model):
        seen = model[1].num_batches_tracked.item()
        return {"seen": seen, "noise": torch.rand(()).item(), **training.evaluate(model, (X, Y))}

    history = training.train(model, (X, Y), steps=9, batch_size=5, measure=measure, at=[9, 0, 4])
    training.train(plain, (X, Y), steps=9, batch_size=5)
    training.train(reseeded, (X, Y), steps=9, batch_size=5, seed=1)
    assert history.seen.values.tolist() == history.step.values.tolist() == [0, 4, 9]
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[0].weight, reseeded[0].weight)


@pytest.mark.parametrize(("data", "sizes"), [((X, Y), [4] * 5), ([(X[:3], Y[:3])] * 3, [3] * 5)])
def test_data_starts_again_when_it_runs_out(data, sizes):
    model, seen = nn.Linear(3, 2), []
    model.register_forward_pre_hook(lambda module, args: seen.append(len(args[0].unique(dim=0))))
    training.train(model, data, steps=5, batch_size=4)
    assert seen == sizes


def test_evaluation_weighs_batches_and_needs_every_label_right():
    scores, y = torch.randn(11, 3, 2), torch.randint(3, (11, 2))
    y[:4] = scores[:4].argmax(1)
    result = training.evaluate(nn.Unflatten(1, (3, 2)), (scores.flatten(1), y), batch_size=4)
    assert result["loss"] == pytest.approx(cross_entropy(scores, y).item())
    assert result["accuracy"] == pytest.approx((scores.argmax(1) == y).all(1).sum().item() / 11)
    # An output as long as its input is a map, unless the task is given.
    assert training.evaluate(nn.Identity(), (scores, y), batch_size=4, task="classes") == result
    by_place = training.evaluate(nn.Identity(), (scores, y))["accuracy"]
    assert by_place == pytest.approx((scores.argmax(1) == y).float().mean().item())


def test_divergence_is_reported_and_gives_no_accuracy():
    model = nn.Linear(3, 2)
    with pytest.warns(RuntimeWarning, match="diverged"):
        training.train(
            model, (X, Y), steps=20, lr=1e6, optimizer="sgd", loss=training.squared_error
        )
    assert torch.tensor(training.evaluate(model, (X, Y))["accuracy"]).isnan()


def test_checkpoints_span_the_run():
    assert training.checkpoints(1000, 5, log=True) == [0, 1, 10, 100, 1000]
    assert training.checkpoints(2, 9) == [0, 1, 2]
    with pytest.raises(ValueError, match="step 5 of 4"):
        training.train(nn.Linear(3, 2), (X, Y), steps=4, at=[5])


@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_token_scores_are_means_over_the_scored_positions(batch_size):
    logits, y = torch.randn(5, 3, 6), torch.randint(3, (5, 6))
    y[0], y[1:3, :4] = -100, -100
    scores = training.evaluate(nn.Identity(), (logits, y), task="tokens", batch_size=batch_size)
    assert scores["loss"] == pytest.approx(cross_entropy(logits, y).item())
    assert scores["accuracy"] == (logits.argmax(1) == y).sum().item() / 16


@pytest.mark.parametrize(("top", "accuracy"), [(1, 0.25), (3, 0.75), (5, 1)])
def test_top_k_accuracy(top, accuracy):
    data = torch.arange(4.0).repeat(4, 1), torch.arange(4)
    assert training.evaluate(nn.Identity(), data, top=top)["accuracy"] == accuracy


@pytest.mark.parametrize("optimizer", training.OPTIMIZERS)
def test_it_gives_the_weights_of_a_plain_loop(optimizer):
    x, y = torch.randn(12, 2, 6, 6, dtype=torch.float64), torch.arange(12) % 3
    model = models.build("cnn", x.shape[1:], 3, device="cpu").double()
    plain = copy.deepcopy(model)
    update = training.OPTIMIZERS[optimizer](plain.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(5):
        update.zero_grad()
        cross_entropy(plain(x), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        update.step()
    training.train(
        model, [(x, y)], steps=5, lr=0.01, weight_decay=0.1, clip=0.5, optimizer=optimizer
    )
    assert_close(model.state_dict(), plain.state_dict())


def test_a_model_of_your_own_gets_images_in_the_usual_layout():
    class Own(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    model, x = Own(2, 2, 3), torch.randn(8, 2, 4, 4)
    before = model.weight.clone()
    training.train(model, (x, torch.arange(8)), steps=1)
    assert not model.weight.equal(before)
