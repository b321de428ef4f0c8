"""The candidates, and the examples that they share."""

from torch import nn

from analysis import gradients
from analysis.data import Data, Split
from analysis.notebook import Replication, Setting, kinds, require
from analysis.runtime import seeded
from replications.common import add_common_parameters

study = Replication("compare_architectures", key="decision", takes=["texts", "real targets"])
add_common_parameters(study)
study.parameter("experiments", ["decision"], "Add any of the others, or give all.")
study.parameter(
    "model", "mlp", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter(
    "rivals",
    ["cnn", "small_vit", "deep_fcn"],
    "What it is compared with.",
    kinds.many(kinds.Model, spaces=False),
)
study.parameter("repeats", 3, "Runs of each finalist, from fresh weights.")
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


def names(p: Setting) -> list[str]:
    return [*dict.fromkeys([p.model, *p.rivals])]


@study.shared
def unseen(p: Setting) -> Split:
    """The test examples of `shifted`, or else of the dataset, scaled as the training ones are."""
    other = p.load_alike(p.shifted) if p.shifted else p.data
    return gradients.ShiftedData(p.data, other, standardise=True).new[1]


@study.requires
def check_parameters(p: Setting) -> None:
    for name in names(p):
        p.check_model(name)
    require(len(names(p)) > 1, f"{p.model} is its only rival. Set rivals to other models.")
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
