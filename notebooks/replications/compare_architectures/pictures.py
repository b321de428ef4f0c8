"""The pictures in the first half of the article, which use no parameter."""

import numpy as np
from torch import Tensor

from analysis import plotting
from replications.compare_architectures.toy import (
    ARCHITECTURES,
    TASKS,
    draw_examples,
    fit,
    pictures_of,
)

NOISE, EXAMPLES = 0.4, 100


def toy_scores(task: str, seed: int = 0) -> dict[str, float]:
    runs = {name: fit(name, task, NOISE, EXAMPLES, seed) for name in ARCHITECTURES}
    return {name: run.test_accuracy[-1] for name, run in runs.items()}


def key_picture() -> None:
    """Each toy task, and under it the test accuracy of each architecture."""
    plotting.use_style()
    axes = plotting.new_figure((8.5, 3.5)).subplots(2, 3, sharey="row", height_ratios=[1, 1.1])
    for task, (above, below) in zip(TASKS, axes.T, strict=True):
        draw_examples(above, pictures_of(task, 0)[0], rows=1)
        above.set_title(task, weight="bold")
        found = toy_scores(task)
        bars = below.barh([*found], [*found.values()], color=plotting.COLOURS[:3])
        below.bar_label(bars, fmt="{:.0%}", padding=3)
        below.axvline(0.5, **plotting.REFERENCE, ymax=1, zorder=0)
        below.set(xlim=(0, 1.18), ylim=(2.5, -0.5), xlabel="test accuracy")
        below.set_xticks([0, 0.5, 1], ["0", "guessing", "100%"])


def show_patterns(**patterns: Tensor) -> None:
    """Each on its own scale, with positive pixels in red and negative ones in blue."""
    plotting.use_style()
    axes = plotting.panels(len(patterns), size=(1.9 * len(patterns), 2.1))
    for ax, (name, pattern) in zip(axes, patterns.items(), strict=True):
        largest = pattern.abs().max()
        ax.imshow(pattern, "RdBu_r", vmin=-largest, vmax=largest)
        ax.set(title=plotting.words(name), xticks=[], yticks=[])
        ax.spines[:].set_visible(True)


def show_leads(leads: list[float], low: float, high: float) -> None:
    plotting.use_style()
    ax = plotting.panels(1, size=(6, 1.6))[0]
    ax.plot(leads, np.zeros_like(leads), "o", alpha=0.7)
    ax.plot([low, np.mean(leads), high], [1, 1, 1], "|-", color="black", markersize=10)
    ax.axvline(0, **plotting.REFERENCE)
    ax.set_yticks([0, 1], ["each repeat", "mean and interval"])
    ax.set(xlabel="lead in test accuracy", ylim=(1.6, -0.6))
