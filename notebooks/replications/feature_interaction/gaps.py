"""How the gap between agreement and accuracy is measured, judged and drawn.

The paper's Table 1 counts a gap of 0.05 as equality and one of 0.07 as broken, hence `margin`.
"""

from collections.abc import Hashable, Sequence

import pandas as pd
import torch
import xarray as xr
from matplotlib.axes import Axes
from torch import nn

from analysis import features, plotting, training
from analysis.data import Split
from analysis.features import plots
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim, pair
from replications.feature_interaction.base import BAR, if_fitted

# The paper's accuracy, agreement and printed gap on CIFAR-10.
TABLE_1: dict[str, dict[Hashable, tuple[float, float, float]]] = {
    "classes": {
        2: (0.8, 0.85, 0.05),
        3: (0.84, 0.88, 0.04),
        5: (0.78, 0.83, 0.04),
        10: (0.81, 0.85, 0.05),
    },
    "fifth": {
        "1": (0.62, 0.7, 0.08),
        "2": (0.6, 0.67, 0.07),
        "3": (0.59, 0.69, 0.1),
        "4": (0.66, 0.71, 0.05),
        "5": (0.7, 0.75, 0.05),
    },
}


def votes_of(networks: list[nn.Module], fit: float, test: Split) -> xr.Dataset:
    logits = torch.stack([training.predict(network, test) for network in networks])
    found = features.agreement(logits.argmax(2), test.y)
    # Networks of NaN all name class 0, which is no agreement.
    return found.where(not logits.isnan().any()).assign(train_accuracy=fit)


def equal(p: Setting, statement: str, arm: xr.Dataset, prefix: str = "") -> Claim:
    control = "agreement against accuracy"
    claim = claims.within(statement, arm.agreement, arm.accuracy, control, margin=p.margin)
    return if_fitted(p, claim, arm, prefix)


def wider(
    p: Setting,
    statement: str,
    values: xr.Dataset,
    measure: str = "gap",
    prefix: str = "",
    **labels: Sequence[str | float],
) -> Claim:
    """`labels` names an arm and its control, as for `pair`."""
    ((arm, control),) = labels.values()
    compared = f"{measure.replace('_', ' ')}, {arm} against {control}"
    claim = claims.greater(statement, *pair(values[measure], **labels), compared)
    return if_fitted(p, claim, values.sel(labels), prefix)


def in_table_1(claim: Claim, classes: int) -> Claim:
    if classes not in TABLE_1["classes"]:
        return claim
    accuracy, agreeing, gap = TABLE_1["classes"][classes]
    published = f"accuracy {accuracy:.2f}, agreement {agreeing:.2f}, gap {gap:.2f}"
    return claim.paper("Table 1", published, effect=gap)


def beside_table_1(result: xr.Dataset, dimension: str) -> pd.DataFrame:
    names = ["accuracy", "agreement", "gap"]
    table = result[names].mean("repeat").to_pandas().round(3)
    for i, name in enumerate(names):
        published = {label: row[i] for label, row in TABLE_1[dimension].items()}
        table[f"paper's {name}"] = table.index.map(published)
    return table.astype(object).where(table.notna(), "")


def with_margin(ax: Axes, margin: float) -> Axes:
    ax.axhspan(-margin, margin, label=f"margin, ±{margin:g}", **plotting.MARGIN)
    ax.set_ylabel("gap: agreement − accuracy")
    return ax


def draw_gaps(
    p: Setting,
    result: xr.Dataset,
    dimension: str,
    label: str = "",
    beside: Sequence[str] = ("train_accuracy",),
) -> list[Axes]:
    """Agreement against accuracy, and then a panel for the gap and for each measure `beside` it."""
    first, *others = plotting.panels(2 + len(beside), size=(11, 3.6))
    plots.plot_agreement(result, dimension, ax=first)
    for ax, name in zip(others, ["gap", *beside], strict=True):
        plots.plot_arms(result[name], dimension, ax=ax)
        ax.set_xlabel(label or plotting.words(dimension))
        if name == "gap":
            with_margin(ax, p.margin)
        if name == "train_accuracy":
            ax.axhline(1 - p.margin, label="least for a fit", **BAR)
            ax.set_ylabel("accuracy on own training set")
    return others
