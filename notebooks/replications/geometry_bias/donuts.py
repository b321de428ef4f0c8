"""Two concentric circles, in planes that the model can and cannot see."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import geometry, plotting, training
from analysis.geometry import plots
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim, pair
from analysis.runtime import derive_seed
from replications.geometry_bias.base import directions_of, last_index, study, synthetic_shape
from replications.geometry_bias.comparisons import blindness, both_models, learned, panel_each
from replications.geometry_bias.runs import accuracy, cost_of_runs, trained, trained_g

PLANES = ["aligned", "hidden", "random"]


def donut_run(p: Setting, model: str, axes: np.ndarray, seed: int) -> tuple[nn.Module, xr.Dataset]:
    train = geometry.donut(axes, synthetic_shape(p), p.n_examples, seed=seed)
    test = geometry.donut(axes, synthetic_shape(p), p.n_test, seed=derive_seed(seed, "test"))
    measure, moments = partial(training.evaluate, data=test), training.checkpoints(p.steps, 6)
    for start in (seed, derive_seed(seed, "again")):
        network, history = trained(p, model, train, start, measure=measure, at=moments)
        if (fit := accuracy(network, train)) >= 0.6:
            break
    return network, history.assign(train_accuracy=fit, restarted=int(start != seed))


def boundary(network: nn.Module, axes: np.ndarray, shape: Sequence[int], seed: int) -> xr.DataArray:
    """The probability of the outer class over the plane, averaged over a few backgrounds."""
    ticks = torch.linspace(-5, 5, 31)
    grid = torch.cartesian_prod(ticks, ticks)
    backgrounds = geometry.gaussian_inputs(shape, 4, seed=seed).repeat_interleave(len(grid), dim=0)
    x = geometry.with_coordinates(backgrounds, axes, grid.repeat(4, 1))
    outer = training.predict(network, x).softmax(1)[:, 1].reshape(4, 31, 31).mean(0)
    return xr.DataArray(outer.cpu().numpy(), {"u1": ticks.numpy(), "u2": ticks.numpy()})


@study.experiment(
    model=both_models,
    plane=PLANES,
    cost=lambda p: cost_of_runs(p, 5, both_models(p)),
)
def donut(p: Setting, seed: int, model: str, plane: str) -> xr.Dataset:
    """Is the same donut harder to learn in a plane that the architecture cannot see?

    This is the paper's Figure 1. Two classes lie on circles of radius 2 and 4 in a plane, with unit
    Gaussian noise in every other direction. The aligned plane is spanned by the model's first two
    directions, the hidden plane by its first and its last, and the random plane by any two. The
    tasks are rotations of each other, so only a bias of the learner can tell them apart. A learner
    that sees a single axis can reach an accuracy of 1 − arcsin(2/4)/π = 5/6 at best.

    A small network sometimes never leaves its first plateau. So in every plane, a run that ends
    below 60% training accuracy starts once more from other weights, and the second run counts. The
    sizes and this restart are ours.
    """
    axes, shape = directions_of(p, seed)[[0, 1 if plane == "aligned" else -1]], synthetic_shape(p)
    if plane == "random":
        draws = geometry.gaussian_inputs((2,), last_index(p) + 1, seed=derive_seed(seed, "plane"))
        axes = torch.linalg.qr(draws).Q.T.numpy()
    network, history = donut_run(p, model, axes, seed)
    if p.batch_norm == "train":
        p.note("batch_norm chooses the plane, but the trained network is measured in eval mode.")
    first, second = geometry.variance_shares(trained_g(network, shape), axes)
    return history.assign(
        probability=boundary(network, axes, shape, seed), axis_ratio=second / first
    )


@donut.claims
def donut_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    aligned, hidden, random = result.accuracy.sel(step=p.steps).transpose("plane", ...)
    against = "test accuracy, hidden against aligned"
    model, control, gap = blindness(
        p, "Donut in a hidden plane", aligned, hidden, against, p.n_test
    )
    yield model.paper("Fig. 1", "ResNet18: about 70% against over 90%", effect=-0.2)
    yield control.paper("Sec. 1", "an MLP learns it in any plane")
    yield gap
    against = "test accuracy, random against aligned"
    model, control, _ = blindness(p, "Donut in a random plane", aligned, random, against, p.n_test)
    yield model.paper("Sec. 1", "ResNet18 seldom generalises")
    yield control.paper("Sec. 1", "an MLP learns it in any plane")
    yield claims.less(
        "After training, the model still responds less to the hidden axis",
        *pair(result.axis_ratio.sel(model=p.model), plane=["hidden", "aligned"]),
        "Gᵗ along the second axis over the first, hidden against aligned",
    ).given(*learned(np.maximum(aligned, hidden).sel(model=p.model), p.n_test))


@donut.figure
def donut_figure(result: xr.Dataset, p: Setting) -> None:
    """Test accuracy in each plane, and how the trained networks respond to the plane's second axis.
    Below are the first repeat's predictions in the plane, with the decision boundary in black and
    the two classes dashed."""
    *panels, right = plotting.panels(result.model.size + 1, size=(10, 3.2))
    for ax, name in zip(panels, result.model.values, strict=True):
        ax.axhline(5 / 6, label="best with one axis", **plotting.REFERENCE)
        plotting.curves(result.accuracy.sel(model=name), "step", "plane", ax=ax)
        ax.set(title=name, ylabel="test accuracy")
    for ax in panels[1:]:
        ax.sharey(panels[0])
    plotting.dots(result.axis_ratio, "model", "plane", ax=right)
    right.set(title="after training", ylabel="response to second axis / first")

    first = result.probability.isel(repeat=0).stack(run=["model", "plane"])
    size = (8, 2.4 * result.model.size)
    for ax, part in panel_each(first, "run", across=result.plane.size, size=size):
        plots.plot_boundary(part, (2, 4), ax=ax).set_xticks([-4, -2, 0, 2, 4])
    plots.add_boundary_key(ax.figure.axes)


@study.answer
def answer(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    final = results["donut"].accuracy.isel(step=-1).mean("repeat")

    def scores_of(name: str) -> str:
        aligned, hidden, random = final.sel(model=name, plane=PLANES).values
        return f"{aligned:.0%}, {hidden:.0%} and {random:.0%}"

    return (
        f"We gave {p.model} the same two-class task in three planes: that of its two most felt "
        "directions, that of its most and its least felt, and a random one. Its test accuracy is "
        f"{scores_of(p.model)}. The control, {p.control_model}, gets {scores_of(p.control_model)}. "
        "The paper expects an architecture with favourite directions to do best in the first plane."
    )
