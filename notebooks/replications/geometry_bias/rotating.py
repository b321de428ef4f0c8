"""Rotating a dataset to suit G."""

from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr

from analysis import plotting
from analysis.notebook import Setting, claims, scores
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import g_of, inputs, study
from replications.geometry_bias.real_data import (
    cost_on_images,
    image_network,
    images,
    learned_images,
    n_classes,
)
from replications.geometry_bias.removing import (
    basis_of,
    intact,
)
from replications.geometry_bias.runs import accuracy


@study.experiment(
    rotation=["none", "towards G", "random", "away from G"],
    needs=scores.needs_classes,
    cost=lambda p: cost_on_images(p, 4),
)
def conditioning(p: Setting, seed: int, rotation: str) -> xr.Dataset | dict[str, float]:
    """Does it help to rotate the data into the directions that the architecture sees?

    The paper's conclusion and a reply suggest conditioning the data to suit G, without a test. Our
    version is a rotation, which loses nothing: it takes the data's first principal component to the
    model's first direction, the second to the second, and so on. The controls take them to random
    directions, or to the model's directions from the last one up.
    """
    if rotation == "none":
        return intact(p, seed, "all classes")[["accuracy"]]
    seen = g_of(p, p.model, inputs(p).shape, seed).eigenvector.values
    targets = {"towards G": seen, "random": basis_of(p, "random", seed), "away from G": seen[::-1]}
    turn = torch.tensor(basis_of(p, "PCA", seed).T @ targets[rotation]).float()
    train, test = (
        images(p, part, n, seed).transformed(lambda x: (x.flatten(1) @ turn).reshape(x.shape))
        for part, n in [("train", p.n_images), ("test", p.n_test)]
    )
    return {"accuracy": accuracy(image_network(p, train.x, train.y, n_classes(p), seed), test)}


@conditioning.claims
def conditioning_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for other, words in [("random", "a random rotation"), ("none", "the data as it is")]:
        arms = pair(result.accuracy, rotation=["towards G", other])
        yield (
            claims.greater(
                f"Rotating the data towards G does better than {words}",
                *arms,
                f"test accuracy, against {words}",
            )
            .given(*learned_images(p, np.maximum(*arms)))
            .reviewer("A reply, and Sec. 6", "proposed, not tested")
        )


@conditioning.figure
def conditioning_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's test accuracy after each rotation of the inputs."""
    plotting.dots(result.accuracy, "rotation", ax=plotting.wide_panel()).set_ylabel("test accuracy")
