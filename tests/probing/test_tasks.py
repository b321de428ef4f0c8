"""Every entry point on every task equals a plain reference, or refuses by name."""

import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from analysis import (
    features,
    geometry,
    gradients,
    guidance,
    models,
    partition,
    probing,
    tracking,
    training,
)

SOURCE = torch.Generator().manual_seed(0)
N, LENGTH = 48, 5
X = torch.randn(N, 4, generator=SOURCE, dtype=torch.float64)
CLASS, BITS = (torch.randint(n, (N, 3), generator=SOURCE) for n in (3, 2))
REAL = torch.randn(N, 3, generator=SOURCE, dtype=torch.float64) * torch.tensor([1, 5, 0.1]) + 2
SOFT = REAL.softmax(1)
TOKENS, TAGS = (torch.randint(n, (N, LENGTH), generator=SOURCE) for n in (7, 3))
TAGS[torch.rand(N, LENGTH, generator=SOURCE) < 0.3] = -100
TAGS[:, 0] = CLASS[:, 0]


class Ending(nn.Module):
    def __init__(self, outputs, end, tokens=False):
        super().__init__()
        torch.manual_seed(3)
        self.first = nn.Embedding(7, 4) if tokens else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.ReLU())
        self.head, self.end = nn.Linear(6, outputs), end
        self.head.weight.data *= 4
        self.double()

    def logits(self, x):
        return self.head(self.body(self.first(x)))

    def forward(self, x):
        return self.end(self.logits(x))


@dataclass
class Case:
    """`reference` takes the raw logits, and gives the loss and the scores by their definitions."""

    model: Any
    x: Any
    y: Any
    reference: Any
    task: Any = None
    has_one_class: bool = False
    prediction: Any = None


def classes(z):
    loss = -z.log_softmax(1)[range(N), CLASS[:, 0]].mean()
    return loss, {"accuracy": (z.argmax(1) == CLASS[:, 0]).double().mean()}


def soft(z):
    right = z.argmax(1) == SOFT.argmax(1)
    return -(SOFT * z.log_softmax(1)).sum(1).mean(), {"accuracy": right.double().mean()}


def yes_or_no(z):
    y = BITS[:, : z.shape[1]]
    right = (z > 0) == y
    each = {"label_accuracy": right.double().mean()} if z.shape[1] > 1 else {}
    return (f.softplus(z) - y * z).mean(), {"accuracy": right.all(1).double().mean(), **each}


def regression(z):
    y = REAL[:, : z.shape[1]]
    errors = (z - y).square()
    return errors.mean(), {"r2": (1 - errors.mean(0) / y.var(0, correction=0)).mean()}


def by_token(z, y):
    z, y = z[y >= 0], y[y >= 0]
    loss = -z.log_softmax(1)[range(len(y)), y].mean()
    return loss, {"accuracy": (z.argmax(1) == y).double().mean()}


def tags(z):
    return by_token(z, TAGS)


def next_token(z):
    loss, scores = by_token(z[:, :-1], TOKENS[:, 1:])
    return loss, scores | {"perplexity": loss.exp()}


def same(z):
    return z


def one_class(model, y, reference, prediction=lambda z: z.argmax(1)):
    return Case(model, X, y, reference, None, True, prediction)


def one_logit(end, y):
    return one_class(Ending(1, end), y, yes_or_no, lambda z: (z[:, 0] > 0).long())


def tagger(outputs, end, y=TAGS, reference=tags, task=None):
    return Case(Ending(outputs, end, tokens=True), TOKENS, y, reference, task)


AHEAD = f.pad(TOKENS[:, 1:], (0, 1), value=-100)
CASES = {
    "logits": lambda: one_class(Ending(3, same), CLASS[:, 0], classes),
    "probabilities": lambda: one_class(Ending(3, nn.Softmax(1)), CLASS[:, 0], classes),
    "log probabilities": lambda: one_class(Ending(3, nn.LogSoftmax(1)), CLASS[:, 0], classes),
    "a column of classes": lambda: one_class(Ending(3, same), CLASS[:, :1], classes),
    "classes as floats": lambda: one_class(Ending(3, same), CLASS[:, 0].double(), classes),
    "one-hot": lambda: one_class(Ending(3, same), f.one_hot(CLASS[:, 0]), classes),
    "soft labels": lambda: one_class(Ending(3, same), SOFT, soft),
    "one logit": lambda: one_logit(same, BITS[:, 0]),
    "one flat logit": lambda: one_logit(torch.flatten, BITS[:, :1].double()),
    "one probability": lambda: one_logit(torch.sigmoid, BITS[:, 0].bool()),
    "several labels": lambda: Case(Ending(3, same), X, BITS.double(), yes_or_no),
    "several probabilities": lambda: Case(Ending(3, torch.sigmoid), X, BITS, yes_or_no),
    "one target": lambda: Case(Ending(1, same), X, REAL[:, 0], regression),
    "one flat target": lambda: Case(Ending(1, torch.flatten), X, REAL[:, :1], regression),
    "three targets": lambda: Case(Ending(3, same), X, REAL, regression),
    "tags last": lambda: tagger(3, same),
    "tags first": lambda: tagger(3, lambda z: z.mT),
    "as many tags as positions, last": lambda: tagger(LENGTH, same),
    "as many tags as positions, first": lambda: tagger(LENGTH, lambda z: z.mT.contiguous()),
    "next token": lambda: tagger(7, same, TOKENS, next_token, "next_token"),
    "next token, shifted already": lambda: tagger(7, same, AHEAD, next_token),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def expected(case):
    loss, scores = case.reference(case.model.logits(case.x))
    return {name: value.item() for name, value in {"loss": loss, **scores}.items()}


def slopes(case):
    loss = case.reference(case.model.logits(case.x))[0]
    return torch.autograd.grad(loss, [*case.model.parameters()])


@pytest.mark.parametrize("batch_size", [7, 1024])
def test_evaluation(case, batch_size):
    found = training.evaluate(case.model, (case.x, case.y), task=case.task, batch_size=batch_size)
    assert found == pytest.approx(expected(case))


def test_a_training_step(case):
    wanted = [p - 0.1 * g for p, g in zip(case.model.parameters(), slopes(case), strict=True)]
    options = {"steps": 1, "optimizer": "sgd", "lr": 0.1, "batch_size": N, "task": case.task}
    training.train(case.model, (case.x, case.y), **options)
    torch.testing.assert_close([*case.model.parameters()], wanted)


def test_the_tracker(case):
    result = tracking.Tracker(case.model, (case.x, case.y), "performance", task=case.task).result
    found = {name[len("train_") :]: v.item() for name, v in result["performance"].data_vars.items()}
    assert found == pytest.approx(expected(case))


def test_the_gradient_in_uneven_batches(case):
    data, options = (case.x, case.y), {"batch_size": 7, "task": case.task}
    norm = torch.cat([slope.flatten() for slope in slopes(case)]).norm().item()
    found = gradients.gradient_bias(case.model, None, data, data, **options)
    assert found.train_norm == pytest.approx(norm)
    assert gradients.step_bias(case.model, None, data, data, **options).uddr_train == pytest.approx(
        1
    )


def test_a_model_that_teaches_itself_has_half_its_loss(case):
    taught = guidance.Distillation(case.model, case.model, task=case.task)
    assert taught.loss(taught(case.x), case.y).item() == pytest.approx(expected(case)["loss"] / 2)


def test_a_copy_of_the_head_as_an_auxiliary_one(case):
    helped = guidance.AuxiliaryLosses(case.model, ["body"], case.x, weight=0.5, task=case.task)
    helped.heads[0].load_state_dict(case.model.head.state_dict())
    assert helped.loss(helped(case.x), case.y).item() == pytest.approx(1.5 * expected(case)["loss"])


def test_the_read_out(case):
    if case.x is TOKENS:
        with pytest.raises(ValueError, match="one at each position"):
            features.read_out(case.model, (case.x, case.y), task=case.task)
        return
    rows, predicted = features.read_out(case.model, (case.x, case.y), batch_size=7)
    torch.testing.assert_close(rows, case.model.body(X))
    if case.has_one_class:
        assert torch.equal(predicted, case.prediction(case.model.logits(X)))


def test_only_classifiers_have_an_agreement(case):
    if case.x is X:
        found = features.tensor_of_models(
            [case.model] * 2, (case.x, case.y), k=2, corr_threshold=0.5
        )
        assert ("agreement" in found) == case.has_one_class
        if case.has_one_class:
            assert found.accuracy == pytest.approx(expected(case)["accuracy"])


def test_the_attack_and_the_boundary(case):
    if case.x is TOKENS:
        with pytest.raises(TypeError, match="For tokens"):
            partition.pgd_accuracy(case.model, (case.x, case.y), epsilon=0, bounds=None)
    elif case.has_one_class:
        found = partition.pgd_accuracy(case.model, (X, case.y), epsilon=0, steps=1, bounds=None)
        assert found.accuracy == found.robust_accuracy == pytest.approx(expected(case)["accuracy"])
        z = case.model.logits(partition.boundary_points(case.model, (3 * X, case.y), bisections=40))
        assert (
            len(z) == N and (z if z.shape[1] == 1 else z.topk(2).values.diff()).abs().max() < 1e-8
        )
    else:
        with pytest.raises(ValueError, match=r"the task is (regression|multilabel)"):
            partition.pgd_accuracy(case.model, (X, case.y), epsilon=0, bounds=None)
        with pytest.raises(ValueError, match=r"the task is (regression|multilabel)"):
            partition.boundary_ratio(case.model, (X, case.y), radius=1)


def test_readings_of_hidden_layers_do_not_depend_on_the_task(case):
    plain, at = Ending(3, same, case.x is TOKENS), "first" if case.x is TOKENS else None
    for read in [
        lambda m, d: partition.local_complexity(m, d, radius=1, at=at).crossings,
        lambda m, d: guidance.compare_layers(m, plain, d, layers_a=["body"]).similarity,
        lambda m, d: guidance.layer_dimensions(m, d, layers=["body"]).effective_rank,
    ]:
        assert read(case.model, (case.x, case.y)).equals(read(plain, case.x))


def test_the_geometry_of_the_first_output(case):
    if case.x is X:
        g = torch.func.vmap(torch.func.grad(lambda x: case.model(x[None]).flatten()[0]))(X)
        assert geometry.geometry_at(case.model, probes=X).G.values == pytest.approx(
            (g.T @ g / N).detach()
        )


def test_a_probe_of_real_targets_is_a_ridge_regression():
    model, y = Ending(3, same), X[:, :2].square()
    found = guidance.linear_probes(model, (X[:30], y[:30]), (X[30:], y[30:]), layers=["body.0"])
    h = model.body[0](X).detach()
    h = (h - h[:30].mean(0)) / (h[:30].std(0) + 1e-5)
    solved = torch.linalg.solve(h[:30].T @ h[:30] + torch.eye(6), h[:30].T @ y[:30])
    errors = (h[30:] @ solved + y[:30].mean(0) - y[30:]).square().mean(0)
    assert found.r2.item() == pytest.approx((1 - errors / y[30:].var(0, correction=0)).mean())


def test_a_read_out_does_without_labels_of_another_task():
    model = Ending(3, same)
    assert torch.equal(features.read_out(model, (X, REAL[:, 0]))[1], model(X).argmax(1))


def test_an_ensemble_of_regressions_is_trained_as_such():
    members = [nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1)) for _ in range(2)]
    found = features.train_ensemble(members, (X, 3 * X[:, 0]), steps=200, lr=0.02)
    assert found.train_r2.min() > 0.95


@pytest.mark.parametrize(("channels", "shape"), [(3, (5, 4)), (1, (5, 4)), (3, (7,))])
def test_a_segmentation_is_scored_at_each_place(channels, shape):
    model = (nn.Conv2d if len(shape) == 2 else nn.Conv1d)(2, channels, 1)
    x, y = torch.randn(6, 2, *shape), torch.randint(2, (6, *shape))
    predicted = model(x).argmax(1) if channels > 1 else model(x)[:, 0] > 0
    right = (predicted == y).double().mean().item()
    assert training.evaluate(model, (x, y))["accuracy"] == pytest.approx(right)


def test_a_squeezed_last_batch_of_one():
    model, data = Ending(1, torch.squeeze), (X, BITS[:, 0])
    whole = training.evaluate(model, data)
    assert training.evaluate(model, data, batch_size=N - 1) == pytest.approx(whole)


def test_logits_between_zero_and_one_are_no_probabilities():
    model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), nn.Linear(3, 1))
    model[2].weight.data.fill_(0.1), model[2].bias.data.zero_()
    assert training.evaluate(model, (X, torch.ones(N)))["accuracy"] == 1


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (Ending(1, same), (X, CLASS[:, 0]), "whole numbers from 0 to 2"),
        (Ending(3, same), (X, REAL[:, 0]), "no class numbers"),
        (Ending(3, same), (X, CLASS[:, :2]), "No axis of the output"),
        (Ending(7, same, True), (TOKENS, TOKENS), "repeat each token or predict the next"),
        (Ending(1, same), [(X, BITS[:, 0].double()), (X, REAL[:, 0])], "others regression"),
    ],
)
def test_an_unclear_task_is_refused(model, data, message):
    with pytest.raises(probing.UnclearTaskError, match=f"{message}.*Give `task`"):
        training.evaluate(model, data)


def test_training_looks_at_all_the_labels_that_it_holds():
    y = torch.zeros(N).index_fill(0, torch.tensor([17]), 2.5)
    with pytest.raises(probing.UnclearTaskError, match="others regression"):
        training.train(Ending(1, same), (X, y), steps=1, batch_size=2)


def test_a_loss_of_your_own_can_do_without_the_task():
    model, y = Ending(1, same), CLASS[:, 0]
    with pytest.warns(UserWarning, match="only the loss"):
        found = training.evaluate(model, (X, y), loss=lambda z, y: (z[:, 0] - y).abs().mean())
    assert found == {"loss": pytest.approx((model(X)[:, 0] - y).abs().mean().item())}
    assert "r2" in training.evaluate(model, (X, y), task="regression")


def test_the_cross_entropy_of_one_output_is_refused():
    with pytest.raises(ValueError, match="always 0"):
        training.train(Ending(1, same), (X, REAL[:, :1]), steps=1, loss=f.cross_entropy)


def test_a_network_of_nan_has_no_reading():
    model, data = Ending(3, same), (X, CLASS[:, 0])
    model.body[0].weight.data.fill_(math.nan)
    assert all(map(math.isnan, training.evaluate(model, data).values()))
    for measure in [
        lambda: features.read_out(model, data),
        lambda: partition.pgd_accuracy(model, data, epsilon=0.1, bounds=None),
        lambda: partition.boundary_points(model, X),
        lambda: partition.local_complexity(model, X, radius=1),
        lambda: gradients.gradient_bias(model, None, data, data),
    ]:
        with pytest.raises(ValueError, match="NaN"):
            measure()
    with pytest.warns(UserWarning, match="not finite"):
        assert guidance.layer_dimensions(model, X).effective_rank.isnull().all()


class Fixed(nn.Module):
    """Takes five positions of three numbers and no other length."""

    def __init__(self, *shape):
        super().__init__()
        self.head, self.shape = nn.Linear(15, math.prod(shape)), shape

    def forward(self, x):
        return self.head(x.flatten(1)).unflatten(1, self.shape)


def test_a_class_axis_that_nothing_tells_is_asked_for():
    model, x = Fixed(5, 5), torch.randn(N, 5, 3)
    for inputs in (x, x.flatten(1), x[:, None]):
        data = inputs, model(x).argmax(2)
        with pytest.raises(probing.UnclearTaskError, match="either axis"):
            training.evaluate(model, data)
        assert training.evaluate(model, data, task=probing.Task("tokens", -1))["accuracy"] == 1
    assert training.evaluate(model, (x, model(x).argmax(1)), task="classes")["accuracy"] == 1


def test_a_model_built_for_two_labels_of_two_classes_needs_no_task():
    model, x = models.build("mlp", (3, 2), (2, 2), device="cpu"), torch.randn(N, 3, 2)
    y = model(x).argmax(1)
    y[:12, 0] = 1 - y[:12, 0]
    assert training.evaluate(model, (x, y))["accuracy"] == 0.75


class Ends(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end

    def forward(self, x):
        return self.end(self.body(x))


@pytest.mark.parametrize(
    ("model", "x", "axis"),
    [
        (Ends(nn.Conv1d(3, 5, 1), lambda z: z.mT), torch.randn(N, 3, 5), 2),
        (nn.Conv1d(3, 4, 2, stride=2), torch.randn(N, 3, 10), 1),
        (Ends(nn.Embedding(7, 3), lambda z: z.mT), TOKENS, 1),
    ],
)
def test_an_output_that_follows_the_inputs_length_is_scored_at_each_position(model, x, axis):
    y = model(x).argmax(axis)
    y[:, 0] = (y[:, 0] + 1) % 3
    assert training.evaluate(model, (x, y))["accuracy"] == pytest.approx(0.8)


def test_factors_as_many_as_the_inputs_positions_are_no_map():
    model = Ends(nn.Conv1d(3, 8, 1), lambda z: z.mean(2).unflatten(1, (4, 2)))
    y = model(x := torch.randn(N, 3, 2)).argmax(1)
    y[:, 0] = (y[:, 0] + 1) % 4
    assert training.evaluate(model, (x, y))["accuracy"] == 0
    with pytest.raises(probing.UnclearTaskError, match="factors that must all be right"):
        training.evaluate(Fixed(4, 3), (torch.randn(N, 5, 3), CLASS))


def test_a_one_hot_segmentation_is_scored_at_each_place():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(6, 2, 5, 4)
    y = model(x).argmax(1)
    y[:, 0] = (y[:, 0] + 1) % 3
    one_hot = f.one_hot(y, 3).movedim(3, 1).float()
    assert training.evaluate(model, (x, one_hot))["accuracy"] == pytest.approx(0.8)


@pytest.mark.parametrize("y", [BITS[:, :1].double(), BITS[:, :1], BITS.double(), SOFT])
def test_a_regression_on_labels_that_look_like_classes_is_not_read_as_logits(y):
    x = y + 0.1 * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).double()
    model = Ends(nn.Identity(), same)
    with pytest.raises(probing.UnclearTaskError, match="as a regression's would"):
        training.evaluate(model, (x, y))
    assert training.evaluate(model, (x, y), task="regression")["r2"] > 0.4
    assert "accuracy" in training.evaluate(model, (8 * x - 4, y))


def test_a_squared_error_states_that_zeros_and_ones_are_values():
    model, data = Ending(1, same), (X, BITS[:, :1].double())
    found = training.evaluate(model, data, loss=nn.MSELoss())
    assert found == pytest.approx(training.evaluate(model, data, task="regression"))


WEIGHTS = torch.tensor([1, 5, 0.1], dtype=torch.float64)
SORTED = CLASS[:, 0].sort().values


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(WEIGHTS),
        nn.CrossEntropyLoss(ignore_index=1, label_smoothing=0.1),
        lambda z, y: f.nll_loss(z.log_softmax(1), y, WEIGHTS),
        lambda z, y: 3 * f.cross_entropy(z, y, weight=WEIGHTS) + 1,
        lambda z, y: f.cross_entropy(z, y, WEIGHTS, reduction="none").mean(),
        lambda z, y: (z[:, 0] - y).abs().mean(),
    ],
)
def test_a_loss_of_your_own_does_not_depend_on_the_batches(loss):
    model, data = Ending(3, same), (X, SORTED)
    whole = loss(model(X), SORTED)
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(whole, [*model.parameters()])])
    found = training.evaluate(model, data, loss=loss, batch_size=7)
    assert found["loss"] == pytest.approx(whole.item())
    found = gradients.gradient_bias(model, loss, data, data, batch_size=7)
    assert found.train_norm == pytest.approx(norm.norm().item())


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(reduction="sum"),
        lambda z, y: f.cross_entropy(z, y).sqrt(),
        lambda z, y: (
            (WEIGHTS[y] * f.cross_entropy(z, y, reduction="none")).sum() / WEIGHTS[y].sum()
        ),
    ],
)
def test_a_loss_that_is_no_mean_is_taken_only_in_one_batch(loss):
    model, data = Ending(3, same), (X, CLASS[:, 0])
    found = training.evaluate(model, data, loss=loss)
    assert found["loss"] == pytest.approx(loss(model(X), data[1]).item())
    with pytest.raises(ValueError, match="no mean over the examples"):
        training.evaluate(model, data, loss=loss, batch_size=7)


def test_the_labels_that_a_loss_ignores_are_not_scored():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(6, 2, 5, 4)
    y = model(x).argmax(1).where(x[:, 0] > 0, 255)
    assert (
        training.evaluate(model, (x, y), loss=nn.CrossEntropyLoss(ignore_index=255))["accuracy"]
        == 1
    )
