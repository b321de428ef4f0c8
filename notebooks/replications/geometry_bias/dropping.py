"""Dropping the examples that G, or its change in training, scores lowest."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from analysis import geometry, plotting
from analysis.notebook import Setting, claims, kinds, scores, sweep
from analysis.notebook.claims import Claim, pair
from analysis.runtime import derive_seed
from replications.geometry_bias.base import g_of, inputs, study
from replications.geometry_bias.real_data import (
    cost_on_images,
    g_through,
    image_network,
    images,
    learned_images,
    n_classes,
    on_images,
)
from replications.geometry_bias.removing import (
    intact,
    sigmas,
    without_unseen,
    without_what_g_ignores,
)
from replications.geometry_bias.runs import accuracy

study.parameter(
    "pruned_share",
    [0.1, 0.3, 0.5, 0.7, 0.9],
    "The shares of each class that pruning drops.",
    kinds.many(kinds.Share),
)


def after_pruning(p: Setting, priority: Tensor | np.ndarray, seed: int) -> xr.Dataset:
    """Test accuracy without each share of each class, from the lowest priority up."""
    train, order = images(p, "train", p.n_images, seed), torch.as_tensor(priority).argsort()
    by_class = [order[train.y[order] == label] for label in range(n_classes(p))]

    def without(share: float) -> dict[str, float]:
        kept = train[torch.cat([rows[int(share * len(rows)) :] for rows in by_class])]
        network = image_network(p, kept.x, kept.y, n_classes(p), seed)
        return {"accuracy": accuracy(network, images(p, "test", p.n_test, seed))}

    return sweep(without, share=sorted(p.pruned_share))


@study.shared
def pruned(p: Setting, dropped: str, seed: int) -> xr.Dataset:
    train = images(p, "train", p.n_images, seed)
    if dropped == "random":
        return after_pruning(p, torch.rand(len(train)), seed)
    seen = geometry.sample_scores(g_of(p, p.model, inputs(p).shape, seed).G, train).values
    return after_pruning(p, seen if dropped == "lowest" else -seen, seed)


@study.experiment(
    dropped=["lowest", "lowest at σ = 1", "random", "highest"],
    needs=scores.needs_classes,
    cost=lambda p: cost_on_images(p, 4 * len(p.pruned_share) + 1),
)
def pruning(p: Setting, seed: int, dropped: str) -> xr.Dataset:
    """Can the examples that the architecture sees least be dropped from training?

    An example's score, xᵀGx / ‖x‖², says how well the architecture can see it. In Table 1 the paper
    drops the lowest-scoring 10 to 90% of the examples, and LeNet ends 0.8 to 1.9 points above
    dropping at random. The authors' code drops that share of each class and keeps the number of
    steps, and so do we.
    """
    whole = intact(p, seed, "all classes").accuracy
    if dropped == "lowest at σ = 1":
        p, dropped = p.but(sigma=1.0), "lowest"
    return pruned(p, dropped, seed).assign(intact_accuracy=whole)


@pruning.claims
def pruning_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    is_pruned = max(p.pruned_share) * min(p.n_images, len(p.data.train)) >= n_classes(p)

    def gain(statement: str, *arms: str) -> Claim:
        claim = claims.greater(
            statement,
            *pair(result.accuracy.mean("share"), dropped=arms),
            f"test accuracy, mean over the shares, {' against '.join(arms)}",
        ).given(*learned_images(p, result.intact_accuracy))
        return claim.given(is_pruned, "Under one example a class is dropped. Raise pruned_share.")

    for sigma in sigmas(p):
        yield gain(
            f"At σ = {sigma:g}, dropping the lowest scores costs less than dropping at random",
            "lowest at σ = 1" if sigma == 1 else "lowest",
            "random",
        ).paper("Table 1", "LeNet gains 0.8 to 1.9 points, 1.1 on average", effect=0.011)
    yield gain("Dropping the lowest scores costs less than the highest", "lowest", "highest")


@pruning.figure
def pruning_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy after dropping the same share of each class, chosen by score or at random."""
    ax = plotting.wide_panel()
    if "share" in result.dims:
        ax.axhline(result.intact_accuracy.mean(), label="nothing", **plotting.REFERENCE)
        plotting.curves(result.accuracy, "share", "dropped", ax=ax, marker="o")
        ax.set_xlabel("share dropped")
    else:  # Version 0.1 tried one share.
        plotting.dots(result.accuracy, "dropped", ax=ax)
    ax.set_ylabel("test accuracy")


def accumulated(p: Setting, task: str, seed: int) -> xr.DataArray:
    p, train = on_images(p, p.model, p.image_steps), images(p, "train", p.n_images, seed, task)
    moments, n = [0, p.steps], n_classes(p, task)
    first, second = (
        g_through(p, p.model, train, derive_seed(seed, "member", member), moments, n_classes=n)
        for member in range(2)
    )
    return geometry.accumulated_delta(first) + geometry.accumulated_delta(second)


@study.experiment(
    matrix=["accumulated Δ", "G"],
    needs=scores.needs_classes,
    cost=lambda p: cost_on_images(p, 4 * len(p.removed_variance) + 3 * len(p.pruned_share) + 4),
)
def accumulated_delta(p: Setting, seed: int, matrix: str) -> dict[str, Any]:
    """Is the change of G in training a better guide than G itself?

    G only predicts where the geometry will move. In a reply to a reviewer, the authors report much
    better margins in Figure 6 and Table 1 from where it did move. That is the accumulated Δ: G at
    the end of training, minus G at its start.

    We take it from two networks trained on the same task, and put it in the place of G at σ = 1 in
    `unseen_removal` and in `pruning`.
    """
    if matrix == "G":
        removing = without_what_g_ignores(p.but(sigma=1.0), seed)
        kept = pruned(p.but(sigma=1.0), "lowest", seed)
    else:
        removing = without_unseen(p, accumulated(p, "two classes", seed), seed)
        train = images(p, "train", p.n_images, seed)
        seen = geometry.sample_scores(accumulated(p, "all classes", seed), train)
        kept = after_pruning(p, seen.values, seed)
    margins = [
        np.subtract(*pair(removing.accuracy, basis=["unseen", "random"])).mean(),
        (kept.accuracy - pruned(p, "random", seed).accuracy).mean(),
    ]
    return {
        "margin": xr.DataArray(margins, {"use": ["removal", "pruning"]}),
        "intact_accuracy": intact(p, seed, "all classes").accuracy,
    }


@accumulated_delta.claims
def accumulated_delta_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    premise = learned_images(p, result.intact_accuracy)
    for use in result.use.values:
        own, by_g = pair(result.margin.sel(use=use), matrix=["accumulated Δ", "G"])
        measure = "margin of test accuracy over random"
        yield (
            claims.greater(
                f"In {use}, accumulated Δ gives a better margin than G",
                own,
                by_g,
                f"{measure}, against G's",
            )
            .given(*premise)
            .reviewer("A reply on Sec. 5", "much better margins")
        )
        yield claims.greater(f"In {use}, accumulated Δ beats random", own, 0, measure).given(
            *premise
        )


@accumulated_delta.figure
def accumulated_delta_figure(result: xr.Dataset, p: Setting) -> Iterator[Any]:
    """What choosing by each matrix gains in test accuracy, compared with choosing at random."""
    if "margin" not in result:
        yield "This result is of version 0.1, which removed the top k directions of accumulated Δ."
        plotting.dots(result.accuracy, "k", "basis")
        return
    ax = plotting.wide_panel()
    ax.axhline(0, label="as at random", **plotting.REFERENCE)
    plotting.dots(result.margin, "use", "matrix", ax=ax).set_ylabel("margin over random")
