"""A task is a target, a guide and examples, each a function of the parameters.

The trained guide is the untrained one after its own budget on the task. Each repeat has its own,
unless the task says otherwise. If a guide's factory loads weights, only the trained guide keeps
them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from analysis import models, training
from analysis.data import Split
from analysis.notebook import Setting, require
from analysis.runtime import derive_seed, seeded
from replications.guidance.base import study

Budget = dict[str, Any]  # Arguments of training.train.
Batches = Callable[[Setting, int], Any]  # From a seed, anything that training.train takes as data.


class Learner(NamedTuple):
    build: Callable[[Setting], nn.Module]
    budget: Callable[[Setting], Budget]
    rate: str = "lr"  # The parameter to lower if it diverges.
    trained_once: bool = False  # Whether all repeats share one trained network.
    batches: Batches | None = None  # If it does not train on the task's.


class Examples(NamedTuple):
    seen: Split  # Some of the training set.
    test: Split
    validation: Split


class Task(NamedTuple):
    name: str
    target: Learner
    guide: Learner
    batches: Batches
    examples: Callable[[Setting, int], Examples]
    shape: Callable[[Setting], tuple[int, ...]]  # Of an example, for the estimates.
    scoring: Callable[[Setting], dict[str, Any]] = lambda p: {"task": "tokens"}  # For evaluate.
    layers: Callable[[Setting], str] = lambda p: "all"  # Which are paired, as for paired_layers.
    guided_lr: Callable[[Setting], float | None] = lambda p: None  # If a guide changes the rate.
    like: "Task | None" = None  # The task whose learning rates it borrows.
    on_dataset: bool = False  # Whether its examples are those of `dataset`.
    kept: Sequence[str] = ()  # The arms whose finished targets some experiment looks at.


@study.shared
def guide_after(
    p: Setting, seed: int, learner: Learner, batches: Batches, share: float
) -> nn.Module:
    with seeded(derive_seed(seed, "guide")):
        network = learner.build(p) if share else models.untrained(learner.build(p))
        network.to(p.device)
    if share:
        budget = learner.budget(p)
        budget["steps"] = round(share * budget["steps"])
        with p.naming(lr=learner.rate):
            training.train(network, batches(p, seed), **budget, seed=seed, checkpoints=p)
    return network


def guide_of(p: Setting, seed: int, task: Task, share: float) -> nn.Module:
    """The task's guide after this share of its budget."""
    if share and task.guide.trained_once:
        seed = p.first_seed
    network = guide_after(p, seed, task.guide, task.guide.batches or task.batches, float(share))
    is_finite = training.predict(network, task.examples(p, seed).test[:4]).isfinite().all()
    require(is_finite, f"The guide diverged, and has nothing to show. Lower {task.guide.rate}.")
    return network
