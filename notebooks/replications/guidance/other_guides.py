"""Other guides for the main target: partly trained ones, and a vision transformer."""

from collections.abc import Iterable

import xarray as xr

from analysis.notebook import Setting, kinds
from analysis.notebook.claims import Claim
from replications.guidance.arms import GUIDES, THREE
from replications.guidance.base import study
from replications.guidance.costs import cost_of, costing
from replications.guidance.figures import draw_arms
from replications.guidance.images import MAIN, guide_budget, named, usable
from replications.guidance.judging import beats, matches
from replications.guidance.runs import scored
from replications.guidance.tasks import Learner

study.parameter(
    "guide_shares",
    [0.2],
    "Shares of guide_steps that the guides in partly_trained get.",
    kinds.many(kinds.Share),
)
study.parameter("vit_model", "small_vit", "The second guide, a vision transformer.", kinds.Model)
study.parameter("vit_lr", 0.003, "The learning rate of the vision transformer.", kinds.Positive)

VIT = Learner(lambda p: named(p, p.vit_model), lambda p: guide_budget(p, p.vit_lr), "vit_lr")
UNDER_VIT = MAIN._replace(name="ViT", guide=VIT, like=MAIN, kept=["trained", "distillation"])


def shares(p: Setting) -> dict[str, float]:
    return {f"{share:.0%} trained": share for share in sorted(p.guide_shares)}


def share_arms(p: Setting) -> list[str]:
    return [*THREE, *shares(p)]


@study.experiment(arm=share_arms, cost=costing(MAIN, share_arms))
def partly_trained(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """How much training does a guide need?

    A reviewer asked this. Between the untrained and the trained guide lie those that had only a
    share of the budget, and we try each of `guide_shares`.
    """
    if arm in THREE:
        return scored(p, seed, MAIN, arm)
    return scored(p, seed, MAIN, "trained", share=shares(p)[arm])


@partly_trained.claims
def partly_trained_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    least, share = next(iter(shares(p).items()))
    began = round(share * p.guide_steps), "That guide took no step. Raise guide_shares."
    helps = beats("The least trained guide helps", result, least, "none")
    same = matches("The least trained guide matches the trained one", result, least, "trained")
    return [claim.reviewer("A review").given(*began) for claim in (helps, same)]


@partly_trained.figure
def partly_trained_figure(result: xr.Dataset, p: Setting) -> None:
    """Guides after none, some and all of their budget."""
    draw_arms(result)


@study.experiment(
    arm=[*THREE, "trained ViT", "untrained ViT"],
    needs=lambda p: usable(p, p.vit_model, images=True),
    cost=lambda p: cost_of(p, MAIN, THREE) + cost_of(p, UNDER_VIT, GUIDES),
)
def vit_guide(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Does a vision transformer guide as well as a convolutional network?

    If the gain came from convolutions in particular, a guide without them, such as a vision
    transformer (ViT), would bring less.
    """
    return scored(p, seed, MAIN if arm in THREE else UNDER_VIT, arm.removesuffix(" ViT"))


@vit_guide.claims
def vit_guide_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield beats("A trained ViT helps", result, "trained ViT", "none").reviewer("A review")
    made = beats("An untrained ViT helps", result, "untrained ViT", "none")
    yield made.reviewer("A reply", "11.33% against 1.65%")


@vit_guide.figure
def vit_guide_figure(result: xr.Dataset, p: Setting) -> None:
    """Under the usual guide and under the vision transformer, each trained and untrained."""
    draw_arms(result)
