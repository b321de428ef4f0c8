"""The candidates, the examples that they share, and the forecast that shortlists them."""

from functools import partial

import numpy as np
from torch import nn

from analysis import forecast, gradients
from analysis.data import Data, Split
from analysis.notebook import Replication, Setting, kinds, require
from analysis.runtime import seeded
from replications.common import add_common_parameters

study = Replication("compare_architectures", key="decision", takes=["texts", "real targets"])
add_common_parameters(study)
study.parameter(
    "experiments",
    ["decision", "fit", "geometry", "partition", "guidance", "features", "gradients"],
    "Or all.",
)
study.parameter(
    "model", "mlp", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter(
    "rivals",
    ["cnn"],
    "What it is compared with. The first that is trained also guides it.",
    kinds.many(kinds.Model, spaces=False),
)
study.parameter(
    "shortlist",
    6,
    "The most models to train: `model`, and the best by the forecast. None: all.",
    kinds.optional(kinds.whole(2)),
)
study.parameter(
    "repeats", 5, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter(
    "n_examples",
    5000,
    "Training examples, of which a fifth is kept for validation.",
    kinds.whole(8),
)
study.parameter("n_test", 2000, "Test examples.", kinds.whole(8))
study.parameter(
    "n_points", 200, "Examples behind each reading of a trained network.", kinds.whole(8)
)
study.parameter(
    "shifted",
    None,
    "A dataset from another distribution, for gradients. None takes the test split.",
    kinds.optional(kinds.Source),
)
study.parameter("estimate", False, "Whether to report the expected time and memory.")


def candidates(p: Setting) -> list[str]:
    return [p.model, *p.rivals]


@study.shared
def unseen(p: Setting) -> Split:
    """The test examples of `shifted`, or else of the dataset, scaled as the training ones are."""
    other = p.load_alike(p.shifted) if p.shifted else p.data
    return gradients.ShiftedData(p.data, other, standardise=True).new[1]


@study.requires
def check_parameters(p: Setting) -> None:
    for name in candidates(p):
        p.check_model(name)
    require(
        p.model not in p.rivals, f"{p.model} is among its own rivals. Set rivals to other models."
    )
    size = min(len(p.data.train), 2 * len(p.data.test))
    require(size >= 10, "The data has too few examples to hold some out. Add more.")
    unseen(p)


@study.shared
def inputs(p: Setting) -> Data:
    return p.data.standardised()


def examples(p: Setting, seed: int) -> tuple[Split, Split]:
    """For training and for validation."""
    drawn = inputs(p).train.sample(p.n_examples, seed)
    return drawn[len(drawn) // 5 :], drawn[: len(drawn) // 5]


def held_out(p: Setting, seed: int) -> Split:
    return inputs(p).test.sample(p.n_test, seed)


def new(p: Setting, name: str, seed: int, untrained: bool = False) -> nn.Module:
    with seeded(seed):
        return p.build(name, untrained=untrained)


@study.shared
def forecast_of(p: Setting, name: str) -> tuple[float, float]:
    """Its score and standard error, which are NaN if the forecast refuses it."""
    factory, seed = {name: partial(p.build, name, untrained=True)}, p.first_seed
    try:
        found = forecast.rank_architectures(
            factory, examples(p, seed)[0], n_models=4, seed=seed, device=p.device
        )
    except ValueError as error:
        p.note(f"{name} has no forecast. {error}")
        return np.nan, np.nan
    return found.score.item(), found.standard_error.item()


def names(p: Setting) -> list[str]:
    """The models that are trained. One without a forecast gets the benefit of the doubt."""
    if len(candidates(p)) <= (p.shortlist or np.inf):
        return candidates(p)
    ranked = sorted(p.rivals, key=lambda name: -np.nan_to_num(forecast_of(p, name)[0], nan=np.inf))
    return [p.model, *(name for name in p.rivals if name in ranked[: p.shortlist - 1])]
