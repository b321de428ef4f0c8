"""The playground: a small network learns two classes of points in the plane."""

import copy
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import models, partition, plotting, training
from analysis.partition import plots
from analysis.runtime import seeded

SHAPES = ["ring", "moons", "spiral"]
STEPS = [0, 3, 10, 30, 100, 200, 400, 800, 1500]
RADIUS = 0.08
N_POINTS = 200


class Run(NamedTuple):
    x: Tensor
    y: Tensor
    slices: dict[int, xr.Dataset]
    near_points: list[float]
    near_boundary: list[float]
    accuracy: dict[int, float]


def labelled_points(shape: str) -> tuple[Tensor, Tensor]:
    y = torch.arange(N_POINTS) % 2
    along = torch.rand(N_POINTS)
    if shape == "ring":
        distance, angle = 0.25 + 0.55 * y, 2 * torch.pi * along
    elif shape == "moons":
        distance, angle = torch.full((N_POINTS,), 0.55), torch.pi * (along + y)
    else:
        distance, angle = 0.12 + 0.78 * along, torch.pi * (2.2 * along + y)
    x = distance[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    if shape == "moons":
        x += (2 * y[:, None] - 1) * torch.tensor([0.28, 0.12])
    return x + 0.03 * torch.randn_like(x), y


def snapshots(network: nn.Module, x: Tensor, y: Tensor, loss: str) -> dict[int, nn.Module]:
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=1e-4, fused=True)
    copies = {}
    for step in range(STEPS[-1] + 1):
        if step in STEPS:
            copies[step] = copy.deepcopy(network)
        optimizer.zero_grad()
        training.LOSSES[loss.replace(" ", "_")](network(x), y).backward()
        optimizer.step()
    return copies


def cuts_near(network: nn.Module, x: Tensor) -> float:
    if not len(x):
        return np.nan
    counted = partition.local_complexity(network, x, radius=RADIUS, directions=torch.eye(2))
    return counted.crossings.sum("layer").mean().item()


def on_boundary(regions: xr.Dataset) -> Tensor:
    """Points along the decision boundary, drawn in proportion to its length."""
    ends = torch.tensor(regions.boundary.values, dtype=torch.float32)
    if not len(ends):
        return torch.empty(0, 2)
    start, stop = ends.unbind(1)
    chosen = torch.multinomial((stop - start).norm(dim=1), N_POINTS, replacement=True)
    return start[chosen].lerp(stop[chosen], torch.rand(N_POINTS, 1))


@cache
def train(points: str, units: int, layers: int, loss: str) -> Run:
    with seeded(0):
        x, y = labelled_points(points)
        network = models.build("mlp", (2,), 2, width=units, depth=layers, device="cpu")
        networks = snapshots(network, x, y, loss)
        square = torch.zeros(2), *torch.eye(2)
        slices = {
            step: partition.slice_partition(own, *square, predictions=True)
            for step, own in networks.items()
        }
        return Run(
            x,
            y,
            slices,
            near_points=[cuts_near(own, x) for own in networks.values()],
            near_boundary=[cuts_near(networks[step], on_boundary(slices[step])) for step in STEPS],
            accuracy={
                step: (own(x).argmax(1) == y).float().mean().item()
                for step, own in networks.items()
            },
        )


def draw(figure: Figure, run: Run, step: int, colour_by: str) -> None:
    left, right = figure.subplots(1, 2)
    regions = run.slices[step]
    names = [f"layer {i + 1}" for i in range(regions.layer.size)]
    plots.plot_slice(regions.assign_coords(layer=names), colour=colour_by, ax=left)
    left.scatter(*run.x.T, s=9, c=np.take(plotting.COLOURS, run.y), ec="white", lw=0.3, zorder=3)
    left.set_title(f"{left.get_title()}, and {run.accuracy[step]:.0%} of the points are right")

    places = range(len(STEPS))
    right.plot(places, run.near_boundary, ".-", color="black", label="near the decision boundary")
    right.plot(places, run.near_points, ".-", color=plotting.COLOURS[2], label="near the points")
    right.axvline(STEPS.index(step), color="0.6", zorder=0)
    right.set_xticks(places, map(str, STEPS))
    right.set(xlabel="training step", ylabel="local complexity", ylim=(0, None))
    right.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderpad=0, columnspacing=1)
