"""The main task, which trains `model` on `dataset` under `guide_model`.

Examples in memory are cut into fixed batches, which are visited in a new order each epoch. Images
in a folder are streamed, with a random crop and mirror. The validation set is cut from the training
split, of which it takes a fifth at most.
"""

import random
from collections.abc import Iterable
from itertools import count
from typing import Any

from torch import nn

from analysis import training
from analysis.data import Data, Split
from analysis.notebook import Setting, kinds, require, scores, skipping
from replications.guidance.arms import THREE
from replications.guidance.base import study
from replications.guidance.tasks import Budget, Examples, Learner, Task

study.parameter(
    "model",
    "deep_fcn",
    "The target: a class or function, a zoo or torchvision name, or file.py:factory.",
)
study.parameter(
    "width",
    None,
    "Units in each dense layer of the target. None is the model's own.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "depth",
    None,
    "Dense hidden layers of the target. None is the model's own, 48 for deep_fcn.",
    kinds.optional(kinds.whole(0)),
)
study.parameter("steps", 180, "Training steps of the target.")
study.parameter("lr", 0.01, "The target's learning rate.")
study.parameter(
    "guided_lr",
    None,
    "The main target's learning rate under a guide. None takes lr.",
    kinds.optional(kinds.Positive),
)
study.parameter("optimizer", "adam", "The image targets': sgd (momentum 0.9), adam or adamw.")
study.parameter(
    "schedule",
    "constant",
    "Of the image targets' rates: constant, linear, trapezoid or step.",
    kinds.choice(training.SCHEDULES),
)
study.parameter("batch_size", 64, "Images in a step, over which similarity is measured too.")
study.parameter("n_examples", 6400, "Size of the training set.", kinds.whole(4))
study.parameter(
    "top", 1, "An image counts as right if its label is among this many predictions.", kinds.Whole
)
study.parameter(
    "guide_model", "resnet", "The guide's architecture, given in the same way.", kinds.Model
)
study.parameter("guide_steps", 200, "Training steps of a trained guide.", kinds.Whole)
study.parameter("guide_lr", 0.01, "The learning rate of the main guide, with Adam.", kinds.Positive)
study.parameter(
    "guide_schedule",
    "linear",
    "The schedule of a trained image guide's learning rate.",
    kinds.choice(training.SCHEDULES),
)


@study.shared
def standardised(p: Setting) -> Data:
    return p.data.standardised()


def training_and_validation(p: Setting, seed: int) -> tuple[Split, Split]:
    train = standardised(p).train
    held = min(p.n_validation, max(1, len(train) // 5))
    both = train.sample(p.n_examples + held, seed)
    return both[:-held], both[-held:]


def image_batches(p: Setting, seed: int) -> Iterable[Any]:
    train, _ = training_and_validation(p, seed)
    if not isinstance(train, Split):
        return train
    size, order = min(p.batch_size, len(train)), random.Random(seed)
    batches = list(train[: len(train) - len(train) % size].batches(size))
    return (batch for _ in count() for batch in order.sample(batches, len(batches)))


def image_examples(p: Setting, seed: int) -> Examples:
    train, validation = training_and_validation(p, seed)
    return Examples(train[: p.n_test], standardised(p).test.sample(p.n_test, seed), validation)


def main_target(p: Setting) -> nn.Module:
    return p.build(p.model, device="cpu", width=p.width, depth=p.depth)


def named(p: Setting, name: str, **design: Any) -> nn.Module:
    return p.build(name, fresh=True, device="cpu", **design)


def image_budget(p: Setting, steps: int, lr: float | None = None) -> Budget:
    return p.pick("optimizer", "batch_size", "schedule") | {"steps": steps, "lr": lr or p.lr}


def guide_budget(p: Setting, lr: float, steps: int | None = None) -> Budget:
    budget = {"steps": steps or p.guide_steps, "lr": lr, "schedule": p.guide_schedule}
    return budget | {"optimizer": "adam", "batch_size": p.batch_size}


MAIN = Task(
    "main",
    target=Learner(main_target, lambda p: image_budget(p, p.steps)),
    guide=Learner(
        lambda p: named(p, p.guide_model), lambda p: guide_budget(p, p.guide_lr), "guide_lr"
    ),
    batches=image_batches,
    examples=image_examples,
    shape=lambda p: p.data.shape,
    scoring=lambda p: {"top": p.top},
    guided_lr=lambda p: p.guided_lr,
    on_dataset=True,
    kept=[*THREE, "distillation", "regulariser"],
)


def usable(p: Setting, *names: str, images: bool = False, classes: bool = False) -> None:
    """Skip the experiment if a model cannot take the data, or the data lacks what it needs."""
    if classes:
        scores.needs_classes(p)
    require(not images or len(p.data.shape) == 3, "This needs images.")
    with skipping():
        for name in names:
            p.but(model=name, weights=None, input_scale="auto").check_model(name)
