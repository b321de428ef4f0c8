"""How near the regions and the examples lie to a classifier's decision boundary."""

import math

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.complexity import local_complexity
from analysis.partition.neighbourhoods import (
    DEFAULT_DIRECTIONS,
    moving_part,
    plain_points,
    real_entries,
)
from analysis.progress import progress
from analysis.runtime import CPU, generator, to_numpy

_GRID = 400  # Points along a side, for the area of a band.


def classifier(
    model: nn.Module, inputs: object, labels: object, task: str | probing.Task | None
) -> probing.Task:
    """The task of a borrowed model, which must be to name one class for each example."""
    output = probing.run(model, inputs)
    found = probing.infer_task(model, inputs, output, labels, task)
    if found.kind != "classes" or found.logits(output).ndim != 2:
        kind = "several labels" if found.kind == "classes" else found.kind
        raise ValueError(f"This needs one class for each example, and the task is {kind}.")
    return found


def boundary_points(
    model: nn.Module,
    x: object,
    *,
    bisections: int = 20,
    seed: int = 0,
    batch_size: int = 256,
    task: str | probing.Task | None = None,
) -> Tensor:
    """For each example, a point of the decision boundary on the way to another example.

    The other is drawn from those that the model puts in another class. If there are none, as
    often before training, the result is empty.
    """
    checks.whole("bisections", bisections)
    checks.whole("batch_size", batch_size)
    with probing.borrowed(model) as model:
        points, deciding = _points_and_task(model, x, task)

        def predict(points: Tensor) -> Tensor:
            return deciding.predictions(probing.run(model, points))

        predicted = torch.cat([predict(part) for part in points.split(batch_size)]).to(CPU)
        if (predicted == predicted[0]).all():
            return probing.placed(points[:0], model)
        partners, found = _partners(predicted, seed), []
        for rows in torch.arange(len(points), device=CPU).split(batch_size):
            near, far = probing.placed((points[rows], points[partners[rows]]), model)
            own = predicted[rows].to(near.device)
            for _ in range(bisections):
                middle = (near + far) / 2
                same = (predict(middle) == own).reshape(-1, *[1] * (middle.ndim - 1))
                near, far = middle.where(same, near), far.where(same, middle)
            found.append((near + far) / 2)
    return torch.cat(found)


def boundary_ratio(
    model: nn.Module,
    x: object,
    *,
    radius: float,
    directions: ArrayLike = DEFAULT_DIRECTIONS,
    seed: int = 0,
    task: str | probing.Task | None = None,
) -> xr.Dataset:
    """The mean local complexity `at_boundary` points and `at_data`, and their `boundary_ratio`.

    Where the model predicts one class throughout there is no boundary, and the ratio is NaN.
    """

    def mean_complexity(points: Tensor) -> xr.DataArray:
        if not len(points):
            return xr.DataArray(math.nan)
        counted = local_complexity(model, points, radius=radius, directions=directions, seed=seed)
        return counted.crossings.sum("layer").mean()

    with probing.borrowed(model) as inner:  # Reading a DataLoader draws from the global generator.
        points, task = _points_and_task(inner, x, task)
    at_data = mean_complexity(points)
    at_boundary = mean_complexity(boundary_points(model, points, seed=seed, task=task))
    return xr.Dataset(
        {"at_boundary": at_boundary, "at_data": at_data, "boundary_ratio": at_boundary / at_data},
        attrs={"radius": radius, "seed": seed},
    )


def band_ratio(partition: xr.Dataset, *, width: float = 0.05) -> xr.Dataset:
    """Regions per area `in_band`, within `width` of a slice's decision boundary, and `elsewhere`.

    `band_ratio` is their ratio, and NaN with no boundary in view. A region lies where the mean of
    its vertices does, and counts once even if the boundary cuts it. The square's side is 2.
    """
    from scipy.spatial import KDTree

    width = checks.real("width", width, 0, 1)
    if "boundary" not in partition or partition.vertices.ndim != 3:
        raise ValueError("band_ratio takes one slice from slice_partition(..., predictions=True).")
    segments = partition.boundary.dropna("segment").values
    cells = partition.dropna("region", subset=["area"])
    _, cell = np.unique(cells.cell.values, return_inverse=True)
    sums, counts = cells.vertices.sum("vertex").values, cells.vertices.count("vertex").values[:, 0]
    centres = np.stack([np.bincount(cell, part) / np.bincount(cell, counts) for part in sums.T], 1)
    densities = xr.DataArray([math.nan, math.nan])
    if len(segments):
        along = [np.linspace(a, b, 2 + int(50 * math.dist(a, b) / width)) for a, b in segments]
        tree = KDTree(np.concatenate(along))
        ticks = (2 * np.arange(_GRID) + 1) / _GRID - 1
        grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
        near, covered = (
            tree.query(points, distance_upper_bound=width)[0] < width for points in (centres, grid)
        )
        areas = 4 * xr.DataArray([covered.mean(), 1 - covered.mean()])
        densities = xr.DataArray([near.sum(), (~near).sum()]) / areas
    in_band, elsewhere = densities
    return xr.Dataset(
        {"in_band": in_band, "elsewhere": elsewhere, "band_ratio": in_band / elsewhere},
        attrs={"width": width},
    )


def _points_and_task(
    model: nn.Module, x: object, task: str | probing.Task | None
) -> tuple[Tensor, probing.Task]:
    parts = [*probing.batches(x, 256, model)]
    points, labels = plain_points(parts), probing.placed(parts[0].labels, model)
    if probing.run(model, parts[0].inputs).isnan().any():
        raise ValueError("The model's output is NaN, so it has no boundary. Did it diverge?")
    return points, classifier(model, parts[0].inputs, labels, task)


def _partners(predicted: Tensor, seed: int) -> Tensor:
    source, partners = generator(seed, "partners"), torch.empty_like(predicted)
    for label in predicted.unique():
        own = predicted == label
        others = (~own).nonzero().squeeze(1)
        drawn = torch.randint(len(others), (int(own.sum()),), generator=source, device=CPU)
        partners[own] = others[drawn]
    return partners


def pgd_accuracy(
    model: nn.Module,
    data: object,
    *,
    epsilon: float,
    steps: int = 20,
    step_size: float | None = None,
    bounds: tuple[float, float] | None = (0, 1),
    seed: int = 0,
    batch_size: int = 256,
    task: str | probing.Task | None = None,
) -> xr.Dataset:
    """`robust_accuracy` when no input entry moves by more than `epsilon` or leaves `bounds`.

    From a random start the attack takes signed steps, by default of 2.5 ε / steps, up the
    cross-entropy. robust(example) is true if the example and every step from it were classified
    rightly. An attack can miss, so this is an upper bound. Also gives the clean `accuracy`.
    """
    epsilon = checks.real("epsilon", epsilon, closed=True)
    checks.whole("steps", steps)
    stride = 2.5 * epsilon / steps if step_size is None else checks.real("step_size", step_size)
    least, most = (-math.inf, math.inf) if bounds is None else map(float, bounds)
    source, verdicts = generator(seed, "attack"), []
    with probing.borrowed(model, grad=True) as model:
        for batch in progress(probing.batches(data, batch_size, model), "attack"):
            inputs, labels = probing.placed(batch, model)
            x = moving_part(inputs).detach()
            real = real_entries(x, probing.real_positions(model, inputs))
            real = torch.ones_like(x, dtype=torch.bool) if real is None else real
            if not ((least <= x) & (x <= most) | ~real).all():
                raise ValueError(
                    f"The inputs run from {x.min():g} to {x.max():g}, outside bounds={bounds}. "
                    "Pass their real range as bounds, or None."
                )
            low, high = (x - epsilon).clamp_min(least), (x + epsilon).clamp_max(most)
            draws = torch.rand(int(real.sum()), generator=source, device=CPU, dtype=torch.float32)
            noise = torch.full_like(x, 0.5).masked_scatter(real, draws.to(x))
            task = classifier(model, inputs, labels, task)
            correct, labels = _unattacked(task, probing.run(model, inputs), labels)
            robust, moved = correct, x + epsilon * (2 * noise - 1)
            for _ in range(steps + 1):
                moved = moved.clamp(low, high)
                right, slope = _probe(model, task, inputs, moved, labels)
                robust, moved = robust & right, moved + stride * slope.sign() * real
            verdicts.append(torch.stack([correct, robust]))
    correct_at, robust_at = to_numpy(torch.cat(verdicts, dim=1))
    return xr.Dataset(
        {
            "robust_accuracy": robust_at.mean(),
            "accuracy": correct_at.mean(),
            "robust": ("example", robust_at),
        },
        attrs={"epsilon": epsilon, "steps": steps, "step_size": stride, "seed": seed},
    )


def _unattacked(task: probing.Task, output: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor]:
    """Whether each example is classified rightly as it is, and its class."""
    if (scores := task.logits(output)).isnan().any():
        raise ValueError("The model's output is NaN, so it predicts nothing. Did it diverge?")
    y = None if y is None else task.targets(output, y, None)
    y = y.argmax(1) if y is not None and y.is_floating_point() else y
    if y is None or not ((y >= 0) & (y < scores.shape[1])).all():
        raise ValueError(
            f"An attack needs one class number from 0 to {scores.shape[1] - 1} for each example. "
            "Pass (x, y) with such labels."
        )
    return scores.argmax(1) == y, y


def _probe(
    model: nn.Module, task: probing.Task, inputs: object, x: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether each example is classified rightly at x, and which way its loss rises."""
    x = x.detach().requires_grad_()
    moved = probing.mapped(lambda t: x if t.is_floating_point() else t, inputs)
    scores = task.logits(probing.run(model, moved))
    true = labels.reshape(-1, 1) == torch.arange(scores.shape[1], device=x.device)
    # The log odds of a mistake rise in the same direction as cross-entropy, and never saturate.
    odds = scores.masked_fill(true, -torch.inf).logsumexp(1) - (scores * true).sum(1)
    return (scores.argmax(1) == labels) & odds.isfinite(), torch.autograd.grad(odds.sum(), x)[0]
