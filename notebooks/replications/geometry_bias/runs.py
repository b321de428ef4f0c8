"""One training run, as every experiment makes it."""

from collections.abc import Sequence
from typing import Any

import xarray as xr
from torch import Tensor, nn

from analysis import geometry, training
from analysis.data import Split
from analysis.notebook import Setting, kinds
from analysis.notebook.estimates import Work
from analysis.notebook.experiments import SkippedError
from analysis.runtime import seeded
from replications.geometry_bias.base import design, g_cost, study

study.parameter("steps", 375, "Training steps for each task along a chosen direction.")
study.parameter("optimizer", "sgd", "sgd (momentum 0.9), adam or adamw.")
study.parameter(
    "lr", 0.1, "The learning rate, which falls linearly to 0. Gradients are clipped at norm 0.5."
)
study.parameter("batch_size", 64, "Examples in a training step.")
study.parameter(
    "n_examples", 2000, "Training examples of each task along a chosen direction.", kinds.whole(2)
)
study.parameter("n_test", 2000, "Test examples of every task.", kinds.whole(2))


def descend(
    p: Setting, network: nn.Module, train: Split, seed: int, clip: float = 0.5, **options: Any
) -> xr.Dataset:
    options |= p.pick("steps", "lr", "optimizer", "batch_size")
    return training.train(
        network, train, schedule="linear", clip=clip, seed=seed, checkpoints=p, **options
    )


def trained(
    p: Setting, name: str, train: Split, seed: int, n_classes: int = 2, **options: Any
) -> tuple[nn.Module, xr.Dataset]:
    """A network and its history. One seed gives one initialisation, whatever the task."""
    with seeded(seed):
        network = p.build(name, train.x.shape[1:], n_classes, **design(p, name))
    return network, descend(p, network, train, seed, **options)


def accuracy(network: nn.Module, split: Split | tuple[Tensor, Tensor]) -> float:
    return training.evaluate(network, split)["accuracy"]


def trained_g(network: nn.Module, shape: Sequence[int], **settings: Any) -> xr.DataArray:
    """Gᵗ: the geometry of one network, as it stands."""
    try:
        return geometry.geometry_at(network, shape, **settings).G
    except geometry.NoSignalError:
        reason = "A network diverged or died in training, so it has no Gᵗ. Lower lr."
        raise SkippedError(reason) from None


def cost_of_runs(p: Setting, count: int, names: Sequence[str] | None = None) -> list[Work]:
    """The cost of the model's G, and of this many runs of each architecture."""
    return [
        g_cost(p, p.model),
        *(p.work(n, p.batch_size, count * p.steps) for n in names or [p.model]),
    ]
