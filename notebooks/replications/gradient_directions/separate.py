"""Decomposed models, which generalise by construction because each label has its own network."""

from collections.abc import Iterable

import xarray as xr

from analysis import plotting
from analysis.gradients import plots
from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import (
    draw_angle,
    draw_ends,
    draw_late_gaps,
    draw_scores,
)
from replications.gradient_directions.judging import against_floor, if_learned, last, late
from replications.gradient_directions.networks import READER_NAMES, image_model, text_model
from replications.gradient_directions.runs import run, run_cost, without_layers
from replications.gradient_directions.tasks import is_framed

study.parameter(
    "leaks",
    [0.03, 0.2, 1.0],
    "How much of the other input a decomposed model lets in.",
    kinds.several(kinds.Positive),
)


def made_up(p: Setting) -> None:
    """Say which parameters a made-up task with towers cannot honour."""
    if p.split != "diagonal":
        p.note(f"The experiments on towers choose their own split, and ignore split {p.split}.")
    if not is_framed(p):
        p.note(f"The experiments on towers use made-up tasks, and not {p.dataset}.")
    if p.weights:
        p.note(f"Towers start from fresh weights, and not from {p.weights}.")


def diagonal(p: Setting) -> Setting:
    return p.but(split="diagonal")


def against_ordinary(p: Setting, seed: int, name: str, task: str) -> xr.Dataset:
    towers = run(diagonal(p), seed, name, task, leak=0)
    ordinary = run(diagonal(p), seed, name, task)
    return towers.assign(ordinary_accuracy=last(ordinary.test_accuracy))


def tower_costs(
    p: Setting, name: str, task: str, leaks: Iterable[float | None] = (0, None)
) -> list[Work]:
    return [run_cost(diagonal(p), name, task, leak) for leak in leaks]


def tower_claims(result: xr.Dataset, subject: str) -> Iterable[Claim]:
    control = "gap against 0, at every step of every repeat"
    yield claims.exact(
        f"The decomposed {subject} has no gap", result.gap, 0, control, tolerance=1e-8
    )
    better = claims.greater(
        f"The decomposed {subject} beats the ordinary one on unseen combinations",
        last(result.test_accuracy),
        result.ordinary_accuracy,
        "test accuracy, decomposed against ordinary",
    )
    falls_short = result.ordinary_accuracy < last(result.train_accuracy) - 0.1
    reason = "The ordinary network leaves nothing to gain. Raise steps, or change model."
    yield if_learned(better.given(falls_short, reason), result).identity()


def draw_towers(result: xr.Dataset) -> None:
    score, angle, gap = plotting.panels(3, size=(11, 3.2))
    draw_scores(result, score)
    ordinary = result.ordinary_accuracy.mean().item()
    score.axhline(ordinary, label="ordinary network, final, on unseen", **plotting.REFERENCE)
    draw_angle(result, angle)
    plots.plot_gap(result, ax=gap)


@study.experiment(needs=made_up, cost=lambda p: tower_costs(p, image_model(p), "framed"))
def decomposed(p: Setting, seed: int) -> xr.Dataset:
    """Does a model that generalises have a small gap?

    A reviewer asked this. A decomposed model is two small networks, its towers: one sees only the
    picture and names it, and the other sees only the frame and names its colour. Its loss is then a
    sum of terms that each read one part of the image.

    On the diagonal split each part alone is distributed alike in training and testing, and the two
    held-out samples hold the very same parts. So the two gradients are equal, and the gap must
    vanish at any weights. Each label is also as easy on unseen combinations as on seen ones, so
    both claims are identities. The towers must be told where each part lies, so they always learn a
    made-up task.
    """
    return against_ordinary(p, seed, image_model(p), "framed")


@decomposed.claims
def decomposed_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    return tower_claims(result, "model")


@decomposed.figure
def decomposed_figure(result: xr.Dataset, p: Setting) -> None:
    """With one network for the picture and one for the frame: the mean accuracy, the median angle,
    and the median gap with its noise floor."""
    draw_towers(result)


@study.experiment(
    leak=lambda p: [0, *p.leaks],
    needs=made_up,
    cost=lambda p: tower_costs(p, image_model(p), "framed", [0, *p.leaks]),
)
def leak_(p: Setting, seed: int, leak: float) -> xr.Dataset:
    """Does the gap return when each part of a decomposed model can see the other's input?

    The network for the picture also sees the frame, multiplied by the leak, and the network for the
    frame sees the picture in the same way. At a leak of 1 the two networks are still separate, but
    both see everything. The claims compare the largest of `leaks` with the smallest.
    """
    return without_layers(run(diagonal(p), seed, image_model(p), "framed", leak))


@leak_.claims
def leak_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    least, most = p.leaks[0], p.leaks[-1]
    ends = result.sel(leak=[most, least])
    control = f"leak {most:g} against {least:g}"
    gaps = pair(late(ends.gap), leak=[most, least])
    rises = claims.greater("The gap rises with the leak", *gaps, f"late gap, {control}", log=True)
    yield if_learned(rises, ends)
    rights = pair(last(ends.test_accuracy), leak=[most, least])
    falls = claims.less("Unseen accuracy falls with the leak", *rights, f"test accuracy, {control}")
    yield if_learned(falls, ends)
    statement = "With the least leak the gap stays below its floor"
    yield against_floor(claims.less, statement, result.sel(leak=least)).reviewer("Review 2")


@leak_.figure
def leak_figure(result: xr.Dataset, p: Setting) -> None:
    """At each leak, a dot for each repeat: the final accuracy, and the late gap beside its noise
    floor."""
    score, gap = plotting.panels(2, size=(11, 3.4))
    draw_ends(result, scores.kind(result), "leak", score)
    draw_late_gaps(result, "leak", gap)


@study.experiment(needs=made_up, cost=lambda p: tower_costs(p, text_model(p), "noisy"))
def decomposed_text(p: Setting, seed: int) -> xr.Dataset:
    """Does a decomposed model of text have no gap either?

    A made-up text is six words on a topic followed by six on a rating. One network reads the
    topic's words and another the rating's, and the argument of `decomposed` holds as it stands. The
    texts go to `model` if that is `transformer`, and otherwise to the LSTM.
    """
    return against_ordinary(p, seed, text_model(p), "noisy")


@decomposed_text.claims
def decomposed_text_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    return tower_claims(result, READER_NAMES[text_model(p)])


@decomposed_text.figure
def decomposed_text_figure(result: xr.Dataset, p: Setting) -> None:
    """With one network for the topic and one for the rating: the mean accuracy, the median angle,
    and the median gap with its noise floor."""
    draw_towers(result)
