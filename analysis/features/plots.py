"""Figures of the interaction tensor, and of agreement against accuracy."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting


def plot_ownership(tensor: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Which model holds which feature, for the features that several hold, commonest first."""
    ax = ax or plotting.panels(1)[0]
    held = tensor.in_model.transpose("model", "feature").values == 1
    owners = held.sum(0)
    shared = np.argsort(-owners, kind="stable")[: max(1, (owners > 1).sum())]
    ax.imshow(held[:, shared], cmap="Blues", vmin=0, vmax=1.2, aspect="auto", interpolation="none")
    ax.locator_params(integer=True)
    ax.set(xlabel="shared feature, by number of models", ylabel="model")
    ax.set_title(f"{(owners > 1).sum()} of {(owners > 0).sum()} features are shared")
    return ax


def plot_agreement(result: xr.Dataset, hue: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Agreement against accuracy. On the diagonal, unlabelled data gives the accuracy."""
    ax = ax or plotting.panels(1)[0]
    for colour, label, part in plotting.groups(result, hue):
        ax.scatter(part.accuracy, part.agreement, 20, color=colour, alpha=0.75, label=label)
    both = result[["accuracy", "agreement"]].to_dataarray()
    limits = (float(both.min()) - 0.02, float(both.max()) + 0.02)
    ax.axline((0, 0), slope=1, label="agreement = accuracy", **plotting.REFERENCE)
    ax.set(xlabel="accuracy", ylabel="agreement", xlim=limits, ylim=limits)
    ax.legend(loc="lower right")
    return ax
