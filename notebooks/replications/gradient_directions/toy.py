"""The playground of two gradients, and a ready task for the reader's own model."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from torch import Tensor

from analysis import data, gradients
from analysis.data import Split
from analysis.gradients.plots import GAP_COLOUR
from replications.gradient_directions.pictures import ON_ALL, ON_TEST, ON_TRAINING, draw_arrow
from replications.gradient_directions.tasks import framed

TRAINING_GRADIENT = np.array([1.0, 0.0])


def turned(angle: ArrayLike, length: float) -> np.ndarray:
    """A gradient at this many degrees from the training gradient, or one for each angle."""
    radians = np.radians(angle)
    return length * np.stack([np.cos(radians), np.sin(radians)], axis=-1)


def draw_gradients(figure: Figure, angle: int, test_length: float, test_share: float) -> None:
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.1])
    a, b = TRAINING_GRADIENT, turned(angle, test_length)
    left.plot(*np.stack([a, b]).T, ":", color="0.5")
    for tip, colour, width, label in [
        (a, ON_TRAINING, 4, "a, on training data"),
        (b, ON_TEST, 3, "b, on test data"),
        (a + test_share * (b - a), ON_ALL, 1.5, "c, on all data"),
    ]:
        draw_arrow(left, tip, colour, width)
        left.plot([], [], color=colour, linewidth=width, label=label)
    reach = 1.1 * max(1, test_length)
    left.set(xlim=(-reach, reach), ylim=(-0.3 * reach, 1.1 * reach), aspect="equal")
    left.set_axis_off()

    angles = np.arange(0, 180, 0.5)
    swept = gradients.from_vectors(a, turned(angles, test_length), test_share)
    right.axhline(0, color="0.8", linewidth=1)
    right.plot(angles, swept["uddr_all"], color=ON_ALL)
    right.plot(angles, swept["uddr_train"], color=ON_TRAINING)
    right.set(xticks=[0, 45, 90, 135, 180], ylim=(-1.2 * reach, 4.5 * reach))
    right.set(xlabel="angle from a to b, in degrees", ylabel="efficiency")

    now = gradients.from_vectors(a, b, test_share)
    gap = now["gap"].round(4)
    ends = np.round([now["uddr_train"], now["uddr_all"]], 4) + 0  # Adding 0 turns −0 into 0.
    heights = ends.clip(max=10 * reach)  # An infinite efficiency leaves the panel.
    right.plot([angle, angle], heights, "o-", color=GAP_COLOUR, lw=3, label="gap")
    right.set_title(f"{ends[0]:.3g} along a and {ends[1]:.3g} along c, so the gap is {gap:.3g}")


def framed_clothes() -> tuple[Iterator[tuple[Tensor, Tensor]], Split, Split, Split]:
    """Training batches, and held-out samples of the seen, the unseen and again the seen ones."""
    clothes = framed(data.load("fashion-mnist-14"))
    seen = gradients.seen_pairs("diagonal", 5)
    return clothes.train.stream(seen, 64, seed=0), *clothes.held_out.probes(seen, 60, seed=0)
