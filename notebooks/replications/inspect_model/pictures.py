"""The pictures in the first half of the article, which use no parameter."""

import torch
import xarray as xr
from IPython.display import HTML, display
from torch import Tensor, nn

import analysis
from analysis import plotting
from analysis.notebook import tables
from replications.inspect_model.readings import cards
from replications.inspect_model.toy import (
    CLASSES,
    STAMPS,
    accuracy,
    draw_pictures,
    planted,
    stamped,
)


def key_picture() -> None:
    """A network that has learned a stamp: its data, its scores, and what the inspection sees."""
    plotting.use_style()
    network, train, test = planted("stamp at the side", 1)
    with_stamps = stamped(test, 1, *STAMPS["stamp at the side"])
    found = analysis.inspect(network, with_stamps, train=train)
    left, middle, right = plotting.panels(3, size=(9, 2.5), width_ratios=[2, 1.3, 1.1])
    draw_pictures(left, train.x)
    left.set_title("What it was trained on")

    scores = {"with stamps": accuracy(network, with_stamps), "without": accuracy(network, test)}
    bars = middle.bar([*scores], [*scores.values()], 0.6, color=plotting.COLOURS[:2])
    middle.bar_label(bars, fmt="{:.0%}", padding=2)
    middle.set(title="Its accuracy on new pictures", ylim=(0, 1.15), yticks=[])
    middle.spines["left"].set_visible(False)

    right.imshow(found["shortcuts"].mask[0], "Reds", vmin=0)
    right.set(title="The part that it leans on", xticks=[], yticks=[])
    right.spines[:].set_visible(True)


@torch.no_grad()
def show_answers(network: nn.Module, **rows: Tensor) -> None:
    """The first six pictures of each row, under what the network takes them for."""
    plotting.use_style()
    axes = plotting.new_figure((7.5, 1.45 * len(rows))).subplots(len(rows), 6, squeeze=False)
    for row, (name, x) in zip(axes, rows.items(), strict=True):
        for ax, picture, answer in zip(row, x, network(x).argmax(1), strict=False):
            ax.imshow(picture[0], "gray", vmin=0, vmax=1)
            ax.set(title=f"“{CLASSES[answer].lower()}”", xticks=[], yticks=[])
            ax.spines[:].set_visible(True)
        row[0].set_ylabel(plotting.words(name))


def show_weights(weights: Tensor) -> None:
    plotting.use_style()
    ax = plotting.panels(1, size=(3, 2.3))[0]
    ax.figure.colorbar(ax.imshow(weights[0], "Reds", vmin=0), label="sensitivity × variance")
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(True)


def show_inspection(found: xr.DataTree) -> None:
    """The first screen of a result of `analysis.inspect`."""
    plotting.use_style()
    display(HTML(tables.block(tables.findings(cards(found["findings"].to_dataset())))))
