"""Whether guidance helps the main target, and whether that takes a guide at all."""

from collections.abc import Iterable, Iterator, Mapping

import xarray as xr

from analysis import plotting
from analysis.notebook import Setting, scores
from analysis.notebook.claims import Claim
from replications.guidance.arms import THREE, compared
from replications.guidance.base import study
from replications.guidance.costs import costing, in_arms
from replications.guidance.figures import draw_arms, draw_comparison, draw_similarity
from replications.guidance.images import MAIN
from replications.guidance.judging import Row, beats, chosen, last, matches, usual_claims
from replications.guidance.runs import run, scored

DEEP_FCN = Row("", "Table 3, deep FCN", 1.65, 7.50, 13.10, "guide_steps")


@study.experiment(guide=compared, cost=costing(MAIN, compared))
def guides(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a guide help a very deep fully connected network to learn?

    The target is trained alone, under a trained guide, and under a guide that was never trained. In
    the paper both guides help, and the untrained one helps more. `baselines` adds other kinds of
    help to the comparison. The runs scatter widely, which is why there are so many `repeats`.

    Each arm is scored at the checkpoint with its lowest mean validation loss. The paper trains
    until that loss stops falling. Our budget is short, so an arm that is behind may yet catch up.
    """
    return run(p, seed, MAIN, guide)


@guides.claims
def guides_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    return usual_claims(result, DEEP_FCN)


@guides.figure
def guides_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The target's mean test score through training, and each repeat's at the checkpoint with the
    lowest validation loss. Below is the debiased CKA between each layer of the finished target and
    each layer of the guide."""
    yield draw_comparison(result, matching=False)
    for ax, arm in zip(plotting.panels(3, sharey=True, size=(10, 3.4)), THREE, strict=True):
        draw_similarity(last(result, "similarity").sel(guide=arm), ax, colorbar=arm == THREE[-1])
        ax.label_outer()


@study.answer
def answer(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    result = results["guides"]
    alone, trained, untrained = chosen(result).sel(guide=THREE).mean("repeat").values
    said = (
        f"Within {result.step.max().item():,} steps, the target reaches a mean test "
        f"{scores.word(result)} of {alone:.2f} alone, {trained:.2f} under a trained guide and "
        f"{untrained:.2f} under an untrained one. The paper expects both guides to help."
    )
    if "controls" in results:
        by_input = chosen(results["controls"]).sel(arm="raw input").mean().item()
        said += f" With the raw input as its guide, the target reaches {by_input:.2f}."
    return said


@study.experiment(**in_arms(MAIN, "none", "trained", "auxiliary"))
def auxiliary(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Would a loss on the hidden layers do as well as a guide?

    A reviewer of the paper suspected that guidance only gives early layers a short path to a loss.
    If so, auxiliary losses would match it. They put a small classifier on each layer that guidance
    would use, and involve no second network. This protocol is ours.
    """
    return scored(p, seed, MAIN, arm)


@auxiliary.claims
def auxiliary_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield beats("Auxiliary losses help", result, "auxiliary", "none").reviewer("A review")
    made = matches("Auxiliary losses match guidance", result, "auxiliary", "trained")
    yield made.reviewer("A review")


@auxiliary.figure
def auxiliary_figure(result: xr.Dataset, p: Setting) -> None:
    """A classifier on each paired layer, beside the trained guide and no help."""
    draw_arms(result)


@study.experiment(
    **in_arms(MAIN, "none", "untrained", "raw input", "other batch", "noise-fed guide")
)
def controls(p: Setting, seed: int, arm: str) -> xr.Dataset:
    """Does the gain need a guide's architecture, or only something that describes the examples?

    The first control pulls the target's layers towards the raw input. If that helps, part of the
    gain needs no second architecture. The other two keep a guide but show it the wrong thing, so
    that it says nothing about the examples: the trained guide sees the batch before, and the
    untrained one sees noise.

    The paper finds that a guide fed noise still helps, though less. The experiment `noise` tests
    whether it curbs overfitting.
    """
    return scored(p, seed, MAIN, arm)


@controls.claims
def controls_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield beats("The raw input helps as a guide", result, "raw input", "none")
    statement = "An untrained guide helps more than the raw input"
    yield beats(statement, result, "untrained", "raw input")
    yield beats("A guide fed another batch helps", result, "other batch", "none")
    yield beats("A guide fed noise helps", result, "noise-fed guide", "none").paper("App. D")
    statement = "A guide fed noise helps less than one fed the data"
    yield beats(statement, result, "untrained", "noise-fed guide").paper("App. D")


@controls.figure
def controls_figure(result: xr.Dataset, p: Setting) -> None:
    """The three controls, beside the untrained guide and no help."""
    draw_arms(result)
