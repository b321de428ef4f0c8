"""The pictures in the first half of the article, which use no parameter."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from matplotlib.patches import Polygon
from torch import Tensor, nn

from analysis import partition, plotting
from analysis.notebook import shipped
from analysis.partition import plots

MOMENTS = {30: "first fall", 1000: "rise", 20000: "second fall"}


def key_picture() -> None:
    """The shipped run's complexity through training, and its slice at the end of each phase."""
    plotting.use_style()
    result = shipped("partition_density")
    figure = plotting.new_figure((8.5, 4.7))
    axes = figure.subplot_mosaic([["curve"] * 3, [*MOMENTS.values()]], height_ratios=[1, 1.45])
    counts = result["phases"].to_dataset().local_complexity.sel(points="train")
    curve = plots.plot_over_training(counts, ax=axes["curve"])
    curve.set(xlabel="training step", ylabel="cuts near an example", xlim=(0, 26000))
    for letter, (step, phase) in zip("ABC", MOMENTS.items(), strict=True):
        spot = step, counts.sel(step=step).mean().item()
        curve.plot(*spot, "o", color="black")
        curve.annotate(letter, spot, (0, 7), textcoords="offset points", ha="center", weight="bold")
        plots.plot_slice(result["slice"].to_dataset().sel(step=step), ax=axes[phase])
        for patch in axes[phase].patches:  # One weight of line, so that the squares compare.
            patch.set_linewidth(0.22)
        axes[phase].set_title(f"{letter}: after the {phase}")
    curve.margins(y=0.2)


def show_cuts(
    network: nn.Module, spots: Tensor | None = None, radius: float = 0, counts: Sequence[int] = ()
) -> None:
    """The regions of a network with two inputs, and a numbered diamond around each spot."""
    plotting.use_style()
    ax = plotting.panels(1, size=(3.4, 3.1))[0]
    regions = partition.slice_partition(network, torch.zeros(2), *torch.eye(2))
    plots.plot_slice(regions, ax=ax)
    ax.set(xlabel="first input", ylabel="second input", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    if spots is None:
        return
    corners = radius * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    for spot, count in zip(spots.numpy(), counts, strict=True):
        ax.add_patch(Polygon(spot + corners, color=plotting.COLOURS[0], alpha=0.25))
        ax.scatter(*(spot + corners).T, s=14, color=plotting.COLOURS[0])
        ax.text(spot[0] + 0.02, spot[1], str(count), va="center", size=13, weight="bold")
    ax.set_title("Cuts near three inputs")


def show_layers(**counted: xr.Dataset) -> None:
    """Bars of each layer's share of switching units, for results of `local_complexity`."""
    plotting.use_style()
    ax = plotting.panels(1, size=(5.5, 2.6))[0]
    thickness = 0.8 / len(counted)
    for i, (label, found) in enumerate(counted.items()):
        share = found.crossings.mean("example") / found.units
        places = np.arange(share.size)
        ax.bar(places + (i + 0.5) * thickness - 0.4, share, thickness, label=label)
        ax.set_xticks(places, [plotting.literal(name) for name in share.layer.values])
    ax.set(xlabel="layer", ylabel="share of units switching")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
