"""The paper's own finding: in ordinary networks the training gradient is biased."""

from collections.abc import Iterable, Mapping

import xarray as xr

from analysis import plotting
from analysis.gradients import plots
from analysis.notebook import Setting, claims, scores
from analysis.notebook.claims import Claim
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import (
    draw_angle,
    draw_both,
    draw_scores,
)
from replications.gradient_directions.judging import (
    ends_worse,
    if_learned,
    is_biased,
    last,
    late,
    late_ratio,
    terms,
)
from replications.gradient_directions.networks import task_of
from replications.gradient_directions.runs import run, run_cost


@study.experiment(cost=lambda p: [run_cost(p, p.model, task_of(p, p.model))])
def bias(p: Setting, seed: int) -> xr.Dataset:
    """Does an ordinary network's training gradient neglect the unseen combinations?

    The network trains on the seen combinations. At up to 16 steps we ask how much test loss a small
    step removes for each unit of training loss. The gap is how much more the gradient on all data
    would remove than the training gradient does. Any two samples give a positive gap, so its noise
    floor is the same gap between two samples of seen combinations.

    If the gradient is biased, the gap should stand above its floor, and rise further above it as
    the network fits. The gap has spikes, so the claims use its median over the last third of
    training, which we call the late gap.
    """
    return run(p, seed, p.model, task_of(p, p.model))


@bias.claims
def bias_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield is_biased("An ordinary network", result)
    rises = claims.greater(
        "An ordinary network: the gap grows in training, and faster than its floor",
        late_ratio(result),
        (result.gap / result.floor).sel(step=0),
        "gap over floor, late against step 0",
        log=True,
    )
    yield if_learned(rises, result)
    yield ends_worse("An ordinary network", result)


@bias.figure
def bias_figure(result: xr.Dataset, p: Setting) -> None:
    """Through training: the mean score and loss on held-out examples, the median angle between the
    training gradient a and the gradient on all data c, and the median gap with its noise floor."""
    score, loss, angle, gap = plotting.panels(4, size=(11, 3.2))
    draw_scores(result, score)
    draw_both(result, "loss", loss)
    loss.set(ylabel="loss", ylim=(0, None))
    draw_angle(result, angle)
    plots.plot_gap(result, ax=gap)


@study.answer
def answer(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    result = results["bias"]
    seen, unseen, _ = terms(result)
    gap, floor = (float(late(values).median()) for values in (result.gap, result.floor))
    on_seen, on_unseen = (float(last(scores.of(result, part)).mean()) for part in ("train", "test"))
    return (
        f"Training ends with an {scores.word(result)} of {on_seen:.2f} on the {seen} and "
        f"{on_unseen:.2f} on the {unseen}. For each unit of training loss, the gradient on all "
        f"data would by then remove {gap:.3g} units more test loss than the training gradient "
        f"does. Sampling noise alone makes that gap {floor:.2g}."
    )
