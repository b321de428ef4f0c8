"""The pictures in the first half of the article, which use no parameter."""

from collections.abc import Callable

import numpy as np
import torch
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch import Tensor

from analysis import data, gradients, plotting
from analysis.gradients import plots
from analysis.notebook import shipped
from replications.gradient_directions.figures import draw_scores
from replications.gradient_directions.tasks import framed, one_of_each

ON_TRAINING, ON_TEST, ON_ALL = plotting.COLOURS[0], plotting.COLOURS[1], "black"


def key_picture() -> None:
    """The task, and the shipped run's accuracy and efficiencies on it."""
    plotting.use_style()
    result = shipped("gradient_directions")["bias"].to_dataset()
    table, score, efficiency = plotting.panels(3, size=(10.5, 3.4), width_ratios=[1.15, 1, 1])

    clothes = framed(data.load("fashion-mnist-14"))
    plots.plot_combinations(one_of_each(clothes, gradients.seen_pairs("diagonal", 5), 0), ax=table)
    table.set(xlabel="frame", title="Training never shows the crossed ones")
    table.tick_params(labelsize=9)

    draw_scores(result, score)
    score.set(xlabel="training step", title="The network fails on those")
    score.legend(loc="lower right")

    for values, label, colour in [
        (result.uddr_all, "along the gradient on all data", ON_ALL),
        (result.uddr_train, "along the training gradient", ON_TRAINING),
    ]:
        efficiency.plot(values.step, values.median("repeat"), color=colour, label=label)
    efficiency.set(xlabel="training step", title="A step could do more for them")
    efficiency.set(ylabel="test loss removed\nper unit of training loss", ylim=(0, 60))
    efficiency.legend(loc="upper left")


def draw_arrow(ax: Axes, tip: ArrayLike, colour: str, width: float = 2.5) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": width, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", tuple(np.asarray(tip)), (0, 0), arrowprops=style)


def downhill(loss: Callable[[Tensor], Tensor]) -> Tensor:
    """From zero. At half the gradient's length, the article's arrows end in their valleys."""
    return -torch.func.grad(loss)(torch.zeros(2)) / 2


def show_losses(
    training_loss: Callable[[Tensor], Tensor], test_loss: Callable[[Tensor], Tensor]
) -> None:
    """Each loss over the plane of two weights, and their mean, with the way downhill from zero."""
    plotting.use_style()
    losses = {
        "training loss": (training_loss, ON_TRAINING),
        "test loss": (test_loss, ON_TEST),
        "loss on all data": (lambda w: (training_loss(w) + test_loss(w)) / 2, ON_ALL),
    }
    ticks = torch.linspace(-1.25, 1.25, 61)
    grid = torch.cartesian_prod(ticks, ticks)
    axes = plotting.panels(3, size=(9, 3), sharey=True)
    for ax, (name, (loss, colour)) in zip(axes, losses.items(), strict=True):
        heights = torch.vmap(loss)(grid).reshape(len(ticks), -1).T
        levels = [0, 0.02, 0.1, 0.25, 0.5, 1, 2, 4, 8]
        greys = [f"{grey:.2f}" for grey in np.linspace(1, 0.55, len(levels) - 1)]
        shading = ax.contourf(ticks, ticks, heights, levels, colors=greys)
        draw_arrow(ax, downhill(loss), colour)
        ax.plot(0, 0, "o", color=colour)
        ax.set(title=name, xlabel="weight on the picture", aspect="equal")
        ax.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    draw_arrow(axes[1], downhill(training_loss), ON_TRAINING, width=1)
    axes[0].set_ylabel("weight on the frame")
    axes[0].figure.colorbar(shading, ax=list(axes), label="loss", format="%g", shrink=0.9)


def show_gaps(found: xr.Dataset) -> None:
    """The gap of a result of `gradient_bias` beside its floor: for the model, and each layer."""
    plotting.use_style()
    layers = [name.removeprefix("0.") for name in found.layer.values]  # Of the outer Sequential.
    names = ["whole model", *map(plotting.literal, layers)]
    places = np.arange(len(names))
    ax = plotting.panels(1, size=(7, 2.8))[0]
    ax.bar(places - 0.2, [found.gap, *found.layer_gap], 0.4, color=plots.GAP_COLOUR, label="gap")
    ax.bar(places + 0.2, [found.floor, *found.layer_floor], 0.4, color="0.5", label="noise floor")
    ax.set_xticks(places, names, rotation=90 if len(names) > 5 else 0)
    plots.gap_axis(ax).legend(loc="upper left", bbox_to_anchor=(1, 1))
