"""The article's pictures that use no parameter."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from analysis import plotting
from analysis.notebook import shipped
from replications.guidance.alternatives import draw_alternatives
from replications.guidance.arms import THREE
from replications.guidance.figures import ARM_COLOURS

ARM_NAMES = {
    "none": "alone",
    "trained": "with a trained guide",
    "untrained": "with an untrained guide",
}


def key_picture() -> None:
    """How guidance works, and what it does for the shipped run's deep network."""
    plotting.use_style()
    left, right = plotting.panels(2, size=(8.5, 3.3), width_ratios=[1, 1.25])
    draw_method(left)
    accuracy = shipped("guidance", "full_repeats")["guides"].to_dataset().test_accuracy
    for arm in THREE:
        own = accuracy.sel(guide=arm)
        right.plot(own.step, own.mean("repeat"), ".-", color=ARM_COLOURS[arm], label=ARM_NAMES[arm])
    right.axhline(0.1, label="guessing", **plotting.REFERENCE)
    right.set(xlabel="training step", ylabel="test accuracy of the target", ylim=(0, 0.65))
    right.yaxis.set_major_formatter("{x:.0%}")
    right.legend(loc="upper left", ncols=2, columnspacing=1)


def show_alternatives() -> None:
    plotting.use_style()
    draw_alternatives(shipped("guidance")["alternatives"].to_dataset())


def draw_method(ax: Axes) -> None:
    guide, target = np.linspace(1, 4, 4), np.linspace(1, 4, 13)
    for x, heights, thickness, colour in [(0, guide, 0.4, "trained"), (2, target, 0.14, "none")]:
        ax.barh(heights, 0.9, thickness, left=x - 0.45, color=ARM_COLOURS[colour])
        ax.annotate("", (x, 0.75), (1, 0.25), arrowprops={"arrowstyle": "->"})
    for height in guide:
        ax.annotate("", (0.5, height), (1.5, height), arrowprops={"arrowstyle": "->", "ls": ":"})
    words = {
        "guide\n(frozen)": (0, 4.75),
        "target\n(in training)": (2, 4.75),
        "pulled to\nresemble": (1, 2.5),
        "the same pictures": (1, 0),
    }
    for text, place in words.items():
        ax.text(*place, text, ha="center", va="center")
    ax.set(xlim=(-0.7, 2.7), ylim=(-0.3, 5.2))
    ax.set_axis_off()


def show_layers(gram: Callable[[Tensor], Tensor] | None = None, /, **layers: Tensor) -> None:
    """Where each layer of two units puts the examples, or else its Gram matrix."""
    plotting.use_style()
    axes = plotting.panels(len(layers), size=(2.6 * len(layers), 2.6))
    for ax, (name, layer) in zip(axes, layers.items(), strict=True):
        if gram:
            draw_gram(ax, gram(layer.detach()))
        else:
            draw_examples(ax, layer.detach())
        ax.set_title(name)


def draw_examples(ax: Axes, layer: Tensor) -> None:
    ax.scatter(layer[:, 0], layer[:, 1], s=170, c=np.repeat(plotting.COLOURS[:3], 2))
    for letter, (first, second) in zip("ABCDEF", layer.tolist(), strict=True):
        ax.text(first, second, letter, ha="center", va="center", color="white", weight="bold")
    ax.set(xlabel="first unit", ylabel="second unit", xlim=(-4, 4), ylim=(-4, 4), aspect="equal")


def draw_gram(ax: Axes, gram: Tensor) -> None:
    largest = gram.abs().max().item()
    ax.imshow(gram, "RdBu_r", vmin=-largest, vmax=largest)
    ax.set_xticks(range(6), list("ABCDEF"))
    ax.set_yticks(range(6), list("ABCDEF"))


def show_accuracies(**accuracies: float) -> None:
    plotting.use_style()
    ax = plotting.panels(1, size=(5.5, 1.7))[0]
    colours = [ARM_COLOURS["none"], *plotting.COLOURS]
    bars = ax.barh([*accuracies], [*accuracies.values()], 0.6, color=colours[: len(accuracies)])
    ax.bar_label(bars, fmt="{:.0%}", padding=3)
    ax.set(xlabel="test accuracy", xlim=(0, 1))
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.invert_yaxis()
