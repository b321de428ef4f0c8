"""The bias in each of the standard architectures."""

from collections.abc import Iterable

import xarray as xr
from matplotlib.axes import Axes
from scipy.stats import spearmanr

from analysis import plotting
from analysis.gradients import plots
from analysis.notebook import Setting, claims, kinds, require, scores
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import draw_ends, draw_grey_dots, draw_late_gaps
from replications.gradient_directions.judging import (
    each,
    ends_worse,
    if_fitted,
    if_learned,
    is_biased,
    last,
    late_ratio,
    terms,
)
from replications.gradient_directions.networks import refusal, task_of
from replications.gradient_directions.runs import run, run_cost, without_layers

study.parameter(
    "architectures",
    ["mlp", "cnn", "resnet", "small_vit", "lstm", "transformer"],
    "The models to compare.",
    kinds.many(kinds.Model),
)


def compared(p: Setting) -> list[str]:
    """Those of `architectures` that can learn the task. A note names each of the others."""
    names = []
    for name in p.architectures:
        reason = refusal(p, name, task_of(p, name))
        if p.data.targets and task_of(p, name) != "own":  # Its made-up task has another score.
            reason = "It cannot take this regression."
        if reason:
            p.note(f"Left out {name}. {reason}")
        elif name not in names:
            names.append(name)
    require(names, "None of the architectures takes the data.")
    return names


def compared_costs(p: Setting, on_all: bool = False) -> list[Work]:
    return [run_cost(p, name, task_of(p, name), on_all=on_all) for name in compared(p)]


def of_architecture(p: Setting, seed: int, name: str, on_all: bool = False) -> xr.Dataset:
    return without_layers(run(p, seed, name, task_of(p, name), on_all=on_all))


def slanted_panels(count: int) -> list[Axes]:
    """With room for the architectures' names."""
    axes = plotting.panels(count, size=(11, 3.8))
    for ax in axes:
        ax.tick_params("x", labelrotation=30)
    return axes


@study.experiment(architecture=compared, needs=compared, cost=compared_costs)
def architectures_(p: Setting, seed: int, architecture: str) -> xr.Dataset:
    """Is the gradient biased in every standard architecture?

    The paper says so. We repeat `bias` for each of `architectures`. The LSTM and the transformer
    read made-up texts, with six words on a topic followed by six on a rating, unless the dataset
    has texts of its own. The gap depends on the units of a network's parameters, so compare each
    with its own noise floor and not with the others.
    """
    return of_architecture(p, seed, architecture)


@architectures_.claims
def architectures_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, part in each(result, "architecture"):
        yield is_biased(name, part)
    for name, part in each(result, "architecture"):
        yield ends_worse(name, part)


@architectures_.figure
def architectures_figure(result: xr.Dataset, p: Setting) -> None:
    """For each architecture, a dot for each repeat: the final score and loss on held-out examples,
    and the late gap beside its noise floor."""
    score, loss, gap = slanted_panels(3)
    draw_ends(result, scores.kind(result), "architecture", score)
    draw_ends(result, "loss", "architecture", loss)
    loss.set_yscale("log")
    draw_late_gaps(result, "architecture", gap)


@study.experiment(
    architecture=compared,
    needs=compared,
    cost=lambda p: compared_costs(p) + compared_costs(p, on_all=True),
)
def all_pairs(p: Setting, seed: int, architecture: str) -> xr.Dataset:
    """Does the gap shrink when a network trains on every combination?

    This control shows how well each network could have done. The two held-out samples stay as they
    were, so both come from the training distribution here, and the score must improve by
    construction. Whether the gap then shrinks is a reviewer's question: does a model that
    generalises have a small gap?
    """
    ordinary = of_architecture(p, seed, architecture)
    control = {
        f"ordinary_{scores.kind(ordinary)}": last(scores.of(ordinary, "test")),
        "ordinary_ratio": late_ratio(ordinary),
    }
    return of_architecture(p, seed, architecture, on_all=True).assign(control)


@all_pairs.claims
def all_pairs_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    control = "trained on all pairs against the seen ones"
    for name, part in each(result, "architecture"):
        helps = claims.greater(
            f"{name}: training on all pairs helps",
            last(scores.of(part, "test")),
            scores.of(part, "ordinary"),
            f"test {scores.word(part)}, {control}",
        )
        yield if_learned(helps, part).identity()
        nearer = claims.less(
            f"{name}: all pairs bring the gap nearer its floor",
            late_ratio(part),
            part.ordinary_ratio,
            f"gap over floor, {control}",
            log=True,
        )
        yield if_fitted(nearer, part).reviewer("Review 2")


@all_pairs.figure
def all_pairs_figure(result: xr.Dataset, p: Setting) -> None:
    """Trained on the seen combinations or on all, a dot for each repeat: the final test score, and
    the late gap divided by its noise floor."""
    measures = {
        f"test {scores.word(result)}": [
            scores.of(result, "ordinary"),
            last(scores.of(result, "test")),
        ],
        "late gap over its floor": [result.ordinary_ratio, late_ratio(result)],
    }
    axes = slanted_panels(2)
    for ax, (name, (ordinary, on_all)) in zip(axes, measures.items(), strict=True):
        both = xr.Dataset({terms(result).seen: ordinary, "all data": on_all})
        plotting.dots(both.to_dataarray("trained on", name), "architecture", "trained on", ax=ax)
    axes[1].set_yscale("log")
    axes[1].axhline(1, label="gap equal to its floor", **plotting.REFERENCE)


@study.experiment(architecture=compared, needs=compared, cost=compared_costs)
def growth(p: Setting, seed: int, architecture: str) -> xr.Dataset:
    """Does the gap grow during training?

    In the discussion with its reviewers, the paper is said to find that it tends to. A run's trend
    is the rank correlation of its gap with the step, which a spike hardly moves.
    """
    curves = of_architecture(p, seed, architecture)
    curves = curves[["gap", "floor", scores.of(curves, "train").name]]
    return curves.assign(trend=spearmanr(curves.gap, curves.step).statistic)


@growth.claims
def growth_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, part in each(result, "architecture"):
        statement = f"{name}: the gap grows in training"
        claim = claims.greater(statement, part.trend, 0, "Spearman ρ with the step").between(-1, 1)
        yield if_learned(claim, part).paper("The review discussion", "it tends to grow")


@growth.figure
def growth_figure(result: xr.Dataset, p: Setting) -> None:
    """The trend of each run, and each architecture's median gap and floor through training."""
    trends = plotting.wide_panel()
    draw_grey_dots(dict(each(result.trend, "architecture")), "architecture", "trend", trends)
    trends.axhline(0, label="no trend", **plotting.REFERENCE)
    trends.set(ylabel="rank correlation of gap and step", ylim=(-1.05, 1.05))
    parts = each(result, "architecture")
    for ax, (name, part) in zip(plotting.panels(len(parts), across=3), parts, strict=True):
        plots.plot_gap(part, ax=ax).set_title(name)
