"""The pictures in the first half of the article, which use no parameter."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from torch import Tensor

from analysis import plotting
from analysis.geometry import plots
from analysis.notebook import shipped

# The network, its plane, and that plane in words.
KEY_RUNS = [
    ("cnn", "aligned", "two smooth patterns"),
    ("cnn", "hidden", "with a checkerboard"),
    ("mlp", "hidden", "with a checkerboard"),
]


def key_picture() -> None:
    """Three of the shipped run's donuts, with the pattern of each axis beside it."""
    plotting.use_style()
    result = shipped("geometry_bias")
    spectrum, donut = result["spectrum"].to_dataset(), result["donut"].to_dataset()
    directions, shape = spectrum.eigenvector.sel(model="cnn"), spectrum.input_shape
    axes = plotting.panels(len(KEY_RUNS), size=(9.5, 3.3), gridspec_kw={"wspace": 0.12})
    for ax, (model, plane, words) in zip(axes, KEY_RUNS, strict=True):
        run = donut.sel(model=model, plane=plane).isel(repeat=0, step=-1)
        plots.plot_boundary(run.probability, (2, 4), ax=ax)
        title = f"{model.upper()}, {words}:\n{run.accuracy.item():.0%} right"
        ax.set(title=title, xlabel="", ylabel="", xticks=[], yticks=[])
        upright = directions[1 if plane == "aligned" else -1]
        for pattern, corner in [(directions[0], (0.36, -0.31)), (upright, (-0.31, 0.36))]:
            inset, limit = ax.inset_axes((*corner, 0.28, 0.28)), abs(pattern).max()
            inset.imshow(pattern.values.reshape(shape)[0], cmap="gray", vmin=-limit, vmax=limit)
            inset.set_axis_off()


def show_rows(rows: Tensor, labels: Sequence[str]) -> None:
    """Each row of four numbers as an image of four pixels, under its label."""
    plotting.use_style()
    axes = plotting.panels(len(rows), size=(2.2 * len(rows), 0.95))
    for ax, row, label in zip(axes, rows, labels, strict=True):
        draw_numbers(ax, row[None].numpy(), float(rows.abs().max()))
        ax.set(title=label, xticks=[], yticks=[])


def show_matrix(matrix: Tensor) -> None:
    """A small G, relative to its largest entry."""
    plotting.use_style()
    ax = plotting.panels(1, size=(3, 2.8))[0]
    draw_numbers(ax, (matrix / matrix.max()).numpy(), 1)
    pixels = range(len(matrix))
    ax.set(
        title="G / its largest entry", xlabel="pixel", ylabel="pixel", xticks=pixels, yticks=pixels
    )


def draw_numbers(ax: Axes, numbers: np.ndarray, largest: float) -> None:
    # Half of the colour scale is pale enough to read black digits on.
    ax.imshow(numbers, cmap="RdBu_r", vmin=-2 * largest, vmax=2 * largest)
    for (row, column), number in np.ndenumerate(numbers):
        ax.text(column, row, f"{number:z.2f}", ha="center", va="center", size=9)
    ax.spines[:].set(visible=True, color="0.8")


def show_geometry(found: xr.Dataset) -> None:
    """The spectrum, and the first and last directions, of a result of `average_geometry`."""
    plotting.use_style()
    count = found.direction.size
    first, last = range(4), range(count - 4, count)
    figure = plotting.new_figure((9, 3))
    left, right = np.asarray(figure.subfigures(1, 2, width_ratios=[4, 5]))
    ax = plots.plot_spectrum(found.eigenvalue, ax=left.subplots())
    ax.set_title(f"Spread over about {found.participation_ratio.item():.0f} of {count} directions")
    for ax, j in zip(right.subplots(2, 4).flat, [*first, *last], strict=True):
        plots.plot_direction(found.eigenvector[j], found.input_shape, ax=ax)
        ax.set_title(f"direction {j}")
