"""Removing directions from real inputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr

from analysis import geometry, plotting
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, require, scores, sweep
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import g_of, inputs, study
from replications.geometry_bias.real_data import (
    cost_on_images,
    features,
    image_network,
    images,
    learned_images,
    n_classes,
)
from replications.geometry_bias.runs import accuracy

study.parameter(
    "removed_variance",
    [0.3, 0.6, 0.9],
    "Shares of the variance to remove where G ignores it.",
    kinds.many(kinds.Share),
)
study.parameter(
    "removed", [16, 64], "Numbers of GSG's top features to remove.", kinds.many(kinds.Whole)
)


@study.shared
def basis_of(p: Setting, name: str, seed: int) -> np.ndarray:
    if name == "random":
        draws = geometry.gaussian_inputs(inputs(p).shape, math.prod(inputs(p).shape), seed=seed)
        return torch.linalg.qr(draws.flatten(1)).Q.numpy()
    s, gsg = features(p, seed)
    return gsg if name == "GSG" else geometry.spectrum(s).eigenvector.values


def up_to(
    p: Setting, candidates: np.ndarray, target: xr.DataArray | float, seed: int
) -> np.ndarray:
    """The leading candidates whose share of the variance comes nearest to the target."""
    running = geometry.variance_shares(features(p, seed)[0], candidates[:-1]).cumsum()
    return candidates[: 1 + abs(running - target).values.argmin()]


def matched(p: Setting, basis: str, directions: np.ndarray, seed: int) -> np.ndarray:
    target = geometry.variance_shares(features(p, seed)[0], directions).sum()
    return up_to(p, basis_of(p, basis, seed), target, seed)


def after_removing(
    p: Setting, directions: np.ndarray, seed: int, task: str = "two classes"
) -> dict[str, Any]:
    train = images(p, "train", p.n_images, seed, task)
    test = images(p, "test", p.n_test, seed, task)
    x, test_x = (geometry.remove_directions(part.x, directions) for part in (train, test))
    network = image_network(p, x, train.y, n_classes(p, task), seed)
    return {
        "accuracy": accuracy(network, Split(test_x, test.y)),
        "n_removed": len(directions),
        "variance_removed": geometry.variance_shares(features(p, seed)[0], directions).sum(),
    }


@study.shared
def intact(p: Setting, seed: int, task: str) -> xr.Dataset:
    return xr.Dataset(after_removing(p, np.zeros((0, math.prod(inputs(p).shape))), seed, task))


def without_unseen(p: Setting, g: xr.DataArray, seed: int) -> xr.Dataset:
    """At each share: without the directions that this matrix ignores, and without random ones."""
    order = geometry.unseen_directions(g, features(p, seed)[0]).values

    def arm(share: float, basis: str) -> dict[str, Any]:
        unseen = up_to(p, order, share, seed)
        chosen = unseen if basis == "unseen" else matched(p, basis, unseen, seed)
        return after_removing(p, chosen, seed)

    return sweep(arm, share=sorted(p.removed_variance), basis=["unseen", "random"])


@study.shared
def without_what_g_ignores(p: Setting, seed: int) -> xr.Dataset:
    return without_unseen(p, g_of(p, p.model, inputs(p).shape, seed).G, seed)


def sigmas(p: Setting) -> list[float]:
    """The text's, and the parameter's."""
    return [*dict.fromkeys([1.0, p.sigma])]


@study.experiment(
    sigma=sigmas,
    needs=scores.needs_classes,
    cost=lambda p: cost_on_images(p, 2 * len(sigmas(p)) * len(p.removed_variance) + 1),
)
def unseen_removal(p: Setting, seed: int, sigma: float) -> xr.Dataset:
    """Is it harmless to remove from real images what the architecture ignores?

    This is the paper's Figure 6. A direction is unseen if the data varies along it and the
    architecture barely responds. Those are the solutions of Sv = μGv with the largest μ, where S is
    the data's second moment. They are projected out of the training and test images of a two-class
    task, until a given share of the variance is gone.

    The paper claims that this hurts less than removing as much variance along random directions.
    That is tested only if one of the two removals hurts.
    """
    found = without_what_g_ignores(p.but(sigma=sigma), seed)
    return found.assign(intact_accuracy=intact(p, seed, "two classes").accuracy)


@unseen_removal.claims
def unseen_removal_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for sigma in result.sigma.values:
        part = result.sel(sigma=sigma)
        unseen, random = pair(part.accuracy.mean("share"), basis=["unseen", "random"])
        hurts = min(unseen.mean(), random.mean()) < part.intact_accuracy.mean()
        claim = claims.greater(
            f"At σ = {sigma:g}, removing what G ignores hurts less than removing at random",
            unseen,
            random,
            "test accuracy, mean over the shares, against random directions of equal variance",
        ).given(hurts, "Neither removal does any harm. Raise removed_variance.")
        claim = claim.given(*learned_images(p, part.intact_accuracy, "two classes"))
        yield claim.paper("Fig. 6", "a smaller drop, on CIFAR-2")


@unseen_removal.figure
def unseen_removal_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy without the directions that G ignores, or without as much variance in random
    ones."""
    axes = plotting.panels(result.sigma.size, sharey=True)
    for ax, sigma in zip(axes, result.sigma.values, strict=True):
        part = result.sel(sigma=sigma)
        ax.axhline(part.intact_accuracy.mean(), label="nothing removed", **plotting.REFERENCE)
        plotting.dots(part.accuracy, "share", "basis", ax=ax)
        ax.set(title=f"σ = {sigma:g}", xlabel="share of variance removed", ylabel="test accuracy")


def removable(p: Setting) -> None:
    scores.needs_classes(p)
    size = math.prod(p.data.shape)
    require(max(p.removed) < size, f"Set removed below the {size} inputs.")


@study.experiment(
    task=["all classes", "two classes"],
    k=lambda p: p.removed,
    basis=["GSG", "random", "PCA"],
    needs=removable,
    cost=lambda p: cost_on_images(p, 6 * len(p.removed) + 2),
)
def removal(p: Setting, seed: int, task: str, k: int, basis: str) -> dict[str, Any]:
    """Is it harmful to remove from real images what the architecture sees?

    The authors' script for Figure 6 does the opposite of the paper's text. It projects out the top
    k eigenvectors of GSG, where the architecture looks and the data varies, and that should hurt
    more than the control. The paper does not claim this.

    Each control removes as much variance. Besides random directions we use the top principal
    components, PCA, which know nothing of the architecture.
    """
    top = features(p, seed)[1][:k]
    return after_removing(p, top if basis == "GSG" else matched(p, basis, top, seed), seed, task)


@removal.finish
def removal_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    grid = {"repeat": range(p.repeats), "task": result.task.values.tolist()}
    found = sweep(lambda repeat, task: intact(p, p.seeds[repeat], task), **grid)
    return result.assign(intact_accuracy=found.accuracy)


@removal.claims
def removal_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for task in result.task.values:
        for basis in ("random", "PCA"):
            yield claims.less(
                f"With {task}, removing GSG's features hurts more than removing {basis} directions",
                *pair(result.accuracy.sel(task=task).mean("k"), basis=["GSG", basis]),
                f"test accuracy, mean over k, against {basis} at equal variance",
            ).given(*learned_images(p, result.intact_accuracy.sel(task=task), task))


@removal.figure
def removal_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy without the top features of GSG, or without as much variance in other
    directions."""
    for ax, task in zip(plotting.panels(2), result.task.values, strict=True):
        part = result.sel(task=task)
        ax.axhline(part.intact_accuracy.mean(), label="nothing removed", **plotting.REFERENCE)
        plotting.dots(part.accuracy, "k", "basis", ax=ax)
        ax.set(title=task, xlabel="features of GSG removed", ylabel="test accuracy")
