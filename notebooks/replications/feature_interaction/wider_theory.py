"""Our extensions of the combinatorial model, and a check of all its formulas by simulation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from analysis import features, plotting
from analysis.features import plots
from analysis.notebook import Setting, claims, kinds, widgets
from analysis.notebook.claims import Claim
from analysis.runtime import derive_seed
from replications.feature_interaction.base import study
from replications.feature_interaction.gaps import with_margin
from replications.feature_interaction.theory import MEANINGS, USUAL, draw_gap_along, stays_equal

study.parameter("draws", 100000, "For each case in simulation.", kinds.whole(2))


PER_CLASS = USUAL | {"capacity": None, "c_d": 7, "c_r": 3}


def rising_zeta(shared: int) -> float:
    return min(1, 0.5 + shared / 10)


CASES: dict[str, dict[str, Any]] = {
    "usual": {},
    "10 classes": {"classes": 10},
    "shift": {"shift": 0.25},
    "rising ζ": {"zeta": rising_zeta},
}


@study.experiment(cost=lambda p: [1])
def extensions(p: Setting) -> xr.Dataset:
    """What does the model predict with more classes, or when the test data changes?

    The paper's model has two classes, and these extensions are ours. Each class keeps the usual
    features and capacity. Under a shift, a share of the examples holds only features that no model
    has, or rare examples become commoner than the models were built for.
    """
    sweeps = {"classes": np.arange(2, 21), "shift": np.arange(21) / 20, "p_d": np.arange(21) / 20}
    result = xr.Dataset()
    for name, values in sweeps.items():
        found = features.feature_model(**PER_CLASS | {name: values}, zeta=p.zeta)
        result[f"gap_by_{name}"] = found.gap
    return result


@extensions.claims
def extensions_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "In the closed form, agreement stays close to accuracy with more classes"
    yield stays_equal(p, statement, result.gap_by_classes, "for 2 to 20 classes")
    for cause, gap, control in [
        ("unseen features", result.gap_by_shift.sel(shift=0.25), "a quarter unseen"),
        ("more rare examples", result.gap_by_p_d.sel(p_d=0.3), "30% dominant"),
    ]:
        statement = f"In the closed form, {cause} at test time open the gap"
        yield claims.computed(statement, gap, f"gap at {control}", above=p.margin)


@extensions.figure
def extensions_figure(result: xr.Dataset, p: Setting) -> None:
    """The closed form's gap with more classes, and under each of the two shifts."""
    labels = {
        "classes": "classes",
        "shift": "share of unseen examples",
        "p_d": "share of dominant examples in the test",
    }
    for ax, (name, label) in zip(plotting.panels(3), labels.items(), strict=True):
        draw_gap_along(name, result[f"gap_by_{name}"], label, p.margin, ax)


@study.experiment(cost=lambda p: [1])
def zipf(p: Setting) -> xr.Dataset:
    """Does the equality survive when features have a whole spectrum of frequencies?

    The paper's model has only dominant and rare features, and this extension is ours. Feature j of
    200 has a probability proportional to j to the power of minus an exponent, both in the examples,
    which hold 5 on average, and in the models, which hold 10.
    """
    return features.zipf_model(t=200, n=5, c=10, exponent=np.arange(31) / 20, zeta=p.zeta)


@zipf.claims
def zipf_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "On a Zipf spectrum of features, agreement stays close to accuracy"
    yield stays_equal(p, statement, result.gap, "for exponents to 1.5")


@zipf.figure
def zipf_figure(result: xr.Dataset, p: Setting) -> None:
    """Accuracy, agreement and the gap between them, as the spectrum grows steeper."""
    left, right = plotting.panels(2)
    both = result[["accuracy", "agreement"]].to_dataarray("expected", "probability")
    plotting.curves(both, "exponent", "expected", ax=left)
    with_margin(plotting.curves(result.gap, "exponent", ax=right, color="black"), p.margin)


@study.experiment(case=[*CASES, "Zipf"], cost=lambda p: [p.draws / 15_000])
def simulation(p: Setting, seed: int, case: str) -> xr.Dataset:
    """Do the formulas match a simulation?

    The simulator draws an example and two models, lets them answer, and counts. It checks the
    paper's formulas and each of our extensions.
    """
    drawing = {"draws": p.draws, "seed": derive_seed(seed, case)}
    if case == "Zipf":
        alpha, beta = (features.zipf_spectrum(200, total, 0.5) for total in (5, 10))
        exact = features.spectrum_model(alpha=alpha, beta=beta, zeta=p.zeta)
        counted = features.simulate_spectrum_model(alpha=alpha, beta=beta, zeta=p.zeta, **drawing)
    else:
        given: dict[str, Any] = PER_CLASS | {"zeta": p.zeta} | CASES[case]
        exact = features.feature_model(**given)
        counted = features.simulate_feature_model(**given, **drawing)
    deviations = {name: (counted[name] - exact[name]) / counted[f"{name}_error"] for name in exact}
    return counted.assign(deviation=xr.Dataset(deviations).to_dataarray("quantity"))


@simulation.claims
def simulation_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "The closed forms match the simulation"
    control = "largest deviation in standard errors"
    yield claims.exact(statement, result.deviation, 0, control, tolerance=4)


@simulation.figure
def simulation_figure(result: xr.Dataset, p: Setting) -> None:
    """How far each simulated quantity lies from its formula."""
    ax = plotting.dots(result.deviation, "case", "quantity")
    ax.axhline(0, label="the formula", **plotting.REFERENCE)
    ax.set_ylabel("simulated − exact,\nin standard errors")


@study.view
def assumptions(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """The closed form as a class gets more rare features. The capacity is for each class."""
    tolerance = p.margin

    def draw(figure: Figure, capacity: int, classes: int, **others: float) -> None:
        sizes = {"capacity": capacity * classes, "classes": classes, "t_r": np.arange(60, 1001, 10)}
        result = features.feature_model(**USUAL | sizes | others)
        left, right = plotting.panels(2, figure)
        plots.plot_agreement(result, ax=left)
        draw_gap_along("t_r", result.gap, MEANINGS["t_r"], tolerance, right)

    yield widgets.Explorer(
        draw,
        live=True,
        p_d=(np.arange(1, 10) / 10, 0.7),
        n_d=(range(1, 21), 5),
        n_r=(range(1, 61), 10),
        capacity=(range(1, 21), 10),
        classes=range(2, 11),
        shift=np.arange(11) / 10,
        zeta=(sorted({*np.arange(50, 101, 2) / 100, p.zeta}), p.zeta),
    )
