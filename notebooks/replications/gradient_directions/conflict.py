"""Outright conflict, where a step that lowers one of the two losses raises the other."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from analysis import models, plotting
from analysis.gradients import plots
from analysis.notebook import Setting, claims, scores
from analysis.notebook.claims import Claim, pair
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import degrees, draw_grey_dots
from replications.gradient_directions.judging import each, if_learned, late
from replications.gradient_directions.networks import READER_NAMES, task_of, text_model
from replications.gradient_directions.runs import run, run_cost, without_layers
from replications.gradient_directions.tasks import is_framed


def made_up_text(p: Setting) -> None:
    """Say which parameters the made-up texts cannot honour."""
    if not is_framed(p):
        p.note(f"The noisy and the clean text are made up, and not from {p.dataset}.")
    if p.weights and p.model in models.READERS:
        p.note(f"On clean text {p.model} starts from fresh weights, and not from {p.weights}.")


@study.experiment(
    text=["noisy", "clean"],
    needs=made_up_text,
    cost=lambda p: [run_cost(p, text_model(p), text) for text in ("noisy", "clean")],
)
def negative_delta(p: Setting, seed: int, text: str) -> xr.Dataset:
    """Can the gradient on all data point uphill on the training loss?

    Δ is the rate at which a step against the gradient on all data, c, lowers the training loss. It
    is negative when c is more than 90 degrees from the training gradient a, which is the theorem's
    case 3.

    In clean text every word gives its label away, whereas in noisy text one word in five is drawn
    at random. So on clean text the training loss all but vanishes, c is nearly the test gradient,
    and Δ can be negative. The made-up texts go to `model` if that is `transformer`, and otherwise
    to the LSTM.
    """
    found = without_layers(run(p, seed, text_model(p), text))
    return found.assign(share_in_case_3=(found.case == 3).mean("step"))


@negative_delta.claims
def negative_delta_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    whose = "an LSTM's" if text_model(p) == "lstm" else "a transformer's"
    shares = pair(result.share_in_case_3, text=["clean", "noisy"])
    control = f"share of {whose} probes in case 3, clean against noisy"
    yield if_learned(claims.greater("Δ < 0 is commoner on clean text", *shares, control), result)


@negative_delta.figure
def negative_delta_figure(result: xr.Dataset, p: Setting) -> None:
    """On each text: the median angle, each repeat's share of steps with Δ < 0, and the median
    gap."""
    angle, share, gap = plotting.panels(3)
    plotting.curves(degrees(result), "step", "text", ax=angle, median=True)
    angle.axhline(90, label="Δ < 0 above this line", **plotting.REFERENCE)
    shares = dict(each(result.share_in_case_3, "text"))
    draw_grey_dots(shares, "text", "share of steps with Δ < 0", share)
    plots.gap_axis(plotting.curves(result.gap, "step", "text", ax=gap, median=True))


def tested_networks(p: Setting) -> dict[str, tuple[str, str]]:
    """The model and the task of each."""
    own = {"ordinary model": (p.model, task_of(p, p.model))}
    reader = text_model(p)
    if p.data.targets:
        return own
    return own | {f"{READER_NAMES[reader]} on clean text": (reader, "clean")}


@study.experiment(
    network=tested_networks,
    needs=made_up_text,
    cost=lambda p: [run_cost(p, *arm) for arm in tested_networks(p).values()],
)
def test_loss(p: Setting, seed: int, network: str) -> xr.Dataset:
    """Does the training gradient raise the test loss?

    It is tempting to read any large gap in that way, but the paper does not claim it. We test it on
    `model`, and on a network that reads clean text, in which every word gives its label away. The
    measure is the efficiency, or UDDR: the test loss that a step against the training gradient
    removes for each unit of training loss. It is negative where the test loss rises.
    """
    found = run(p, seed, *tested_networks(p)[network])
    score = scores.of(found, "train").name
    return found[["uddr_train", "uddr_all", "train_loss", "test_loss", score]]


@test_loss.claims
def test_loss_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, part in each(result, "network"):
        raises = claims.less(
            f"The training gradient raises the test loss: {name}",
            np.arcsinh(late(part.uddr_train)),
            0,
            "arcsinh of the late UDDR along a, against 0",
        )
        yield if_learned(raises, part)


@test_loss.figure
def test_loss_figure(result: xr.Dataset, p: Setting) -> None:
    """The test loss removed for each unit of training loss, and the test loss, as medians."""
    left, right = plotting.panels(2)
    plotting.curves(result.uddr_train, "step", "network", ax=left, median=True)
    left.set(yscale="symlog", ylabel="efficiency of the training gradient")
    left.axhline(0, label="no change in test loss", **plotting.REFERENCE)
    plotting.curves(result.test_loss, "step", "network", ax=right, median=True)
