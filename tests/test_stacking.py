"""Runs that train as one stack end as they would one by one, or else do not stack."""

import gc
import random
import warnings
from functools import partial
from itertools import count, cycle

import pytest
import torch
import xarray as xr
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from analysis import guidance, lockstep, models, runtime, stacking, training
from analysis.cache.steps import Reader, Shared
from analysis.cache.store import Store
from analysis.runtime import CPU, seeded
from tests.notebook.conftest import Kernel

X, Y = torch.randn(40, 1, 6, 6, dtype=torch.float64), torch.arange(40) % 3
BUDGET = {"steps": 21, "batch_size": 8, "lr": 0.01, "weight_decay": 0.01, "schedule": "trapezoid"}


def zoo(name="mlp", **design):
    design = {"width": 16, "depth": 3} | design
    return models.build(name, (1, 6, 6), 3, device="cpu", **design).double()


class Own(nn.Module):
    """Written as people write them, with `middle(self, h)` on (example, row, unit)."""

    def __init__(self, middle=lambda self, h: h):
        super().__init__()
        self.rows, self.head = nn.Linear(6, 4, bias=False).double(), nn.Linear(24, 3).double()
        self.middle, self.calls = middle, 0

    def forward(self, x):
        h = self.middle(self, torch.relu_(self.rows(x[:, 0])))
        return self.head(h.view(x.size(0), -1))


def counting(self, h):
    self.calls += 1
    return h * min(1, self.calls / 10)


def changed(change):
    change(model := zoo())
    return model


def trained(make, options, together):
    """Three networks, with what was measured of each, and its guide's history."""

    def task(seed):
        with seeded(seed):
            model = make()
            given = {"data": (X, Y), "at": [0, 10, 21]} | BUDGET | options(model)
        history = training.train(model, measure=measure, seed=seed, **given)
        if "guided" in given:
            history["similarity"] = given["guided"].history().similarity.rename(step="update")
        return model.state_dict(), [w.grad for w in model.parameters()], history

    def measure(model):
        return {"norm": nn.utils.parameters_to_vector(model.parameters()).norm().item()}

    tasks = [partial(task, seed) for seed in range(3)]
    return lockstep.run(tasks, CPU) if together else [each() for each in tasks]


def assert_as_one_by_one(make, options=lambda model: {}, tolerance=1e-8):
    both = zip(trained(make, options, True), trained(make, options, False), strict=True)
    for found, expected in both:
        assert_close(found[:2], expected[:2], rtol=tolerance, atol=tolerance)
        xr.testing.assert_allclose(found[2], expected[2], rtol=tolerance)
        assert found[2].norm[0] != found[2].norm[-1]


STACKING = {
    "an MLP": zoo,
    "batch norm": partial(zoo, "deep_fcn"),
    "a class of one's own": Own,
    "tied weights": partial(changed, lambda m: setattr(m.dense3, "weight", m.dense2.weight)),
    "a frozen layer": partial(changed, lambda m: m.dense2.requires_grad_(False)),
    "convolutions": partial(zoo, "cnn"),
    "a ResNet": partial(zoo, "resnet"),
}


@pytest.mark.parametrize("optimizer", training.OPTIMIZERS)
@pytest.mark.parametrize("name", STACKING)
def test_stacked_runs_end_as_they_would_one_by_one(stacks, monkeypatch, name, optimizer):
    monkeypatch.setattr(stacking, "CONVOLVING", {"cpu"})
    clip = 0.1 if optimizer == "sgd" else None
    assert_as_one_by_one(STACKING[name], lambda m: {"optimizer": optimizer, "clip": clip}, 1e-6)
    assert stacks == [3] * 20


@pytest.mark.parametrize("guide", [partial(zoo, "cnn"), None])
@pytest.mark.parametrize("metric", ["cka", "rsa"])
@pytest.mark.parametrize("safeguard", [True, False])
def test_each_member_keeps_its_own_guide(stacks, safeguard, metric, guide):
    def options(model):
        own = {"metric": metric, "safeguard": safeguard, "disconnect": 15}
        pairs = None if guide else [("dense1", "dense3")]  # Then it guides itself.
        return {"guided": guidance.Guidance(model, guide() if guide else model, pairs=pairs, **own)}

    assert_as_one_by_one(partial(zoo, "deep_fcn"), options, 1e-6)
    assert stacks == [3] * 20


def test_a_guide_with_dropout_draws_each_members_own_masks(stacks):
    def options(model):
        guide = changed(lambda m: setattr(m, "relu1", nn.Dropout()))
        return {"guided": guidance.Guidance(model, guide, guide_mode="train")}

    assert_as_one_by_one(zoo, options)
    assert stacks == [3] * 20


def with_weights(model):
    return {"loss": lambda out, y: cross_entropy(out, y) + model.dense2.weight.square().sum()}


def with_ragged_batches(model):
    sizes = [8, 8, random.randint(3, 30)]
    return {"data": ((X[:n], Y[:n]) for n in cycle(sizes))}


@pytest.mark.parametrize("options", [with_weights, with_ragged_batches])
def test_a_stack_takes_losses_of_the_weights_and_batches_of_several_sizes(stacks, options):
    assert_as_one_by_one(zoo, options)
    assert stacks == [3] * 20


def with_gradient_penalty(model):
    def loss(output, y):
        value = cross_entropy(output, y)
        (slope,) = torch.autograd.grad(value, model.dense1.weight, create_graph=True)
        return value + slope.square().sum()

    return {"loss": loss}


def with_random_batches(model):
    return {"data": ((X[rows := random.sample(range(40), 8)], Y[rows]) for _ in count())}


FROZEN = nn.Linear(16, 16).double().requires_grad_(False)
ALONE = {
    "dropout": (partial(changed, lambda m: setattr(m, "relu1", nn.Dropout())),),
    "a hook": (partial(changed, lambda m: m.relu1.register_forward_hook(lambda m, x, y: 2 * y)),),
    "a mask": (partial(changed, lambda m: m.dense1.weight.register_hook(torch.tril)),),
    "layer norm": (partial(changed, lambda m: setattr(m, "relu1", nn.LayerNorm(16).double())),),
    "mixed examples": (partial(Own, lambda self, h: h - h.mean(0)),),
    "a weight used by hand": (partial(Own, lambda self, h: h * self.rows.weight[:, 0]),),
    "a counter": (partial(Own, counting),),
    "members that differ": (lambda: Own(lambda self, h, k=random.random(): 9 * k * h),),  # noqa: B008
    "a shared layer": (partial(changed, lambda m: setattr(m, "dense2", FROZEN)),),
    "convolutions on a CPU": (partial(zoo, "cnn"),),
    "a gradient penalty": (zoo, with_gradient_penalty),
    "random batches": (zoo, with_random_batches),
}


@pytest.mark.parametrize("name", ALONE)
def test_what_a_stack_would_get_wrong_trains_one_by_one(stacks, name):
    assert_as_one_by_one(*ALONE[name], tolerance=0)
    assert not stacks


def test_large_networks_form_small_stacks(stacks, monkeypatch):
    each = sum(w.numel() for w in zoo().parameters()) + 8 * (3 * 16 + 3)
    monkeypatch.setattr(stacking, "chunk_elements", lambda device: each * 5 // 8)
    assert_as_one_by_one(zoo)
    assert sorted({*stacks}) == [1, 2]


@pytest.mark.parametrize("together", [True, False])
def test_training_frees_its_tensors_without_a_search_for_garbage(together):
    """Such searches are rare, and know nothing of how full a GPU is."""
    train = partial(trained, partial(zoo, "deep_fcn"), lambda model: {}, together)
    train()  # What it imports leaves garbage of its own.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        train()
        gc.collect()
        assert not sum(isinstance(thing, torch.Tensor) for thing in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_repeats_that_share_a_network_are_refused():
    task = partial(training.train, zoo(), (X, Y), **BUDGET)
    with pytest.raises(ValueError, match="Build a new one in each"):
        lockstep.run([task, task], CPU)


def test_a_stack_that_is_cut_off_goes_on_from_its_checkpoints(stacks, tmp_path, monkeypatch):
    monkeypatch.setenv("ANALYSIS_CHECKPOINT_SECONDS", "0")
    calls = count()

    def options(model, cut_at=None):
        def loss(output, y):
            if next(calls) == cut_at:
                raise KeyboardInterrupt
            return cross_entropy(output, y)

        return {"loss": loss, "checkpoints": Reader({}, Store(tmp_path)).anew("some work")}

    with pytest.raises(KeyboardInterrupt):
        trained(partial(zoo, "deep_fcn"), partial(options, cut_at=40), True)
    stacks.clear()
    resumed = trained(partial(zoo, "deep_fcn"), options, True)
    assert stacks == [3] * 11
    whole = trained(partial(zoo, "deep_fcn"), lambda model: {}, False)
    assert_close([run[0] for run in resumed], [run[0] for run in whole], rtol=1e-8, atol=1e-8)


def meeting():
    lockstep.meet("all", lambda shares: None, None)


def test_each_task_has_its_own_generators_warnings_and_gradient_mode():
    def task(seed):
        with seeded(seed), torch.set_grad_enabled(bool(seed)), warnings.catch_warnings():
            warnings.simplefilter("error" if seed else "ignore")
            meeting()
            found = random.random(), torch.rand(()).item(), torch.is_grad_enabled()
            return *found, warnings.filters[0][0]

    filters, before = [*warnings.filters], torch.get_rng_state()
    first, second = lockstep.run([partial(task, 0), partial(task, 1)], CPU)
    with seeded(0):
        assert first == (random.random(), torch.rand(()).item(), False, "ignore")
    assert second[2:] == (True, "error") and second[0] != first[0]
    assert warnings.filters == filters and torch.get_rng_state().equal(before)
    assert not torch.backends.cudnn.deterministic


def test_an_error_ends_the_tasks_that_wait():
    ended = []

    def waits():
        try:
            meeting()
        finally:
            ended.append(True)

    with pytest.raises(ZeroDivisionError):
        lockstep.run([waits, lambda: 1 / 0], CPU)
    assert ended == [True]


def test_a_step_that_all_repeats_share_is_computed_once():
    def guide(p):
        meeting()
        return object()

    first, second = lockstep.run(
        [partial(Shared(guide), Reader({"device": "cpu"}, Store()))] * 2, CPU
    )
    assert first is second


def test_no_more_tasks_start_once_they_have_taken_a_quarter_of_the_memory(monkeypatch):
    held, sizes = [], []
    monkeypatch.setattr(runtime, "free_memory", lambda device: 100 - 10 * len(held))

    def task():
        held.append(1)
        lockstep.meet("all", lambda shares: sizes.append(len(shares)), None)
        held.pop()

    lockstep.run([task] * 7, CPU)
    assert sizes == [3, 3, 1]


def test_an_experiments_repeats_stack_and_keep_their_results(small, stacks, monkeypatch):
    monkeypatch.setenv("ANALYSIS_FRESH", "1")
    found = []
    for switch in "10":
        monkeypatch.setenv("ANALYSIS_STACK", switch)
        (kernel := Kernel()).run("parameters", "experiments = ['fit']", "steps = 20", "check")
        kernel.run("definitions", "experiment:fit")
        found.append(kernel.fit.run(model="mlp"))
    assert stacks[-19:] == [3] * 19
    xr.testing.assert_allclose(*found, rtol=1e-4)
