"""The playground: the paper's model of feature learning, at its own sizes to begin with."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from analysis import features, plotting

SLIDERS: dict[str, Any] = {
    "dominant_share": (np.arange(21) / 20, 0.7),
    "rare_features": ([20, 40, 60, 90, 120, 180, 270, 400, 600, 1000], 180),
    "guess_alike": (np.arange(10, 21) / 20, 0.9),
    "dominant_learned": (range(1, 16), 7),
    "rare_learned": (range(21), 3),
}
TOLERATED_GAP = 0.05


def expectations(
    dominant_share: float,
    rare_features: int,
    guess_alike: float,
    dominant_learned: int,
    rare_learned: int,
) -> xr.Dataset:
    """On rare examples alone, on the mixture, and on dominant examples alone."""
    shares = xr.DataArray([0, dominant_share, 1], {"examples": ["rare", "all", "dominant"]})
    return features.feature_model(
        p_d=shares,
        t_d=20,
        t_r=rare_features,
        n_d=5,
        n_r=10,
        c_d=dominant_learned,
        c_r=rare_learned,
        zeta=guess_alike,
    )


def draw_mixture(figure: Figure, **sliders: Any) -> None:
    expected, share = expectations(**sliders), sliders["dominant_share"]
    left, right = figure.subplots(1, 2)
    for name, offset in [("accuracy", -0.19), ("agreement", 0.19)]:
        bars = left.bar(np.arange(3) + offset, expected[name].values, 0.38)
        bars[0].set_label(name)
        left.bar_label(bars, fmt="{:.0%}", size=9)
    left.set_xticks(range(3), ["rare\nexamples", "all\nexamples", "dominant\nexamples"])
    left.set(ylim=(0, 1.1), yticks=[])
    left.spines["left"].set_visible(False)

    on_rare, on_all, on_dominant = expected.gap.values
    right.axhspan(-TOLERATED_GAP, TOLERATED_GAP, label="counts as equal", **plotting.MARGIN)
    right.axhline(0, **plotting.REFERENCE)
    right.plot([0, 1], [on_rare, on_dominant], color="0.5")
    right.plot(share, on_all, "o", color="black", ms=8)
    right.set(xlabel="share of dominant examples", ylabel="gap: agreement − accuracy")
    right.set(xticks=[0, 0.5, 1], yticks=[-0.2, 0, 0.2, 0.4], ylim=(-0.2, 0.5))
    right.set_title(f"The gap is {on_all:+.3f}")
