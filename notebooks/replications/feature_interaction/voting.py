"""Whether agreement equals accuracy, by the members' training sets and by their test inputs."""

from collections.abc import Callable, Iterable, Mapping

import torch
import xarray as xr
from torch import Tensor

from analysis import features
from analysis.notebook import Setting, claims, scores
from analysis.notebook.claims import Claim
from replications.feature_interaction.base import (
    base_cost,
    ensemble,
    ensembles_cost,
    held_out,
    if_fitted,
    numbers_only,
    study,
)
from replications.feature_interaction.gaps import draw_gaps, equal, in_table_1, votes_of, wider

RESNET18_ON_CIFAR10 = {10000: 0.679, 45000: 0.845}  # The paper's accuracy, by training examples.
SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "rolled by 1": lambda x: x.roll(1, -1),
    "rolled by 2": lambda x: x.roll(2, -1),
    "upside down": lambda x: x.flip(min(2, x.ndim - 1)),
    "inverted": lambda x: x.max() + x.min() - x,
    "noisy": lambda x: x + 0.2 * (x.max() - x.min()) * torch.randn_like(x),
}


def kinds_of_sets(p: Setting) -> list[str]:
    if p.n_examples > len(p.data.train) // p.members:
        return [*features.SUBSETS, "pooled, full"]
    return [*features.SUBSETS]


@study.experiment(
    training_sets=kinds_of_sets,
    needs=scores.needs_classes,
    cost=lambda p: base_cost(p) + ensembles_cost(p, len(kinds_of_sets(p)) - 1),
)
def agreement(p: Setting, seed: int, training_sets: str) -> xr.Dataset:
    """Do two models agree as often as either is right?

    Agreement is the chance that two different members of an ensemble predict the same class, and
    the gap is agreement minus their mean accuracy. A gap within `margin` counts as equality. The
    members must fit their own training sets, since models that do not tend to fail alike.

    The paper's members draw overlapping training sets from one pool. We add disjoint sets, and one
    set that all share, since the more the sets overlap, the more mistakes are shared. Every arm
    gets as many examples as disjoint sets can have. If that is fewer than `n_examples`, a fourth
    arm is pooled at full size.
    """
    if training_sets in ("pooled", "shared"):
        p = p.but(n_examples=min(p.n_examples, len(p.data.train) // p.members))
    p = p.but(subsets=training_sets.removesuffix(", full"))
    networks, fit = ensemble(p, seed)
    return votes_of(networks, fit, held_out(p, seed))


def largest_pooled(result: xr.Dataset) -> xr.Dataset:
    has_full = "pooled, full" in result.training_sets
    return result.sel(training_sets="pooled, full" if has_full else "pooled")


@agreement.claims
def agreement_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    pooled = largest_pooled(result)
    statement = "On random subsets of one pool, agreement equals accuracy"
    yield in_table_1(equal(p, statement, pooled), 10)

    published = RESNET18_ON_CIFAR10.get(p.n_examples)
    if published and (p.data.name, p.model) == ("cifar10", "resnet18"):
        statement = f"ResNet-18s on {p.n_examples:,} images reach an accuracy of {published:.1%}"
        claim = claims.within(statement, pooled.accuracy, published, "ours less that", margin=0.02)
        yield if_fitted(p, claim.paper("§4", f"{published:.1%}", effect=0), pooled)

    disjoint = result.sel(training_sets="disjoint")
    yield equal(p, "With disjoint training sets, agreement equals accuracy", disjoint)
    for arm, subject in [("pooled", "A common pool"), ("shared", "A shared training set")]:
        yield wider(p, f"{subject} widens the gap", result, training_sets=[arm, "disjoint"])


@agreement.figure
def agreement_figure(result: xr.Dataset, p: Setting) -> None:
    """For each kind of training sets: agreement against accuracy, the gap, and the members' fit."""
    draw_gaps(p, result, "training_sets")


@study.answer
def answer(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    means = results["agreement"].mean("repeat")
    pooled, shared = largest_pooled(means), means.sel(training_sets="shared")
    said = (
        f"Two models trained on random subsets of one pool agree on {pooled.agreement:.1%} of the "
        f"test examples, and each is right on {pooled.accuracy:.1%}. The paper expects these to be "
        f"nearly equal. With one training set for all, they are {shared.agreement:.1%} and "
        f"{shared.accuracy:.1%}."
    )
    if "n_models" in results.get("interaction", ()):
        owners = results["interaction"].n_models.values
        said += (
            f" Of the {owners.size:,} features in the first ensemble, {(owners > 1).sum():,} are "
            "held by more than one model."
        )
    return said


@study.experiment(inputs=[*SHIFTS], needs=numbers_only, cost=lambda p: [*base_cost(p), 1])
def shift(p: Setting, seed: int, inputs: str) -> xr.Dataset:
    """Does agreement still equal accuracy when the test inputs change?

    The usual ensemble meets inputs unlike those it was trained on: moved sideways by one or two
    places, turned upside down, inverted, or with noise added. This experiment is ours.
    """
    networks, fit = ensemble(p, seed)
    return votes_of(networks, fit, held_out(p, seed).transformed(SHIFTS[inputs]))


@shift.claims
def shift_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name in [*SHIFTS][1:]:
        yield wider(p, f"The gap opens when the inputs are {name}", result, inputs=[name, "none"])


@shift.figure
def shift_figure(result: xr.Dataset, p: Setting) -> None:
    """For each change to the test inputs: agreement against accuracy, and the gap."""
    (ax,) = draw_gaps(p, result, "inputs", "change to the test inputs", beside=())
    ax.tick_params("x", labelrotation=20)
