"""The main tasks, with directions from the G that the paper's text defines."""

from collections.abc import Iterable

import xarray as xr

from analysis import plotting
from analysis.notebook import Setting
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import directions_of, last_index, study
from replications.geometry_bias.comparisons import does_worse
from replications.geometry_bias.donuts import donut_run
from replications.geometry_bias.one_direction import along_direction
from replications.geometry_bias.random_data import memorising, random_labels
from replications.geometry_bias.runs import accuracy, cost_of_runs, trained


@study.experiment(
    task=["donut", "memorising", "linear rule"],
    signal=["seen", "hidden"],
    cost=lambda p: [*cost_of_runs(p, 4), *cost_of_runs(memorising(p), 2)],
)
def unit_probes(p: Setting, seed: int, task: str, signal: str) -> dict[str, float]:
    """Do the main results hold with the large probes of the paper's text?

    The probes are the random inputs at which G is measured. The authors' code mostly gives them a
    standard deviation σ of 0.001, and the paper's text gives them 1, which makes G flatter. Here
    the directions come from G at σ = 1. We repeat the donut, the random labels and the linear task,
    each with its signal seen and hidden.
    """
    p, is_seen = p.but(sigma=1.0), signal == "seen"
    if task == "donut":
        history = donut_run(p, p.model, directions_of(p, seed)[[0, 1 if is_seen else -1]], seed)[1]
        return {"accuracy": history.accuracy[-1].item()}
    if task == "memorising":
        train, p = random_labels(p, "G" if is_seen else "flip G", seed)
        return {"accuracy": accuracy(trained(p, p.model, train, seed)[0], train)}
    return {
        "accuracy": along_direction(p, p.model, 0 if is_seen else last_index(p), seed)["accuracy"]
    }


@unit_probes.claims
def unit_probes_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for task, title, source, *premise in [
        ("donut", "donut in a hidden plane", "Fig. 1", p.n_test),
        ("memorising", "memorising data from flip G", "Fig. 3", p.n_memorised, "memorising_epochs"),
        ("linear rule", "linear rule on the last direction", "Fig. 10", p.n_test),
    ]:
        arms = pair(result.accuracy.sel(task=task), signal=["seen", "hidden"])
        claim = does_worse(f"At σ = 1, {title}", *arms, "accuracy, hidden against seen", *premise)
        yield claim.paper(f"{source}, Sec. 2.1")


@unit_probes.figure
def unit_probes_figure(result: xr.Dataset, p: Setting) -> None:
    """The model's accuracy with directions from G at σ = 1: on the training set for memorising,
    and otherwise on the test set."""
    plotting.dots(result.accuracy, "task", "signal")
