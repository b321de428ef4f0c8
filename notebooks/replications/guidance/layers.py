"""When the target's layers come to resemble the guide's, and what happens to their rank."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping

import xarray as xr
from ipywidgets import ToggleButtons
from matplotlib.figure import Figure
from torch import nn

from analysis import guidance, plotting
from analysis.guidance import plots
from analysis.notebook import Setting, claims, kinds, require, widgets
from analysis.notebook.claims import Claim, pair
from analysis.runtime import seeded
from replications.guidance.arms import GUIDES, THREE, hidden_layers
from replications.guidance.base import study
from replications.guidance.costs import costing
from replications.guidance.deep_fcn import DEEP_FCN
from replications.guidance.figures import ARM_COLOURS, arm_curves, draw_matching, draw_similarity
from replications.guidance.images import MAIN, image_examples
from replications.guidance.judging import halves, matched_sooner, variable
from replications.guidance.runs import finished, kept_run, rate_of, recalibrated, run

study.parameter(
    "early_step",
    None,
    "When rank takes its early reading. None takes a tenth of steps.",
    kinds.optional(kinds.Whole),
)


@study.experiment(cost=costing(MAIN, GUIDES))
def alignment_order(p: Setting, seed: int) -> dict[str, xr.DataArray]:
    """Do the early layers come to resemble the guide sooner than the late ones?

    The authors say so. Those layers also start closer to the guide's, so a second claim is about
    the share of each pair's first dissimilarity that remains, averaged over training. Dissimilarity
    is one minus the similarity that the penalty uses.

    The authors also find an untrained guide easier to match than a trained one, except on parity.
    We take a guide to be matched sooner if the mean dissimilarity through training is lower.
    """
    values = finished(p, seed, MAIN, "untrained").history.similarity
    apart = [run(p, seed, MAIN, guide).dissimilarity for guide in GUIDES]
    return {
        "similarity": values.coarsen(step=max(1, p.steps // 60), boundary="trim").mean(),
        "early": values.head(step=max(1, p.steps // 3)).mean("step"),
        "remaining": (1 - values).mean("step") / (1 - values.isel(step=0, drop=True)),
        "dissimilarity": xr.DataArray(apart, {"guide": GUIDES}),
    }


@alignment_order.claims
def alignment_order_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    several = result.pair.size > 1, "There is only one pair of layers. Choose a deeper guide_model."
    control = "similarity to the untrained guide over the first third, early against late pairs"
    made = claims.greater("Early layers align sooner", *halves(result.early, "pair"), control)
    yield made.paper("Fig. 9", "block 15 against block 43").given(*several)
    yield claims.less(
        "Early layers also close more of their own gap",
        *halves(result.remaining, "pair"),
        "dissimilarity remaining under the untrained guide, early against late pairs",
    ).given(*several)
    yield matched_sooner(result, DEEP_FCN, "Fig. 8, deep FCN")


@alignment_order.figure
def alignment_order_figure(result: xr.Dataset, p: Setting) -> None:
    """Each pair's mean similarity under the untrained guide. The dots compare the early half of the
    pairs with the late half, and then the two guides over all pairs and steps."""
    axes = plotting.panels(4, across=2, size=(8.5, 5.6))
    plots.plot_pairs(result.similarity.mean("repeat"), ax=axes[0]).set_ylabel("similarity")
    panels = [
        (axes[1], "early", "in the first third of training", "similarity"),
        (axes[2], "remaining", "through training", "share of the gap remaining"),
    ]
    for ax, name, title, label in panels:
        if name in result:
            by_half = xr.concat(halves(result[name], "pair"), "pairs")
            by_half["pairs"] = ["early", "late"]
            plotting.dots(by_half, "pairs", ax=ax, colours=[ARM_COLOURS["untrained"]] * 2)
            ax.set(title=title, ylabel=label)
    if "dissimilarity" in result:
        draw_matching(result, axes[3])


def dimensions_of(p: Setting, seed: int, network: nn.Module) -> xr.Dataset:
    """Of at most 12 evenly spaced hidden layers, among them the last."""
    test, network = image_examples(p, seed).test, copy.deepcopy(network).to(p.device)
    hidden = hidden_layers(network, test[:5].in_memory().x)
    some = every_nth(hidden, math.ceil(len(hidden) / 12))
    return guidance.layer_dimensions(network, test, layers=some)


def every_nth(names: list[str], n: int) -> list[str]:
    """They are counted back from the last, and given in their own order."""
    return names[::-n][::-1]


@study.experiment(guide=THREE, cost=costing(MAIN, THREE))
def rank(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does an untrained guide keep the target's layers from collapsing to a few dimensions?

    A layer's intrinsic dimension is the number of principal components that hold 95% of its
    variance. The paper finds that it collapses early in training unless an untrained guide holds it
    up, and that all arms end alike. It does not give the share, so the 95% is ours.

    The reviews use the effective rank, which is the exponential of the entropy of the singular
    values.
    """
    with seeded(seed):
        initial = recalibrated(MAIN.target.build(p), image_examples(p, seed).seen)
    brief = p.but(steps=p.early_step or max(1, p.steps // 10))
    early = kept_run(brief, seed, MAIN, guide, rate_of(p, MAIN, guide)).target
    return dimensions_of(p, seed, finished(p, seed, MAIN, guide).target).assign(
        initial_dimension=dimensions_of(p, seed, initial).intrinsic_dimension,
        early_dimension=dimensions_of(p, seed, early).intrinsic_dimension,
    )


@rank.claims
def rank_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    means = result.mean("layer")
    fell = means.early_dimension < means.initial_dimension
    for other, words in [("none", "no guide"), ("trained", "a trained one")]:
        arms = ["untrained", other]
        made = claims.greater(
            f"Early on, an untrained guide keeps more dimensions than {words}",
            *pair(means.early_dimension, guide=arms),
            f"intrinsic dimension, mean over the layers, untrained against {other}",
            log=True,
        )
        reason = "The dimension fell in neither arm. Raise early_step."
        yield made.paper("Fig. 14", "at step 300").given(fell.sel(guide=arms).any("guide"), reason)
    for name in ["intrinsic_dimension", "effective_rank"]:
        statement = f"At the end, an untrained guide leaves the {name.replace('_', ' ')} as it was"
        values = pair(means[name], guide=["untrained", "none"])
        control = "mean over the layers, untrained against none"
        made = claims.within(statement, *values, control, margin=0.15, log=True)
        yield made.reviewer("A reply") if name == "effective_rank" else made.paper("Fig. 14")


@rank.figure
def rank_figure(result: xr.Dataset, p: Setting) -> None:
    """The target's layers on test examples, from the input to the last hidden one."""
    names = ["early_dimension", "intrinsic_dimension", "effective_rank"]
    names = [name for name in names if name in result]
    for ax, name in zip(plotting.panels(len(names), size=(10, 3.9)), names, strict=True):
        arm_curves(result[name], "layer", "guide", ax).tick_params("x", labelrotation=90)
        ax.set_title("early in training" if name == "early_dimension" else "at the end")
        if "initial_dimension" in result and name != "effective_rank":
            initial = result.initial_dimension.mean(["repeat", "guide"])
            ax.plot(result.layer, initial, label="at the start", **plotting.REFERENCE)
            ax.set_ylabel("intrinsic dimension")


COMPARISONS = [
    "guides",
    "wide_fcn",
    "deep_convnet",
    "copy_paste",
    "parity",
    "language",
    "large_language",
]


@study.view
def pairings(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """One arm at one checkpoint. The lines between paired layers have the colours of the matrix."""
    found = {name: results[name] for name in COMPARISONS if name in results}
    require(found, "Run guides, and then this cell.")

    def draw(figure: Figure, comparison: str, guide: str, checkpoint: int) -> None:
        result = found[comparison]
        if guide not in result.guide:
            guide = "trained"
        now = result.sel(guide=guide).isel(step=min(checkpoint, result.step.size) - 1)
        left, middle, right = plotting.panels(3, figure)
        measure = "test_loss" if "language" in comparison else "test_accuracy"
        shown = THREE if guide in THREE else [*THREE, guide]
        arm_curves(variable(result, measure).sel(guide=shown), "step", "guide", left)
        left.axvline(now.step, label="this checkpoint", **plotting.REFERENCE)
        plots.plot_layer_map(now.similarity.mean("repeat"), now.paired.all("repeat"), ax=middle)
        middle.set_title(f"step {now.step.item():,}")
        draw_similarity(now.similarity, right)

    most = max(result.step.size for result in found.values())
    arms = dict.fromkeys(arm for result in found.values() for arm in result.guide.values.tolist())
    look = {"button_width": "auto", "description_width": "initial"}
    yield widgets.Explorer(
        draw,
        (11, 4.5),
        comparison=[*found],
        # Unlike a menu, these leave the panels where they are, which saves a third of the time.
        guide=ToggleButtons(options=[*arms], value="trained", description="guide", style=look),
        checkpoint=(range(1, most + 1), most),
    )
