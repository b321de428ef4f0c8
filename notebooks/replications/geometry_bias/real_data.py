"""Training on the dataset's own examples.

As in the paper, these runs use weight decay, and an MLP gets a tenth of the learning rate. Of the
experiments on real data, a regression can serve only `real_index` and `fourier`, which make their
own labels.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import geometry
from analysis.data import Split
from analysis.notebook import Setting, kinds
from analysis.notebook.estimates import Work
from replications.geometry_bias.base import g_of, inputs, study
from replications.geometry_bias.comparisons import Premise, learned
from replications.geometry_bias.runs import cost_of_runs, trained, trained_g

study.parameter(
    "n_images", 4000, "Training images for feature removal and pruning.", kinds.whole(2)
)
study.parameter("image_steps", 400, "The training steps on those images.", kinds.Whole)


def two_classes(p: Setting, split: Split) -> Split:
    """`positive_classes` against the rest: by default the tops, or else the first half."""
    names = p.data.classes
    tops = [0, 2, 3, 4, 6] if "Pullover" in names else range(len(names) // 2)
    is_positive = torch.tensor(
        [label in (p.positive_classes or tops) for label in range(len(names))]
    )
    return Split(split.x, is_positive[split.y].long())


def images(p: Setting, part: str, n: int, seed: int, task: str = "all classes") -> Split:
    split = getattr(inputs(p), part).sample(n, seed)
    return split if task == "all classes" else two_classes(p, split)


def n_classes(p: Setting, task: str = "all classes") -> int:
    return len(p.data.classes) if task == "all classes" else 2


def on_images(p: Setting, name: str, steps: int) -> Setting:
    return p.but(steps=steps, lr=p.lr / 10 if name == "mlp" else p.lr)


@study.shared
def image_network(p: Setting, x: Tensor, y: Tensor, classes: int, seed: int) -> nn.Module:
    p = on_images(p, p.model, p.image_steps)
    return trained(p, p.model, Split(x, y), seed, classes, weight_decay=5e-4)[0]


def cost_on_images(p: Setting, count: int) -> list[Work]:
    return cost_of_runs(p.but(steps=p.image_steps), count)


def learned_images(p: Setting, score: Any, task: str = "all classes") -> Premise:
    n = min(p.n_test, len(p.data.test))
    return learned(score, n, "image_steps", 1 / n_classes(p, task))


def g_through(
    p: Setting, name: str, train: Split, seed: int, moments: Sequence[int], **options: Any
) -> xr.DataArray:
    """Gᵗ at these steps of one run."""
    probe = partial(trained_g, shape=inputs(p).shape, batch_norm=p.batch_norm, seed=seed)
    options |= {"measure": lambda network: {"G": probe(network)}, "at": moments}
    return trained(p, name, train, seed, weight_decay=5e-4, **options)[1].G


@study.shared
def features(p: Setting, seed: int) -> tuple[xr.DataArray, np.ndarray]:
    """S of the training images, and the eigenvectors of GSG."""
    s = geometry.data_matrix(images(p, "train", max(p.n_images, p.n_examples), seed))
    g = g_of(p, p.model, inputs(p).shape, seed).G
    return s, geometry.gsg_features(g, s).eigenvector.values
