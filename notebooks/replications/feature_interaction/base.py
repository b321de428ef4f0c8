"""The ensemble, which most experiments measure.

Each member has its own weights, order of batches and examples. The paper's claims have a premise:
the members fit their own training sets, on average to within `margin` in every repeat. Members that
do not fit tend to fail on the same examples, which opens a gap by itself.
"""

from typing import Any

import xarray as xr
from torch import nn

from analysis import features, models, plotting
from analysis.data import Data, Split
from analysis.notebook import Replication, Setting, kinds, require, scores
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from analysis.runtime import derive_seed, seeded
from replications.common import add_common_parameters

BAR: dict[str, Any] = plotting.REFERENCE | {"linestyle": "--"}  # A value that must be passed.

study = Replication("feature_interaction", key="agreement", takes=["texts", "real targets"])
add_common_parameters(study)
study.parameter(
    "experiments", ["interaction", "confidence", "examples", "agreement", "closed_form"], "Or all."
)
study.parameter(
    "dataset", "fashion-mnist-14", "Or mnist, cifar10, svhn, or a file or folder of your own."
)
study.parameter(
    "model", "mlp", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter("members", 20, "Models in an ensemble.", kinds.whole(2))
study.parameter("steps", 500, "For each member.")
study.parameter(
    "repeats", 5, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter(
    "width", 128, "Units in each dense hidden layer. Must be well above k.", kinds.Whole
)
study.parameter("depth", 2, "Dense hidden layers.", kinds.whole(0))
study.parameter(
    "mixed_depths", [1, 2, 3, 5], "The members' depths in mixed.", kinds.several(kinds.Whole)
)
study.parameter("optimizer", "sgd", "sgd (momentum 0.9), adam or adamw.")
study.parameter("lr", 0.05, "At its highest, between a warm-up and a decay to 0.")
study.parameter("batch_size", 100, "Examples in a training step.")
study.parameter(
    "n_examples", 2000, "For each member, or as many as the data allows.", kinds.whole(2)
)
study.parameter(
    "subsets",
    "disjoint",
    "The members' training sets: disjoint, pooled or shared.",
    kinds.choice(features.SUBSETS),
)
study.parameter(
    "pool_factor", 5, "Pooled subsets are drawn from this many times their size.", kinds.Whole
)
study.parameter("n_test", 10000, "Held-out examples.", kinds.whole(2))
study.parameter(
    "margin",
    0.05,
    "Within this, agreement counts as equal to accuracy, and a fit as complete.",
    kinds.Positive,
)
study.parameter("estimate", False, "Whether to report the expected time and memory.")


@study.requires
def check_parameters(p: Setting) -> None:
    p.check_model(p.model)
    total = len(p.data.train)
    require(total >= 2 * p.members, f"{total} training examples are too few. Lower members.")


def numbers_only(p: Setting) -> None:
    scores.needs_classes(p)
    require(not p.data.vocabulary, "It needs numbers as inputs, and these are texts.")


@study.shared
def inputs(p: Setting) -> Data:
    return p.data.standardised()


def held_out(p: Setting, seed: int) -> Split:
    return inputs(p).test.sample(p.n_test, seed)


def design(p: Setting) -> dict[str, Any]:
    return {} if models.is_own(p.model) else p.pick("width", "depth") | {"init": "he"}


def new_member(
    p: Setting, data: Data, seed: int, i: int, mixed: bool = False, untrained: bool = False
) -> nn.Module:
    if mixed:
        p = p.but(depth=p.mixed_depths[i % len(p.mixed_depths)])
    with seeded(derive_seed(seed, "member", i)):
        return p.build(p.model, data.shape, data.outputs, untrained=untrained, **design(p))


def subset_size(p: Setting, data: Data) -> int:
    shares = p.members if p.subsets == "disjoint" else 1
    return min(p.n_examples, len(data.train) // shares)


def trained_on(
    p: Setting,
    data: Data,
    seed: int,
    mixed: bool = False,
    untrained: bool = False,
    **measuring: Any,
) -> tuple[list[nn.Module], float]:
    """The trained members, and their mean score on their own training sets."""
    networks = [new_member(p, data, seed, i, mixed, untrained) for i in range(p.members)]
    total, size = len(data.train), subset_size(p, data)
    if size < p.n_examples:
        p.note(f"The data is too small for n_examples, so each member gets {size:,}.")
    pool = min(total, p.pool_factor * size) if p.subsets == "pooled" else None
    budget = p.pick("subsets", "steps", "lr", "optimizer", "batch_size")
    budget |= {"n_examples": size, "pool": pool, "schedule": "trapezoid", "weight_decay": 1e-4}
    fits = features.train_ensemble(
        networks, data.train, **budget, **measuring, seed=seed, checkpoints=p
    )
    nn.ModuleList(networks).zero_grad()  # Gradients would double the memory held.
    return networks, scores.of(fits, "train").mean(skipna=False).item()


@study.shared
def ensemble(p: Setting, seed: int, mixed: bool = False) -> tuple[list[nn.Module], float]:
    return trained_on(p, inputs(p), seed, mixed)


def ensembles_cost(p: Setting, count: float = 1, once: str | None = None) -> list[Work | float]:
    """A prediction costs about a third of a training step. MLPs share their steps, as a stack."""
    steps = p.steps + min(p.n_test, len(p.data.test)) / p.batch_size / 3
    stack = p.members if p.model == "mlp" else 1
    steps *= count * p.members / stack
    return [p.work(p.model, stack * p.batch_size, steps, once, **design(p))]


def base_cost(p: Setting) -> list[Work | float]:
    return [*ensembles_cost(p, once="ensemble"), 1]


def if_fitted(p: Setting, claim: Claim, arms: xr.Dataset, prefix: str = "") -> Claim:
    """`prefix` begins the names of the parameters that these members were trained with."""
    if "train_accuracy" not in arms:  # A regression has no such bar.
        return claim
    lowest, bar = arms.train_accuracy.min(skipna=False).item(), 1 - p.margin
    reason = f"Members get only {lowest:.2%} of their own examples right, and need {bar:.2%}."
    return claim.given(lowest >= bar, f"{reason} Raise {prefix}steps, or change {prefix}lr.")
