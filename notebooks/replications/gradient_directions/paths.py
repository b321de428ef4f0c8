"""The gap concerns one step. What does it say about where a whole path of descent ends?"""

from collections.abc import Iterable

import numpy as np
import torch
import xarray as xr
from scipy.integrate import cumulative_trapezoid

from analysis import gradients, plotting, probing
from analysis.gradients import plots
from analysis.gradients.backward import mean_gradient
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from analysis.progress import progress
from replications.gradient_directions.base import study
from replications.gradient_directions.judging import each, last
from replications.gradient_directions.networks import network_for, task_of
from replications.gradient_directions.runs import passes, unless_overflowing
from replications.gradient_directions.tasks import loss_for, seen_in, source

study.parameter("descent_steps", 600, "Of full-batch descent in local_to_global.", kinds.Whole)
study.parameter("descent_lr", 0.02, "The size of a step in local_to_global.", kinds.Positive)

TEST_CURVATURE = np.array([[2.0, 1], [1, 2]])


def descent(path: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights in 200 steps of 0.1 from (1, 1), the curvature A, and the preconditioner."""
    curvature = np.diag([1.0, 0 if path == "free direction" else 4])
    metric = np.linalg.inv(curvature) if path == "natural" else np.eye(2)
    w = (1 - 0.1 * np.diag(metric @ curvature)) ** np.arange(201)[:, None]
    return w, curvature, metric


@study.experiment(path=["plain", "natural", "free direction"], cost=lambda p: [0.1])
def convex(p: Setting, path: str) -> xr.Dataset:
    """Can a gradient that is biased at every step still reach the best test loss?

    A reviewer objected that it may. We take two weights w, the training loss ½ wᵀAw with
    A = diag(1, 4), and a test loss of the same form whose bowl is turned, but has the same lowest
    point. The plain path is gradient descent. The natural one multiplies both gradients by the
    inverse of A, which the theorem also covers.

    On the third path A = diag(1, 0), so the training loss leaves the second weight free. All is in
    closed form, so the noise floor is zero and the claims are identities.
    """
    w, curvature, metric = descent(path)
    a, b = w @ curvature, w @ TEST_CURVATURE
    gap = gradients.from_vectors(a, b, preconditioner=metric)["gap"]
    values = {"gap": ("step", gap), "test_loss": ("step", np.vecdot(w, b) / 2)}
    return xr.Dataset(values, {"step": range(len(w))})


@convex.claims
def convex_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, part in each(result.sel(path=["plain", "natural"]), "path"):
        statement = f"On a convex loss, the {name} gradient is biased at every step"
        yield claims.computed(statement, part.gap.min(), "least gap", above=0).identity()
        statement = f"On a convex loss, the {name} gradient generalises"
        yield claims.exact(statement, last(part.test_loss), 0, "last test loss", tolerance=1e-12)
    statement = "Descent fails where the training loss leaves a direction free"
    stuck = last(result.test_loss).sel(path="free direction")
    yield claims.computed(statement, stuck, "last test loss", above=0.5).identity()


@convex.figure
def convex_figure(result: xr.Dataset, p: Setting) -> None:
    """Three paths of descent from (1, 1) over the contours of the test loss, and the gap and the
    test loss along each."""
    bowl, gap, loss = plotting.panels(3, size=(11, 3.4))
    ticks = np.linspace(-0.4, 1.2, 50)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1)
    heights = np.vecdot(grid, grid @ TEST_CURVATURE) / 2
    bowl.contour(ticks, ticks, heights, [0.02, 0.1, 0.3, 0.6, 1, 2, 3], colors="0.85")
    for colour, path in zip(plotting.COLOURS, result.path.values, strict=False):
        bowl.plot(*descent(path)[0].T, ".-", color=colour)
    bowl.plot(0, 0, "k*", markersize=11, label="least test loss")
    bowl.set(xlabel="first weight", ylabel="second weight")

    plots.gap_axis(plotting.curves(result.gap, "step", "path", ax=gap))
    gap.axhline(0, label="noise floor", **plotting.REFERENCE)
    plotting.curves(result.test_loss, "step", "path", ax=loss).set_yscale("log")


def half_probe(p: Setting) -> int:
    return max(1, p.probe_size // 2)


def descent_costs(p: Setting) -> list[Work | float]:
    task = task_of(p, p.model)
    size = half_probe(p) * source(p, task).train.n_classes
    return [passes(p, p.model, task, size, 3 * p.descent_steps), p.descent_steps / 500]


@study.experiment(cost=descent_costs)
def local_to_global(p: Setting, seed: int) -> dict[str, xr.DataArray]:
    """Do the single steps add up to the whole drop in test loss?

    A step's efficiency, or DDR, is the test loss that it removes for each unit of training loss.
    Along any smooth path on which the training loss falls, the drop in test loss is the integral of
    that efficiency over the training loss removed. We check this on full-batch descent. The outcome
    depends on the path's own efficiency, and the gap does not appear in it.

    The network is in evaluation mode throughout, so that it descends the very loss that is
    measured.
    """
    task = task_of(p, p.model)
    network, loss = network_for(p, seed, p.model, task), loss_for(p, task)
    probes = source(p, task).held_out.probes(seen_in(p, task), half_probe(p), seed)
    train, test, _ = (probe.to(p.device) for probe in probes)
    update = torch.optim.SGD(network.parameters(), p.descent_lr)
    path = []
    for _ in progress(range(p.descent_steps + 1), "descent"):
        with unless_overflowing("descent_lr"):
            found = gradients.gradient_bias(network, loss, train, test)
        path.append([found[name].item() for name in ("train_loss", "test_loss", "ddr_train")])
        with probing.borrowed(network, grad=True) as evaluated:
            slopes, _ = mean_gradient(evaluated, loss, train, 512)
        for name, slope in slopes.items():
            network.get_parameter(name).grad = slope
        update.step()

    on_train, on_test, ddr = np.transpose(path)
    if on_train[-1] >= on_train[0]:
        p.doubt("The training loss did not fall along the path. Lower descent_lr.")
    drops = [on_test[0] - on_test, cumulative_trapezoid(ddr, -on_train, initial=0)]
    places = {"as": ["measured", "integrated"], "step": range(len(ddr))}
    return {"drop_in_test_loss": xr.DataArray(drops, places)}


@local_to_global.claims
def local_to_global_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    integrated, measured = pair(result.drop_in_test_loss, **{"as": ["integrated", "measured"]})
    yield claims.within(
        "The local efficiencies add up to the drop in test loss",
        last(integrated),
        last(measured),
        "trapezoid sum against the measured drop",
        margin=0.05,
    ).identity()


@local_to_global.figure
def local_to_global_figure(result: xr.Dataset, p: Setting) -> None:
    """The drop in test loss along the descent, and the integral of DDR, for each repeat."""
    integrated, measured = pair(result.drop_in_test_loss, **{"as": ["integrated", "measured"]})
    ax = plotting.wide_panel()
    ax.plot(measured.step, measured.T, color="C0", linewidth=3, alpha=0.4, label="measured")
    ax.plot(measured.step, integrated.T, "k--", linewidth=1, label="integral of DDR")
    ax.set(xlabel="step", ylabel="drop in test loss")
