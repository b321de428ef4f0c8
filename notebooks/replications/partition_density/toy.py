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

SHAPES = ["spiral", "ring", "moons"]
STEPS = [0, 3, 10, 30, 100, 200, 400, 800, 1500]
RADIUS = 0.08
N_POINTS = 200


class Run(NamedTuple):
    x: Tensor
    y: Tensor
    slices: dict[int, xr.Dataset]
    complexity: list[float]  # At each of the steps.
    accuracy: list[float]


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


def snapshots(network: nn.Module, x: Tensor, y: Tensor) -> dict[int, nn.Module]:
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=1e-4, fused=True)
    copies = {}
    for step in range(STEPS[-1] + 1):
        if step in STEPS:
            copies[step] = copy.deepcopy(network)
        optimizer.zero_grad()
        training.LOSSES["squared_error"](network(x), y).backward()
        optimizer.step()
    return copies


def cuts_near(network: nn.Module, x: Tensor) -> float:
    counted = partition.local_complexity(network, x, radius=RADIUS, directions=torch.eye(2))
    return counted.crossings.sum("layer").mean().item()


@cache
def train(points: str, units: int, layers: int) -> Run:
    with seeded(0):
        x, y = labelled_points(points)
        network = models.build("mlp", (2,), 2, width=units, depth=layers, device="cpu")
        networks = snapshots(network, x, y)
    square = torch.zeros(2), *torch.eye(2)
    slices = {
        step: partition.slice_partition(own, *square, predictions=True)
        for step, own in networks.items()
    }
    complexity = [cuts_near(own, x) for own in networks.values()]
    accuracy = [training.evaluate(own, (x, y))["accuracy"] for own in networks.values()]
    return Run(x, y, slices, complexity, accuracy)


def draw(figure: Figure, run: Run, step: int, colour_by: str) -> None:
    left, right = figure.subplots(1, 2)
    regions, now = run.slices[step], STEPS.index(step)
    names = [f"layer {i + 1}" for i in range(regions.layer.size)]
    plots.plot_slice(regions.assign_coords(layer=names), colour=colour_by, ax=left)
    left.scatter(*run.x.T, s=16, c=np.take(plotting.COLOURS, run.y), ec="white", lw=0.5, zorder=3)

    right.plot(run.complexity, ".-", color="0.4")
    right.plot(now, run.complexity[now], "o", color="black", markersize=9)
    right.set_xticks(range(len(STEPS)), map(str, STEPS))
    right.set(xlabel="training step", ylabel="cuts near a point", ylim=(0, None))
    right.set_title(f"{run.accuracy[now]:.0%} of the points are classified correctly")
