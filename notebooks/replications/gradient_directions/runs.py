"""One run: a network trains, and its two gradients are compared at up to 16 steps.

The gradients come from held-out samples, the probes. On the diagonal split of a made-up task these
are paired: they hold the very same parts, and differ only in how those are combined. The loss is
the two labels' mean cross-entropy, and λ is the share of the unseen combinations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import xarray as xr
from torch import Tensor, nn

from analysis import gradients, probing, training
from analysis.notebook import Setting, kinds, require, scores
from analysis.notebook.estimates import Work
from analysis.results import stack
from replications.gradient_directions.base import study
from replications.gradient_directions.networks import build, network_for
from replications.gradient_directions.tasks import loss_for, seen_in, source

study.parameter("steps", 300, "Training steps in each run.")
study.parameter("optimizer", "adam", "sgd (momentum 0.9), adam or adamw.")
study.parameter("lr", 0.003, "The learning rate, which is constant through training.")
study.parameter("batch_size", 64, "Examples in a training step.")
study.parameter(
    "probe_size", 60, "Held-out examples of each class behind each gradient.", kinds.Whole
)

N_CHECKPOINTS = 16


def moments(p: Setting) -> list[int]:
    return training.checkpoints(p.steps, N_CHECKPOINTS)


@study.shared
def snapshots(
    p: Setting, seed: int, name: str, task: str, leak: float | None = None, on_all: bool = False
) -> dict[int, dict[str, Tensor]]:
    """The weights at each moment of training on the seen combinations, or `on_all` of them."""
    states = []

    def keep(network: nn.Module) -> dict[str, float]:
        states.append(probing.mapped(lambda t: t.to("cpu", copy=True), network.state_dict()))
        return {}

    batches = source(p, task).train.stream(seen_in(p, task) | on_all, p.batch_size, seed)
    budget = p.pick("steps", "lr", "optimizer", "batch_size")
    network = network_for(p, seed, name, task, leak)
    training.train(
        network, batches, measure=keep, at=moments(p), seed=seed, checkpoints=p, **budget
    )
    return dict(zip(moments(p), states, strict=True))


@contextmanager
def unless_overflowing(rate: str) -> Iterator[None]:
    """Skip the experiment if a gradient is not finite, and name the parameter to lower."""
    try:
        yield
    except ValueError as error:
        require("NaN or infinity" not in str(error), f"A gradient is not finite. Lower {rate}.")
        raise


@study.shared
def run(
    p: Setting, seed: int, name: str, task: str, leak: float | None = None, on_all: bool = False
) -> xr.Dataset:
    examples, held_out, values = source(p, task)
    seen, loss = seen_in(p, task), loss_for(p, task)
    share = examples.test_share(seen)
    train, test, control = held_out.probes(seen, p.probe_size, seed)
    network = network_for(p, seed, name, task, leak)
    found = {}
    for step, state in snapshots(p, seed, name, task, leak, on_all).items():
        network.load_state_dict(state)
        with unless_overflowing("lr"):
            found[step] = gradients.gradient_bias(
                network, loss, train, test, test_share=share, control=control
            )
        for part, probe in {"train": train, "test": test}.items():
            score = training.evaluate(network, probe)
            kind = scores.kind(score)
            found[step][f"{part}_{kind}"] = score[kind]
    return stack("step", found).assign_attrs(shifted=int(not values))


def without_layers(result: xr.Dataset) -> xr.Dataset:
    """The whole model's values, which can be joined with another architecture's."""
    return result.drop_dims(["layer", "product"])


def passes(
    p: Setting,
    name: str,
    task: str,
    size: int,
    count: float,
    once: str | None = None,
    tower: bool = False,
) -> Work:
    """For a cost: this many passes, forward and back, on batches of this size."""
    examples = source(p, task).train
    make = partial(build, p, name, task, tower=tower)
    return Work(make, examples.shape, size, count, getattr(examples, "n_tokens", 0) > 0, once)


def run_cost(
    p: Setting, name: str, task: str, leak: float | None = None, on_all: bool = False
) -> Work:
    probed = N_CHECKPOINTS * 4 * p.probe_size * source(p, task).train.n_classes
    count = p.steps + probed / p.batch_size
    label = str((name, task, p.split, leak, on_all))
    if leak is None:
        return passes(p, name, task, p.batch_size, count, label)
    return passes(p, name, task, p.batch_size, 2 * count, label, tower=True)
