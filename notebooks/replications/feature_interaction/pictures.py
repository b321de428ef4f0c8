"""The pictures in the first half of the article, which use no parameter."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch import Tensor

from analysis import plotting
from analysis.features import plots
from analysis.notebook import shipped

RIGHT_AND_WRONG = {"right": "#CFE6F5", "wrong": "#F3BE94"}


def shipped_ensembles() -> dict[str, np.ndarray]:
    """For each kind of ensemble, a row of accuracies and one of agreements, over the repeats."""
    result = shipped("feature_interaction")

    def means(experiment: str) -> xr.DataArray:
        both = result[experiment].to_dataset()[["accuracy", "agreement"]]
        return both.mean("repeat").to_dataarray()

    own_sets = [means(name) for name in ("merging", "repartition", "rare_codes", "label_noise")]
    own_sets.append(means("agreement").drop_sel(training_sets="shared"))
    return {
        "different training sets": np.hstack(own_sets),
        "the same training set": means("agreement").sel(training_sets=["shared"]).values,
        "altered test pictures": means("shift").drop_sel(inputs="none").values,
    }


def key_picture() -> None:
    """Agreement against accuracy in the shipped run, and which of its models hold which feature."""
    plotting.use_style()
    left, right = plotting.panels(2, size=(9, 3.9), width_ratios=[1, 1.1])
    left.axline((0, 0), slope=1, label="agreement = accuracy", **plotting.REFERENCE)
    for marker, (label, both) in zip("os^", shipped_ensembles().items(), strict=True):
        left.scatter(*both, s=26, marker=marker, alpha=0.8, label=label)
    left.set(xlim=(0, 1), ylim=(0, 1), title="Agreement tracks accuracy, with exceptions")
    left.set(xlabel="accuracy: how often a model is right", ylabel="how often two models agree")
    left.legend(loc="lower right", handletextpad=0.3, borderaxespad=0)
    plots.plot_ownership(shipped("feature_interaction")["interaction"].to_dataset(), ax=right)


def show_votes(votes: Tensor, truth: Tensor) -> None:
    """Each model's answer on each example, coloured by whether it is right."""
    plotting.use_style()
    ax = plotting.panels(1, size=(6, 1.9))[0]
    ax.pcolormesh(votes != truth, cmap=ListedColormap([*RIGHT_AND_WRONG.values()]), ec="white")
    for (row, column), vote in np.ndenumerate(votes.numpy()):
        ax.text(column + 0.5, row + 0.5, str(vote), ha="center", va="center")
    ax.set_xticks(np.arange(len(truth)) + 0.5, map(str, truth.tolist()))
    ax.set_yticks(np.arange(len(votes)) + 0.5, [f"model {i}" for i in range(len(votes))])
    ax.set(xlabel="true class of each example", ylim=(len(votes), 0))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    key = [Patch(color=colour, label=word) for word, colour in RIGHT_AND_WRONG.items()]
    ax.legend(handles=key, loc="center left", bbox_to_anchor=(1, 0.5))


def show_responses(tables: Sequence[Tensor], row: str) -> None:
    """A table (row, example) for each model. Signs are arbitrary, so only sizes are drawn."""
    plotting.use_style()
    axes = plotting.panels(len(tables), size=(8.5, 1 + 0.2 * len(tables[0])), sharey=True)
    largest = max(table.abs().max().item() for table in tables)
    for i, (ax, table) in enumerate(zip(axes, tables, strict=True)):
        rows, columns = np.arange(table.shape[0]), np.arange(table.shape[1])
        cells = ax.pcolormesh(columns, rows, table.abs(), cmap="Blues", clim=(0, largest), ec="w")
        ax.set(title=f"model {i}", xlabel="example", xticks=columns[::2], yticks=rows)
    axes[0].set_ylabel(row)
    axes[0].invert_yaxis()
    key = axes[0].figure.colorbar(cells, ax=axes, aspect=2 * len(tables[0]), pad=0.02)
    key.set_ticks([0, largest], labels=["silent", "strong"])


def show_chances(sizes: Sequence[int], chances: Tensor) -> None:
    """chances(size, 2) holds the accuracy and the agreement on examples of each size."""
    plotting.use_style()
    ax = plotting.panels(1, size=(5, 2.8))[0]
    ax.plot(sizes, chances, "o-", label=["accuracy", "agreement"])
    ax.set(xlabel="features that the example holds", ylabel="probability", xticks=sizes)
    ax.legend()


def show_ensemble(tensor: xr.Dataset) -> None:
    """For a result of `tensor_of_models`."""
    plotting.use_style()
    left, right = plotting.panels(2, size=(8.5, 2.8), width_ratios=[1, 2])
    plots.plot_estimates(tensor, ax=left)
    plots.plot_ownership(tensor, ax=right)
