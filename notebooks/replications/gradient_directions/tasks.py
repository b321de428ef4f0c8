"""The tasks, in which training shows every value of two labels but only some combinations.

Unless the dataset has two labels of its own, the task is made up: an image is a picture in a
coloured frame, and a text is six words on a topic followed by six on a rating. With one label and a
`shifted` test set, that set takes the place of the unseen combinations. So it does for a
regression, with the squared error as the loss and R² as the score.

A task is named "framed", "noisy" or "clean" (the two made-up texts), or "own" (the dataset's).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from torch.nn.functional import cross_entropy

from analysis import data, gradients, training
from analysis.gradients import plots
from analysis.notebook import Setting, kinds, require
from replications.gradient_directions.base import study

study.parameter(
    "split",
    "diagonal",
    "The combinations seen in training: diagonal or tile.",
    kinds.choice(gradients.SPLITS),
)
study.parameter(
    "pictures",
    None,
    "For images to frame, two to five class numbers. None chooses them.",
    kinds.optional(kinds.many(kinds.whole(0))),
)
study.parameter(
    "shifted",
    None,
    "For one label: a dataset from another distribution, or test for its test split.",
    kinds.optional(kinds.Source),
)
study.parameter(
    "first_values",
    None,
    "For data with two labels, the first's values to keep. None keeps all.",
    kinds.optional(kinds.many(kinds.Text, spaces=False)),
)
study.parameter(
    "second_values",
    None,
    "For data with two labels, the second's values to keep. None keeps all.",
    kinds.optional(kinds.many(kinds.Text, spaces=False)),
)

DISTINCT_CLOTHES = [0, 1, 4, 7, 8]  # In Fashion-MNIST: T-shirt, trouser, coat, sneaker and bag.


class Task(NamedTuple):
    """Where the batches and the probes come from, and if there are two labels, their values."""

    train: Any
    held_out: Any
    values: Sequence[Sequence[str | int]]


def has_two_labels(p: Setting) -> bool:
    return p.data.train.y.ndim > 1 and not p.data.targets


def is_framed(p: Setting) -> bool:
    """Whether the dataset supplies pictures to frame, and is not a task in itself."""
    is_image = len(p.data.shape) == 3 and p.data.shape[0] in (1, 3)
    return is_image and bool(p.data.classes) and not has_two_labels(p) and not p.shifted


def framed(images: data.Data, classes: Sequence[int] | None = None) -> Task:
    available = range(len(images.classes))
    chosen = classes or (DISTINCT_CLOTHES if max(DISTINCT_CLOTHES) in available else available[:5])
    return Task(
        gradients.TwoFactorImages(images.train, chosen),
        gradients.TwoFactorImages(images.test, chosen),
        [[images.classes[i] for i in chosen], [*gradients.COLOURS][: len(chosen)]],
    )


@study.shared
def source(p: Setting, task: str) -> Task:
    if task == "framed":
        return framed(p.data if is_framed(p) else data.load("fashion-mnist-14"), p.pictures)
    if task != "own":
        words = gradients.TwoFactorText(purity={"noisy": 0.8, "clean": 1}[task])
        return Task(words, words, [range(words.n_classes)] * 2)
    if has_two_labels(p):
        labelled = gradients.TwoLabelData(p.data, p.first_values, p.second_values)
        return Task(labelled, labelled, labelled.classes)
    other = None if p.shifted in (None, "test") else p.load_alike(p.shifted)
    p.note(f"The shifted examples are {other.name if other else 'the test split'}.")
    shifted = gradients.ShiftedData(p.data, other, standardise=True)
    return Task(shifted, shifted, [])


def seen_in(p: Setting, task: str) -> np.ndarray:
    """With one label, the training distribution is seen and the shifted one is not."""
    values = source(p, task).values
    return gradients.seen_pairs(p.split, *map(len, values)) if values else np.array([True, False])


def sizes(p: Setting, task: str) -> tuple[tuple[int, ...], int | tuple[int, int]]:
    """Of an example, and of a network's output."""
    examples, _, values = source(p, task)
    return examples.shape, (examples.n_classes, 2) if values else examples.n_classes


def loss_for(p: Setting, task: str) -> training.Loss:
    return training.squared_error if task == "own" and p.data.targets else cross_entropy


def one_of_each(task: Task, seen: np.ndarray, seed: int) -> xr.Dataset:
    """A framed image of each combination, for `plots.plot_combinations`."""
    n = task.train.n_classes
    sample = task.train.sample(range(n), n, seed)
    images = np.zeros((n, n, *task.train.shape))
    images[*sample.y.T] = sample.x + 0.5
    labels = "picture", "colour"
    return xr.Dataset(
        {"image": ((*labels, "channel", "height", "width"), images), "seen": (labels, seen)},
        dict(zip(labels, task.values, strict=True)),
    )


@study.view
def combinations(results: Mapping[str, xr.Dataset], p: Setting) -> None:
    """Which combinations training shows: the dataset's own if it has two labels, and otherwise
    those of the framed images."""
    require(isinstance(p, Setting), "It needs the data, which a saved result does not hold.")
    if not has_two_labels(p):
        plots.plot_combinations(one_of_each(source(p, "framed"), seen_in(p, "framed"), p.seed))
        return
    examples, _, (first, second) = source(p, "own")
    seen = xr.DataArray(seen_in(p, "own"), {"first label": first, "second label": second})
    counts = xr.zeros_like(seen, int)
    np.add.at(counts.values, tuple(examples.train.y.T.numpy()), 1)
    plots.plot_split(counts, seen)
