"""The base run, which most experiments measure.

Each repeat trains on a fresh small sample, and keeps a copy of the network at logarithmically
spaced steps. For a regression, R² takes the place of accuracy.
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from analysis import models, partition, training
from analysis.data import Data, Split
from analysis.notebook import (
    Replication,
    Setting,
    kinds,
    require,
)
from analysis.notebook.estimates import Work
from replications.common import add_common_parameters

study = Replication("partition_density", key="phases", takes=["texts", "real targets"])
add_common_parameters(study)
study.parameter("experiments", ["phases", "train_test", "slice", "robustness"], "Or all.")
study.parameter(
    "model", "mlp", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter("steps", 20000, "The second descent comes long after the data is fitted.")
study.parameter(
    "repeats", 5, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter(
    "width",
    64,
    "Units in each dense hidden layer. None takes the model's own.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "depth",
    4,
    "Dense hidden layers, one fewer than the papers' depth. None takes the model's own.",
    kinds.optional(kinds.whole(0)),
)
study.parameter(
    "normalised", False, "Whether it has batch norm, or layer norm in a transformer.", kinds.Flag
)
study.parameter(
    "activation", "relu", "Or leaky_relu, gelu, silu.", kinds.choice(models.ACTIVATIONS)
)
study.parameter("optimizer", "adamw", "sgd (momentum 0.9), adam or adamw.")
study.parameter("lr", 0.003, "The learning rate, which is constant through training.")
study.parameter("batch_size", 100, "Examples in a training step.")
study.parameter("weight_decay", 0.01, "Passed to the optimiser.", kinds.real(closed=True))
study.parameter("loss", "squared_error", "Or cross_entropy.", kinds.choice(training.LOSSES))
study.parameter("n_examples", 1000, "Size of the training set.", kinds.whole(3))
study.parameter(
    "standardise", False, "Whether images are standardised. Tables always are.", kinds.Flag
)
study.parameter("float64", False, "Whether it trains in float64.", kinds.Flag)
study.parameter(
    "n_checkpoints",
    16,
    "Logarithmically spaced steps at which the network is measured.",
    kinds.whole(3),
)
study.parameter(
    "trough_at", 0.0015, "Share of the steps at which the claims expect the trough.", kinds.Share
)
study.parameter(
    "peak_at", 0.05, "Share of the steps at which the claims expect the peak.", kinds.Share
)
study.parameter("text_length", 16, "Tokens kept of each text.")
study.parameter(
    "at",
    None,
    "A layer whose outputs stand in for the inputs. For texts, None is the embedding.",
    kinds.optional(kinds.Text),
)
study.parameter("estimate", False, "Whether to report the expected time and memory.")


def build(p: Setting, outputs: int | None = None) -> nn.Module:
    design = () if models.is_own(p.model) else ("width", "depth", "normalised", "activation")
    network = p.build(p.model, outputs=outputs, **p.pick(*design))
    return network.double() if p.float64 else network


@study.requires
def check_parameters(p: Setting) -> None:
    p.check_model(p.model)
    if models.is_own(p.model):
        p.note(f"width, depth, normalised and activation change nothing in {p.model}.")
    require(math.prod(p.data.shape) > 1, "The planes need at least 2 inputs, and the data has 1.")
    require(p.trough_at < p.peak_at, "The trough comes first. Set trough_at below peak_at.")
    require(
        p.data.classes or p.loss == "squared_error", "For a regression, set loss to squared_error."
    )
    is_linear = p.depth == 0 and p.model in ("mlp", "deep_fcn")
    require(not is_linear, f"At depth 0, {p.model} has no nonlinearity to count. Raise depth.")
    require(not (p.float64 and p.device == "mps"), "MPS has no float64. Set device to cpu.")
    partition.local_complexity(build(p), p.data.train.x[:2], radius=1)


def landmarks(p: Setting) -> tuple[int, int, int, int]:
    """Step 0, the expected trough and peak, and the last step."""
    return 0, round(p.trough_at * p.steps), round(p.peak_at * p.steps), p.steps


def moments(p: Setting, until: int | None = None) -> list[int]:
    every = {*training.checkpoints(p.steps, p.n_checkpoints, log=True), *landmarks(p)}
    return sorted(step for step in every if until is None or step <= max(until, landmarks(p)[2]))


@study.shared
def inputs(p: Setting) -> tuple[Data, tuple[float, float]]:
    """The data, and the range of its values."""
    as_they_are = p.layer or (len(p.data.shape) == 3 and not p.standardise)
    data = p.data.with_standard_targets() if as_they_are else p.data.standardised()
    both = data.train.x, data.test.x
    return data, (min(x.min() for x in both), max(x.max() for x in both))


def snapshots(
    p: Setting,
    network: nn.Module,
    train: Split,
    seed: int,
    loss: Callable[..., Tensor],
    until: int | None,
) -> dict[int, nn.Module]:
    """Train the network, and return a copy of it for each of the moments."""
    copies, at = [], moments(p, until)
    budget = p.pick("lr", "optimizer", "batch_size", "weight_decay")
    budget |= {"steps": at[-1], "loss": loss, "at": at, "seed": seed}

    def keep(network: nn.Module) -> dict[str, float]:
        copies.append(copy.deepcopy(network))
        return {}

    training.train(network, train, measure=keep, checkpoints=p, **budget)
    return dict(zip(at, copies, strict=True))


@study.shared
def base_run(
    p: Setting,
    seed: int,
    initial_scale: float = 1,
    shuffled: bool = False,
    until: int | None = None,
) -> tuple[Split, dict[int, nn.Module]]:
    train, network = inputs(p)[0].train.sample(p.n_examples, seed), build(p)
    if shuffled:
        n = len(p.data.classes)
        y = torch.randint_like(train.y, n) if n else train.y[torch.randperm(len(train))]
        train = Split(train.x, y)
    for parameter in network.parameters():
        parameter.data *= initial_scale
    return train, snapshots(p, network, train, seed, training.LOSSES[p.loss], until)


def base_cost(p: Setting) -> list[Work]:
    return [p.work(p.model, p.batch_size, p.steps, "base run", width=p.width, depth=p.depth)]
