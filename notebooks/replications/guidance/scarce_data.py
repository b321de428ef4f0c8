"""Whether guidance curbs overfitting, on a training set that is small enough to be overfitted."""

from collections.abc import Iterable, Iterator
from typing import Any

import xarray as xr

from analysis import guidance, plotting
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from replications.guidance.arms import GUIDES, THREE
from replications.guidance.base import study
from replications.guidance.costs import cost_of
from replications.guidance.figures import draw_losses
from replications.guidance.images import MAIN, usable
from replications.guidance.judging import A_GUIDE, beats
from replications.guidance.other_targets import WIDE, long_budget
from replications.guidance.runs import scored

study.parameter(
    "scarce_examples",
    256,
    "Size of the training set in overfitting and noise. None takes n_examples.",
    kinds.optional(kinds.whole(4)),
)
study.parameter(
    "scarce_depth",
    12,
    "The target's depth in overfitting and noise. None takes depth.",
    kinds.optional(kinds.whole(0)),
)
study.parameter("noise_steps", 150, "Of alignment on noise, in noise.", kinds.Whole)
study.parameter("noise_lr", 0.003, "The learning rate of alignment on noise.", kinds.Positive)

ON_NOISE = ["none", "untrained", *(f"{kind} noise" for kind in guidance.NOISES), "noise-fed guide"]


def scarce(p: Setting) -> dict[str, Any]:
    return {
        "steps": long_budget(p),
        "n_examples": p.scarce_examples or p.n_examples,
        "depth": p.depth if p.scarce_depth is None else p.scarce_depth,
    }


def scarce_cost(p: Setting, arms: list[str]) -> list[Work]:
    return cost_of(p.but(**scarce(p)), MAIN._replace(name="scarce"), arms)


def curbs(result: xr.Dataset, subject: str, arm: str, hue: str) -> Iterator[Claim]:
    """The claims that this arm ends at a lower validation loss, and that its loss rises less."""
    losses = result.validation_loss
    lowest, final = losses.min("step"), losses.tail(step=2).mean("step")
    overfits = (final > 1.1 * lowest).sel({hue: [arm, "none"]}).any(hue)
    reason = (
        "In some repeat, the validation loss rises by a tenth in neither arm. Raise long_steps."
    )
    for verb, values, words in [
        ("lowers the final", final, "validation loss at the last two checkpoints"),
        ("curbs the rise of the", final - lowest, "final less lowest validation loss"),
    ]:
        statement, control = f"{subject} {verb} validation loss", f"{words}, {arm} against none"
        made = claims.less(statement, *pair(values, **{hue: [arm, "none"]}), control)
        yield made.given(overfits, reason)


@study.experiment(
    target=["main", "wide"],
    guide=THREE,
    needs=lambda p: usable(p, p.wide_model),
    cost=lambda p: cost_of(p, WIDE, THREE) + scarce_cost(p, THREE),
)
def overfitting(p: Setting, seed: int, target: str, guide: str) -> xr.Dataset:
    """Does a guide keep the target from overfitting?

    The paper's deep fully connected network overfits: its validation loss falls and then rises, and
    a guide stops that rise. Ours is too deep to overfit in a short run. So here it has
    `scarce_depth` layers, the long budget and only `scarce_examples`, which are all that its
    trained guide sees too. The wide target is that of `wide_fcn`.
    """
    if target == "wide":
        return scored(p, seed, WIDE, guide)
    return scored(p, seed, MAIN, guide, but=scarce(p))


@overfitting.claims
def overfitting_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    main, wide = pair(result, target=["main", "wide"])
    for guide in GUIDES:
        words = f"{A_GUIDE[guide]} guide"
        for claim in curbs(main, words.capitalize(), guide, "guide"):
            yield claim.paper("Fig. 2")
        for name, own in [("deep", main), ("wide", wide)]:
            statement = f"Under {words}, the {name} FCN ends at a lower training loss"
            made = beats(statement, own, guide, "none", "guide", "train_loss", at_end=True)
            yield made.paper("Fig. 2")


@overfitting.figure
def overfitting_figure(result: xr.Dataset, p: Setting) -> None:
    """The losses through training, as means over the repeats."""
    axes = plotting.panels(4, across=2, size=(9, 5.6)).reshape(2, 2)
    for row, name in zip(axes, result.target.values, strict=True):
        draw_losses(result.sel(target=name), "guide", row)
        for ax in row:
            ax.set_title(f"{name} target")


@study.experiment(arm=ON_NOISE, cost=lambda p: scarce_cost(p, ON_NOISE))
def noise(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Can a guide curb overfitting without ever seeing the data?

    The paper does so in two ways. One aligns the target with the untrained guide on noise, and then
    trains it alone. The other feeds noise to the guide throughout. The setting is that of
    `overfitting`.
    """
    if not arm.endswith(" noise"):
        return scored(p, seed, MAIN, arm, but=scarce(p))
    start = {"noise": arm.removesuffix(" noise"), "steps": p.noise_steps, "lr": p.noise_lr}
    return scored(p, seed, MAIN, "noise start", but=scarce(p), on_noise=start)


@noise.claims
def noise_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for claim in curbs(result, "A start on Gaussian noise", "gaussian noise", "arm"):
        yield claim.paper("Fig. 4", "the loss stops rising")
    for claim in curbs(result, "A start on uniform noise", "uniform noise", "arm"):
        yield claim.reviewer("A reply")
    for claim in curbs(result, "A guide fed noise", "noise-fed guide", "arm"):
        yield claim.paper("Fig. 6")


@noise.figure
def noise_figure(result: xr.Dataset, p: Setting) -> None:
    """The losses through training, as means over the repeats. A start on noise is not counted."""
    draw_losses(result, "arm", plotting.panels(2, size=(9, 3.5)))
