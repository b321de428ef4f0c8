"""The paper's combinatorial model of feature learning, in closed form.

Each of two classes owns t_d dominant and t_r rare features. An example holds n_d dominant ones with
probability p_d, and otherwise n_r rare ones. A model learns a few of each kind at random. It is
right if it knows any feature of the example, and otherwise guesses. Two guessing models that share
a feature agree with probability ζ. With m the chance of a miss and z the agreement after two
misses, the paper's two propositions give gap = Σ p m (z m − 1/2), over the two kinds of example.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import features, plotting
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from replications.feature_interaction.base import study
from replications.feature_interaction.gaps import with_margin

study.parameter(
    "zeta",
    0.9,
    "In the closed form, how often two guessing models with a shared feature agree.",
    kinds.real(0.5, 1, closed=True),
)


USUAL: dict[str, Any] = {"p_d": 0.7, "capacity": 20, "t_d": 20, "t_r": 180, "n_d": 5, "n_r": 10}
MEANINGS = {
    "t_r": "rare features per class, $t_r$",
    "t_d": "dominant features per class, $t_d$",
    "p_d": "share of dominant examples, $p_d$",
    "n_r": "features in a rare example, $n_r$",
    "n_d": "features in a dominant example, $n_d$",
    "capacity": "features in a model, capacity",
}


def stays_equal(p: Setting, statement: str, gap: xr.DataArray, control: str) -> Claim:
    claim = claims.exact(statement, gap, 0, f"gap against 0, {control}", tolerance=p.margin)
    return replace(claim, origin="ours")  # It is exact, but no identity.


def breaks(p: Setting, statement: str, gap: xr.DataArray, control: str) -> Claim:
    return claims.computed(statement, abs(gap).max(), f"largest |gap|, {control}", above=p.margin)


def draw_gap_along(name: str, gap: xr.DataArray, label: str, margin: float, ax: Axes) -> None:
    plotting.curves(gap, name, "change" if "change" in gap.dims else None, ax=ax)
    with_margin(ax, margin).set_xlabel(label)
    ax.locator_params("x", steps=[1, 2, 5, 10])


@study.experiment(change=["alone", "coupled"], cost=lambda p: [1])
def closed_form(p: Setting, change: str) -> xr.Dataset:
    """In the paper's model of feature learning, when does agreement equal accuracy?

    Each of two classes owns `t_d` dominant and `t_r` rare features. An example holds `n_d` dominant
    ones with probability `p_d`, and otherwise `n_r` rare ones. A model learns `capacity` features
    at random. It is right if it knows any feature of the example, and otherwise guesses. Two
    guessing models that share a feature agree with probability `zeta`.

    Easy examples pull the gap down and hard ones push it up, so equality is a cancellation. Each
    size changes alone, or coupled as in the paper: the dominant size is then a fifth of the rare
    one, rounded down. The ranges are ours.
    """

    def along(name: str, partner: str, values: np.ndarray) -> xr.Dataset:
        varied = {name: xr.DataArray(values, {name: values})}
        if change == "coupled":
            varied[partner] = varied[name] // 5
        return features.feature_model(**USUAL | varied, zeta=p.zeta)

    by_n_r = along("n_r", "n_d", np.arange(5, 61))
    return along("t_r", "t_d", np.arange(90, 541, 10)).assign(gap_by_n_r=by_n_r.gap)


@closed_form.finish
def closed_form_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    sweeps = {
        "p_d": np.arange(21) / 20,
        "capacity": np.arange(2, 57, 2),  # All that it can be.
        "t_d": np.arange(10, 61),
        "n_d": np.arange(1, 16),
    }
    for name, values in sweeps.items():
        result[f"gap_by_{name}"] = features.feature_model(**USUAL | {name: values}, zeta=p.zeta).gap
    return result


@closed_form.claims
def closed_form_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    alone, coupled = pair(result, change=["alone", "coupled"])
    for claim, change, gap, name in [
        (breaks, "t_r alone", alone.gap, "t_r"),
        (stays_equal, "t_r and t_d in step", coupled.gap, "t_r"),
        (breaks, "n_r alone", alone.gap_by_n_r, "n_r"),
        (stays_equal, "n_r and n_d in step", coupled.gap_by_n_r, "n_r"),
        (breaks, "t_d alone", result.gap_by_t_d, "t_d"),
        (breaks, "n_d alone", result.gap_by_n_d, "n_d"),
    ]:
        outcome = "parts agreement from" if claim is breaks else "keeps agreement close to"
        statement = f"In the closed form, changing {change} {outcome} accuracy"
        span = f"{name} from {gap[name].values[0]:g} to {gap[name].values[-1]:g}"
        yield claim(p, statement, gap, span).paper("§5.2, Fig. 4")
    for name in ("p_d", "capacity"):
        statement = f"In the closed form, agreement is close to accuracy for most values of {name}"
        share = (abs(result[f"gap_by_{name}"]) <= p.margin).mean()
        mostly = claims.computed(statement, share, "share of them within the margin", above=0.5)
        yield mostly.paper("§5.2, Fig. 4", "for a large portion of the values")


@closed_form.figure
def closed_form_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The gap as each of the model's six sizes changes, while the others keep the paper's
    values."""
    shown = [name for name in MEANINGS if name in result.dims]
    axes = plotting.panels(len(shown), across=3, size=(10, 5.4), sharey=True)
    for ax, name in zip(axes, shown, strict=True):
        draw_gap_along(name, result.get(f"gap_by_{name}", result.gap), MEANINGS[name], p.margin, ax)
        ax.set_ylabel("gap" if ax.get_subplotspec().is_first_col() else "")
    alone, coupled = abs(result.gap_by_n_r).sel(n_r=slice(10, None)).max("n_r").values
    yield f"From n_r = 10 on, the largest |gap| is {alone:.3f} alone and {coupled:.3f} coupled."
    low, high = features.feature_model(**USUAL, zeta=[0.5, 1]).gap.values  # It is linear in ζ.
    closing = 0.5 + 0.5 * low / (low - high)
    yield f"At the paper's sizes, the gap is 0 if guesses agree {closing:.0%} of the time."
