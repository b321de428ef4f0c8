"""Figures of the interaction tensor, and of agreement against accuracy."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from analysis import plotting


def plot_ownership(tensor: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Which model holds which feature, for the features that several hold, commonest first."""
    ax = ax or plotting.panels(1)[0]
    held = tensor.in_model.transpose("model", "feature").values == 1
    owners = held.sum(0)
    shared = np.argsort(-owners, kind="stable")[: max(1, (owners > 1).sum())]
    colours = ListedColormap(["0.94", "0.2"])
    cells = ax.imshow(held[:, shared], colours, vmin=0, vmax=1, aspect="auto", interpolation="none")
    key = ax.figure.colorbar(cells, ax=ax, shrink=0.25, aspect=3, pad=0.02)
    key.set_ticks([0.25, 0.75], labels=["lacks it", "holds it"])
    ax.locator_params(integer=True)
    ax.set(xlabel="feature, most widely shared first", ylabel="model")
    ax.set_title(f"{(owners > 1).sum()} of {(owners > 0).sum()} features are shared")
    return ax


def plot_agreement(result: xr.Dataset, hue: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Agreement against accuracy. On the diagonal, unlabelled data gives the accuracy."""
    ax = ax or plotting.panels(1)[0]
    for colour, label, part in plotting.groups(result, hue):
        ax.scatter(part.accuracy, part.agreement, 20, color=colour, alpha=0.75, label=label)
    both = result[["accuracy", "agreement"]].to_dataarray()
    limits = (float(both.min()) - 0.02, float(both.max()) + 0.02)
    ax.axline((0, 0), slope=1, label="equal", **plotting.REFERENCE)
    ax.set(xlabel="accuracy", ylabel="agreement", xlim=limits, ylim=limits)
    ax.legend(title=hue and hue.replace("_", " "), title_fontsize=9, frameon=True)
    return ax


def plot_arms(values: xr.DataArray, x: str, *, ax: Axes | None = None) -> Axes:
    """A dot for each repeat and a bar at their mean, in the colours that `x` has as a hue."""
    colours = [colour for colour, *_ in plotting.groups(values, x)]
    return plotting.dots(values, x, ax=ax, colours=colours)


def plot_estimates(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """One ensemble's agreement and, if it had labels, its accuracy, with their 95% intervals."""
    ax = ax or plotting.panels(1)[0]
    names = [name for name in ("accuracy", "agreement") if name in result]
    values, lows, highs = ([result[n + end].item() for n in names] for end in ("", "_low", "_high"))
    ax.vlines(names, lows, highs)
    ax.scatter(names, values)
    ax.set(xlim=(-0.5, len(names) - 0.5), ylabel="estimate and 95% interval")
    return ax


def plot_frequency(tensor: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The share of examples that hold each feature, commonest first, by how many models do."""
    ax = ax or plotting.panels(1)[0]
    order = np.argsort(-tensor.frequency.values, kind="stable")
    shares = tensor.frequency.values[order] / tensor.sizes["example"]
    owners = tensor.n_models.values[order]
    dots = ax.scatter(range(len(order)), shares, 9, owners, vmin=1, vmax=tensor.sizes["model"])
    ax.set(xlabel="feature, by frequency", ylabel="share of examples that hold it")
    ax.figure.colorbar(dots, ax=ax, label="models that hold it", ticks=MaxNLocator(5, integer=True))
    return ax


def plot_images(images: xr.DataArray, *, ax: Axes | None = None) -> Axes:
    """images(any, place, channel, height, width) as a mosaic, with a row for each `any`."""
    ax = ax or plotting.panels(1)[0]
    values = images.transpose(..., "place", "height", "width", "channel")
    pixels = values.values
    if values.sizes["channel"] != 3:
        pixels = pixels.mean(-1, keepdims=True)
    pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    framed = np.pad(pixels, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=1)
    n_rows, _, height = framed.shape[:3]
    mosaic = np.vstack([np.hstack(list(row)) for row in framed])
    ax.imshow(mosaic, cmap="gray", vmin=0, vmax=1, aspect="equal" if height > 2 else "auto")
    labels = values[values.dims[0]].values
    ax.set_yticks(height * (np.arange(n_rows) + 0.5) - 1, labels, parse_math=False)
    ax.set_ylabel(str(values.dims[0]))
    ax.tick_params(length=0, labelbottom=False)
    ax.spines[:].set_visible(False)
    return ax
