"""The playground: a small network tells pullovers from coats, with a defect that we plant."""

import textwrap
from functools import cache
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import data, inspection, plotting, training
from analysis.data import Data, Split
from analysis.runtime import seeded

CLASSES = ["Pullover", "Coat"]
STAMPS = {"stamp at the side": (6, 0), "stamp in the centre": (6, 6)}  # Where each begins.
DEFECTS = [*STAMPS, "brighter coats", "copied pictures", "wrong labels", "inverted pictures"]
DEFECTS += ["dead units", "darker inputs"]
STRENGTHS = [0, 0.25, 0.5, 0.75, 1]


class Case(NamedTuple):
    network: nn.Module
    train: Split
    test: Split


class Outcome(NamedTuple):
    x: Tensor
    train_accuracy: float
    test_accuracy: float
    warnings: dict[str, str]


@cache
def pullovers_and_coats() -> tuple[Split, Split]:
    """512 pictures for training and 512 for testing. The classes alternate."""
    clothes = data.load("fashion-mnist-14")

    def alternating(split: Split) -> Split:
        each = [split.x[split.y == clothes.classes.index(name)][:256] for name in CLASSES]
        return Split(torch.stack(each, 1).flatten(0, 1), torch.arange(512) % 2)

    return alternating(clothes.train), alternating(clothes.test)


def stamped(split: Split, share: float, row: int, column: int) -> Split:
    """With a white square on this share of the coats."""
    x = split.x.clone()
    x[1 : round(share * len(x)) : 2, :, row : row + 2, column : column + 2] = 1
    return Split(x, split.y)


def spoiled(defect: str, strength: float) -> tuple[Split, Split]:
    """At full strength, a defect that touches only some pictures touches a quarter of them."""
    train, test = (Split(split.x.clone(), split.y.clone()) for split in pullovers_and_coats())
    some = slice(round(128 * strength))
    if defect in STAMPS:
        train = stamped(train, strength, *STAMPS[defect])
    elif defect == "brighter coats":
        train.x[1::2] += 0.4 * strength
    elif defect == "copied pictures":
        test.x[some] = train.x[some]
    elif defect == "wrong labels":
        train.y[some] = 1 - train.y[some]
    elif defect == "inverted pictures":
        test.x[some] = 1 - test.x[some]
    return train, test


def planted(defect: str, strength: float) -> Case:
    train, test = spoiled(defect, strength)
    with seeded(0):
        hidden = nn.Linear(196, 32)
        network = nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), nn.Linear(32, 2))
    if defect == "dead units":
        hidden.bias.data[: round(32 * strength)] = -100
    training.train(network, train, steps=200, lr=0.01)
    if defect == "darker inputs":
        train, test = (Split(split.x / 255**strength, split.y) for split in (train, test))
    return Case(network, train, test)


def defects_of(case: Case) -> dict[str, str]:
    """The part of `analysis.inspect` that names defects. The other readings would slow the toy."""
    both = Data("toy", CLASSES, case.train, case.test)
    subject, _ = inspection.prepared(
        case.network, both, labels=[[name] for name in CLASSES], input_scale="raw", image_size=None
    )
    readings = {name: inspection.READINGS[name](subject) for name in inspection.CHECKS}
    found = inspection.findings(readings)
    pairs = zip(found.defect.values.tolist(), found.text.values.tolist(), strict=True)
    return {defect: text for defect, text in pairs if defect}


def accuracy(network: nn.Module, split: Split) -> float:
    return training.evaluate(network, split)["accuracy"]


def outcome_of(case: Case) -> Outcome:
    scores = accuracy(case.network, case.train), accuracy(case.network, case.test)
    return Outcome(case.train.x, *scores, defects_of(case))


@cache
def train(defect: str) -> dict[float, Outcome]:
    return {strength: outcome_of(planted(defect, strength)) for strength in STRENGTHS}


def draw_pictures(ax: Axes, x: Tensor) -> None:
    """Four pairs from all over the set, with the pullovers above the coats."""
    pairs = x.reshape(4, -1, 14, 14)[:, :2]
    framed = nn.functional.pad(pairs, (1, 1, 1, 1), value=torch.nan)
    ax.imshow(framed.permute(1, 2, 0, 3).reshape(32, 64), "gray", vmin=0, vmax=1)
    ax.set_facecolor("#6b9ac4")  # On a white page, a white stamp would look like a missing corner.
    ax.set_yticks([7.5, 23.5], ["pullovers", "coats"])
    ax.set_xticks([])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def draw(figure: Figure, outcomes: dict[float, Outcome], strength: float) -> None:
    axes = figure.subplot_mosaic([["data", "scores"], ["said", "said"]], height_ratios=[3, 1])
    draw_pictures(axes["data"], outcomes[strength].x)
    axes["data"].set_title("training pictures")

    ax = axes["scores"]
    ax.plot(STRENGTHS, [own.train_accuracy for own in outcomes.values()], ".--", label="training")
    ax.plot(STRENGTHS, [own.test_accuracy for own in outcomes.values()], ".-", label="test")
    named = {place: own.test_accuracy for place, own in outcomes.items() if own.warnings}
    ax.plot(
        [*named],
        [*named.values()],
        "o",
        color="black",
        fillstyle="none",
        ms=11,
        label="a defect is named",
    )
    ax.axvline(strength, color="0.6", zorder=0)
    ax.set(xlabel="strength", ylabel="accuracy", xticks=STRENGTHS, ylim=(0.44, 1.03))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderpad=0, columnspacing=1)

    warnings = outcomes[strength].warnings
    said = "The inspection names no defect."
    if warnings:
        said = f"Named: {', '.join(warnings)}. {next(iter(warnings.values()))}"
    colour = plotting.COLOURS[1] if warnings else "black"
    axes["said"].text(0, 1, textwrap.fill(said, 105), va="top", color=colour, in_layout=False)
    axes["said"].set_axis_off()
