"""Other penalties on the main target: distillation, other similarities, and other doses of CKA."""

from collections.abc import Iterable, Iterator
from typing import Any

import xarray as xr

from analysis import plotting
from analysis.notebook import Setting, kinds, require
from analysis.notebook.claims import Claim, pair
from replications.guidance.arms import GUIDES, TEACHERS, THREE, require_large_batches
from replications.guidance.base import study
from replications.guidance.costs import costing, in_arms
from replications.guidance.deep_fcn import DEEP_FCN
from replications.guidance.figures import arm_dots, draw_arms
from replications.guidance.images import MAIN
from replications.guidance.judging import beats, last, matches, published
from replications.guidance.layers import dimensions_of
from replications.guidance.runs import finished, scored

study.parameter(
    "disconnect_step",
    None,
    "When disconnect drops the guide. None takes a third of steps.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "weight_factors", [0.1, 10], "Multiples of weight in weight_sweep.", kinds.many(kinds.Positive)
)


@study.experiment(**in_arms(MAIN, *THREE, *TEACHERS))
def distillation(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Is it enough to pass on a network's predictions, without its layers?

    That is distillation. It should help where the teacher is trained, while an untrained network
    has nothing to teach. The paper's Eq. 8 is written as KL(target ‖ teacher) and Hinton's loss the
    other way round, and `reverse_kl` chooses between them.
    """
    return scored(p, seed, MAIN, arm)


@distillation.claims
def distillation_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    made = beats("Distilling a trained guide helps", result, "distillation", "none")
    yield made.paper("App. H", "a small gain")
    statement = "Distilling an untrained guide changes little"
    made = matches(statement, result, "untrained teacher", "none")
    yield made.paper("App. H", "a loss that is not significant")


@distillation.figure
def distillation_figure(result: xr.Dataset, p: Setting) -> None:
    """The same two networks as guides and as teachers."""
    draw_arms(result)


def metric_arms(name: str) -> dict[str, Any]:
    guided = [f"{guide}, {metric}" for metric in ("cka", name) for guide in GUIDES]
    return in_arms(MAIN, "none", *guided)


def with_metric(p: Setting, seed: int, arm: str) -> xr.Dataset:
    if arm == "none":
        return scored(p, seed, MAIN, arm)
    guide, metric = arm.split(", ")
    return scored(p, seed, MAIN, guide, but={"metric": metric})


def metric_claims(result: xr.Dataset, name: str, words: str, **theirs: float) -> Iterator[Claim]:
    """`theirs` has the paper's accuracy under each guide."""
    for guide, own in theirs.items():
        arm, where = f"{guide}, {name}", f"under the {guide} guide"
        made = beats(f"{words} helps {where}", result, arm, "none")
        yield published(made, "App. J.3", own, DEEP_FCN.none)
        with_cka = getattr(DEEP_FCN, guide)
        if own > with_cka:
            made = beats(f"{words} beats CKA {where}", result, arm, f"{guide}, cka")
            yield published(made, "App. J.3", own, with_cka)


@study.experiment(**metric_arms("rsa"))
def rsa(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Does guidance also work with representational similarity analysis in place of CKA?

    RSA correlates the cosines between examples in the two layers. The paper takes one triangle of
    each matrix. Its code keeps the diagonal, with which unrelated layers score high, and `form`
    chooses between them. The authors found RSA better than CKA under a trained guide. The
    comparison is with CKA, whatever `metric` is.
    """
    return with_metric(p, seed, arm)


@rsa.claims
def rsa_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    return metric_claims(result, "rsa", "RSA", trained=11.02, untrained=11.74)


@rsa.figure
def rsa_figure(result: xr.Dataset, p: Setting) -> None:
    """RSA against CKA, under both guides."""
    draw_arms(result)


@study.experiment(
    **metric_arms("ridge"), needs=lambda p: require_large_batches(p.but(metric="ridge"))
)
def ridge(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Does guidance also work with ridge regression in place of CKA?

    Ridge asks how well the target's layer predicts the guide's. The paper centres both, and takes a
    penalty of 10 under a trained guide and 100 under an untrained one, where it was the best of
    all. Its authors' code differs, and `form` chooses between them. The comparison is with CKA,
    whatever `metric` is.
    """
    return with_metric(p, seed, arm)


@ridge.claims
def ridge_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    return metric_claims(result, "ridge", "Ridge", trained=9.46, untrained=15.69)


@ridge.figure
def ridge_figure(result: xr.Dataset, p: Setting) -> None:
    """Ridge against CKA, under both guides."""
    draw_arms(result)


def dropped_after(p: Setting) -> int:
    step = p.disconnect_step or p.steps // 3
    require(step, "A third of steps is 0. Raise steps, or set disconnect_step to 1 or more.")
    require(step < p.steps, "The guide would never be dropped. Set disconnect_step below steps.")
    return step


@study.experiment(
    **in_arms(MAIN, *THREE, "trained, dropped", "untrained, dropped"), needs=dropped_after
)
def disconnect(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Does the gain remain if the guide is dropped early?

    It would if the guide only leads the target to a good starting point, as the paper suggests. We
    drop it after `disconnect_step`, and the claims choose among the checkpoints after that.
    """
    if arm in THREE:
        return scored(p, seed, MAIN, arm)
    return scored(p, seed, MAIN, arm.removesuffix(", dropped"), disconnect=dropped_after(p))


@disconnect.claims
def disconnect_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    # At an earlier checkpoint, the target would still be under its guide.
    later = result.sel(step=result.step > dropped_after(p))
    for guide in GUIDES:
        statement = f"The {guide} guide still helps if it is dropped early"
        yield beats(statement, later, f"{guide}, dropped", "none").paper("§6")


@disconnect.figure
def disconnect_figure(result: xr.Dataset, p: Setting) -> None:
    """Each guide kept to the end, and dropped early."""
    step = dropped_after(p)
    draw_arms(result, after=step)[0].axvline(step, label="guide dropped", **plotting.REFERENCE)


def weighings(p: Setting) -> dict[str, float]:
    return {f"weight × {factor:g}": factor for factor in sorted({1, *p.weight_factors})}


def weight_arms(p: Setting) -> list[str]:
    return ["none", *weighings(p)]


@study.experiment(arm=weight_arms, cost=costing(MAIN, weight_arms))
def weight_sweep(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """How strong should the penalty be?

    The paper's weight is 1. The authors told their reviewers that a smaller one loses the gain, and
    that a larger one stalls the task's loss. The guide is the untrained one.
    """
    if arm == "none":
        return scored(p, seed, MAIN, arm)
    return scored(p, seed, MAIN, "untrained", but={"weight": weighings(p)[arm] * p.weight})


@weight_sweep.claims
def weight_sweep_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    smallest, usual, largest = result.arm.values[1], "weight × 1", result.arm.values[-1]
    if smallest != usual:
        yield beats("A smaller weight gains less", result, usual, smallest).reviewer("A reply")
    if largest != usual:
        statement = "A larger weight leaves a higher training loss"
        made = beats(statement, result, usual, largest, measure="train_loss", at_end=True)
        yield made.reviewer("A reply")


@weight_sweep.figure
def weight_sweep_figure(result: xr.Dataset, p: Setting) -> None:
    """The untrained guide at each weight, beside no guide."""
    right = draw_arms(result, 3)[2]
    arm_dots(last(result, "train_loss"), "arm", right).set_title("at the end")


@study.experiment(**in_arms(MAIN, "none", "untrained", "regulariser"))
def regulariser(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Can a penalty on the layers' dimension replace an untrained guide?

    If an untrained guide works by holding the dimension up, a loss that does only that should do as
    well. The paper gives the loss, but not its constants, so those are ours. Here it holds each
    hidden layer to `kept_dimension`.
    """
    found = dimensions_of(p, seed, finished(p, seed, MAIN, arm).target)
    return scored(p, seed, MAIN, arm).assign(dimension=found.intrinsic_dimension.mean())


@regulariser.claims
def regulariser_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    ratio = result.dimension.sel(arm="regulariser") / p.kept_dimension
    reason = "The dimension missed its aim by a factor of two. Change kept_dimension."
    held = (ratio > 0.5) & (ratio < 2)
    made = beats("Regularising the dimension helps", result, "regulariser", "none")
    yield published(made, "App. I.2", 14.65, DEEP_FCN.none).given(held, reason)
    statement = "Regularising the dimension matches an untrained guide"
    made = matches(statement, result, "regulariser", "untrained")
    yield published(made, "App. I.2", 14.65, DEEP_FCN.untrained).given(held, reason)


@regulariser.figure
def regulariser_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The dimension regulariser, beside the untrained guide and no help."""
    draw_arms(result)
    held, free = pair(result.dimension.mean("repeat"), arm=["regulariser", "none"])
    yield f"A layer ends with {held:.1f} dimensions on average, and with {free:.1f} unguided."
