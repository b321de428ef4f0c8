"""Guidance against the cheaper things that one might try instead."""

from collections.abc import Iterable, Iterator

import xarray as xr

from analysis import plotting
from analysis.notebook import Setting, kinds, scores
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from replications.guidance.arms import STARTS
from replications.guidance.base import study
from replications.guidance.costs import cost_of
from replications.guidance.figures import arm_dots
from replications.guidance.images import MAIN, image_budget, named
from replications.guidance.judging import beats, chosen, has_settled
from replications.guidance.runs import scored
from replications.guidance.synthetic import COPYING
from replications.guidance.tasks import Learner

study.parameter(
    "tried_factors",
    [0.3, 1, 3],
    "As lr_factors, for every arm of alternatives.",
    kinds.many(kinds.Positive),
)
study.parameter("bare_depth", 24, "Layers of the MLP without batch norm there.", kinds.Whole)

BARE = MAIN._replace(
    name="bare",
    target=Learner(
        lambda p: named(p, "mlp", width=p.width, depth=p.bare_depth),
        lambda p: image_budget(p, p.steps, p.lr / 3),
    ),
    guided_lr=lambda p: None,
    kept=(),
)
TARGETS = {"main target": MAIN, "MLP without batch norm": BARE, "RNN that copies": COPYING}
GUIDED = {"trained": "the paper's guidance", "safeguarded": "guidance with our safeguard"}
RIVALS = {
    "none": "no help",
    "distillation": "distillation",
    "auxiliary": "auxiliary losses",
    **{start: f"the {start}" for start in STARTS},
}


def tuning(p: Setting) -> Setting:
    return p.but(tuned="all", lr_factors=p.tried_factors)


def cost(p: Setting) -> list[Work]:
    arms = [*RIVALS, *GUIDED]
    return [work for task in TARGETS.values() for work in cost_of(tuning(p), task, arms)]


@study.experiment(target=[*TARGETS], arm=[*RIVALS, *GUIDED], needs=scores.needs_classes, cost=cost)
def alternatives(p: Setting, seed: int, target: str, arm: str) -> xr.Dataset:
    """When is a guide better than distillation, auxiliary losses or a better start?

    This comparison is ours. Two of its targets are hard to train because they are deep: the main
    one, and an MLP without batch norm. The third is the shallow RNN of `copy_paste`, whose
    architecture suits its task far less than that of its guide, a transformer.

    Every arm gets its own learning rate. A trial on a seed of its own tries each of
    `tried_factors`, and the one with the lowest validation loss is used in all repeats.
    """
    found = scored(tuning(p), seed, TARGETS[target], arm)
    kept = found[["test_accuracy", "validation_loss", "learning_rate", "must_settle"]]
    # The targets' budgets differ, so their checkpoints are only numbered.
    return kept.assign_coords(step=range(1, found.step.size + 1)).rename(step="checkpoint")


def by_target(result: xr.Dataset) -> dict[str, xr.Dataset]:
    return {name: result.sel(target=name).rename(checkpoint="step") for name in TARGETS}


@alternatives.claims
def alternatives_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, own in by_target(result).items():
        for arm, words in GUIDED.items():
            for rival, other in RIVALS.items():
                yield beats(f"For the {name}, {words} beats {other}", own, arm, rival)


def draw_alternatives(result: xr.Dataset) -> None:
    axes = plotting.panels(len(TARGETS), sharey=True, size=(10.5, 3.8))
    for ax, (name, own) in zip(axes, by_target(result).items(), strict=True):
        arm_dots(chosen(own), "arm", ax)
        ax.set(title=name, xlabel="kind of help", ylabel="test accuracy")
        ax.label_outer()


@alternatives.figure
def alternatives_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """Each repeat's test accuracy at its arm's best learning rate and checkpoint."""
    draw_alternatives(result)
    for name, own in by_target(result).items():
        if improving := own.arm[~has_settled(own)].values.tolist():
            yield f"For the {name}, these are still improving at the end: {', '.join(improving)}."
