"""Figures of the average geometry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from numpy.typing import ArrayLike

from analysis import plotting


def plot_spectrum(
    eigenvalue: xr.DataArray, hue: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Eigenvalues as shares of the largest."""
    ax = plotting.curves(eigenvalue / eigenvalue.max("direction"), "direction", hue, ax=ax)
    ax.set(yscale="log", ylabel="eigenvalue / largest")
    return ax


def plot_direction(
    vector: ArrayLike, input_shape: Sequence[int], *, ax: Axes | None = None
) -> Axes:
    """One input direction as an image: red and blue around white, or RGB around grey."""
    ax = ax or plotting.panels(1)[0]
    picture = np.asarray(vector).reshape(input_shape)
    picture = picture / np.abs(picture).max()
    if picture.ndim == 3 and len(picture) == 3:
        ax.imshow((picture.transpose(1, 2, 0) + 1) / 2)
    else:
        picture = np.hstack(list(picture)) if picture.ndim == 3 else np.atleast_2d(picture)
        ax.imshow(picture, cmap="RdBu_r", vmin=-1, vmax=1)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(visible=True, color="0.8")
    return ax


def plot_directions(eigenvector: xr.DataArray, input_shape: Sequence[int], row: str) -> Any:
    """A grid of directions, a row for each label along `row`: the first few, then to the last."""
    last = eigenvector.sizes["direction"] - 1
    chosen = sorted({min(j, last) for j in (0, 1, 2, 3, last // 16, last // 4, last // 2, last)})
    size = (1.15 * len(chosen), 1.15 * eigenvector.sizes[row] + 0.3)
    axes = plotting.new_figure(size).subplots(eigenvector.sizes[row], len(chosen), squeeze=False)
    for (i, column), ax in np.ndenumerate(axes):
        plot_direction(eigenvector.isel({row: i, "direction": chosen[column]}), input_shape, ax=ax)
        ax.set_title(str(chosen[column]) if i == 0 else "")
        ax.set_ylabel(plotting.literal(eigenvector[row].values[i]) if column == 0 else "")
    axes[0, 0].figure.suptitle("direction", size="medium")
    return axes


def plot_matrices(matrices: Mapping[str, Any], *, axes: Any = None) -> Any:
    """Matrices over the inputs, such as G or Δ, each under its title and all on one scale."""
    axes = plotting.panels(len(matrices)) if axes is None else axes
    limit = max(float(np.abs(matrix).max()) for matrix in matrices.values())
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
        ax.set(title=title, xlabel="input", ylabel="input")
        ax.locator_params(integer=True)
    ax.figure.colorbar(image, ax=list(axes), label="entry")
    return axes


def plot_boundary(
    probability: xr.DataArray, radii: Sequence[float], *, ax: Axes | None = None
) -> Axes:
    """The predicted probability(u1, u2) of the outer class, its boundary, and the two circles."""
    ax = ax or plotting.panels(1)[0]
    grid = probability.u1, probability.u2, probability.transpose("u2", "u1")
    ax.pcolormesh(*grid, cmap="RdBu_r", vmin=-0.4, vmax=1.4, shading="gouraud")
    if probability.min() < 0.5 < probability.max():
        ax.contour(*grid, levels=[0.5], colors="black", linewidths=1.2)
    for radius, colour in zip(radii, ["#053061", "#67001f"], strict=True):
        ax.add_patch(Circle((0, 0), radius, fill=False, color=colour, linestyle="--"))
    ax.set(aspect="equal", xlabel="first axis", ylabel="second axis")
    return ax


def add_boundary_key(axes: Sequence[Axes]) -> None:
    """A colour bar beside these panels of `plot_boundary`."""
    bar = axes[0].figure.colorbar(axes[0].collections[0], ax=list(axes), shrink=0.7)
    bar.ax.set(ylim=(0, 1), ylabel="probability of the outer class")
