"""The playground: which patterns a small convolutional network feels, and which it learns."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import data, geometry, plotting
from analysis.geometry import plots
from analysis.runtime import seeded

POOLS = {"average": nn.AvgPool2d, "max": nn.MaxPool2d}
DIRECTIONS = [0, 3, 10, 20, 40, 80, 160, 255]
SIDE, CHANNELS = 16, 6
SHAPE = (1, SIDE, SIDE)
N_MODELS, STEPS, LR = 1500, 300, 0.005
STRENGTH = 3  # Of a pattern, where the noise along any direction has a standard deviation of 1.
FAINTEST = 1e-5  # A smaller response, which may be exactly 0, gets no bar.


class Run(NamedTuple):
    patterns: np.ndarray
    response: np.ndarray
    accuracy: np.ndarray


def build(kernel: int, pooling: str, depth: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for i in range(depth):
        convolution = nn.Conv2d(CHANNELS if i else 1, CHANNELS, kernel, padding=kernel // 2)
        layers += [convolution, nn.ReLU(), POOLS[pooling](2)]
    side = SIDE // 2**depth
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(CHANNELS * side**2, outputs))


def noisy_images(patterns: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Noise to which each pattern is added or from which it is subtracted, and which it was."""
    signs = torch.randn(n, len(patterns)).sign()
    x = torch.randn(n, SIDE**2) + STRENGTH * signs @ patterns
    return x.reshape(n, *SHAPE), signs > 0


def accuracies(network: nn.Module, patterns: Tensor) -> np.ndarray:
    """Train one output for each pattern to tell its sign, and test it on new images."""
    optimizer = torch.optim.Adam(network.parameters(), lr=LR, fused=True)
    for _ in range(STEPS):
        x, is_added = noisy_images(patterns, 32)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(x), is_added.float()).backward()
        optimizer.step()
    x, is_added = noisy_images(patterns, 1000)
    return ((network(x) > 0) == is_added).float().mean(0).numpy()


@cache
def train(kernel: int, pooling: str, depth: int) -> Run:
    make_model = partial(build, kernel, pooling, depth)
    found = geometry.average_geometry(
        partial(make_model, 1), SHAPE, n_models=N_MODELS, n_probes=1, device="cpu", replay=True
    )
    patterns, eigenvalues = found.eigenvector.values, found.eigenvalue.values
    with seeded(0):
        network = make_model(len(DIRECTIONS))
        accuracy = accuracies(network, torch.tensor(patterns[DIRECTIONS]).float())
    return Run(patterns, eigenvalues / eigenvalues[0], accuracy)


@cache
def boot() -> np.ndarray:
    """A picture from the test set, padded to the networks' size."""
    clothes = data.load("fashion-mnist-14")
    picture = clothes.test.x[clothes.test.y == clothes.classes.index("Ankle boot")][0]
    return nn.functional.pad(picture, (1, 1, 1, 1)).flatten().numpy()


def draw(figure: Figure, run: Run, direction: int) -> None:
    axes = figure.subplot_mosaic(
        [["pattern", "response"], ["boot", "accuracy"]], width_ratios=[1, 2.6]
    )
    plots.plot_direction(run.patterns[direction], SHAPE, ax=axes["pattern"])
    axes["pattern"].set_title(f"Direction {direction}")
    kept = run.patterns[: direction + 1]
    axes["boot"].imshow((kept @ boot() @ kept).reshape(SIDE, SIDE), cmap="gray", vmin=0, vmax=1)
    axes["boot"].set(title=f"Boot, from 0 to {direction}", xticks=[], yticks=[])

    places = range(len(DIRECTIONS))
    colours = [plotting.COLOURS[0] if j == direction else "0.75" for j in DIRECTIONS]
    exponents = np.log10(run.response[DIRECTIONS].clip(FAINTEST))
    floor = np.log10(FAINTEST)
    axes["response"].bar(places, exponents - floor, bottom=floor, color=colours)
    axes["response"].set(title="Response before training, relative to direction 0", xticks=[])
    axes["response"].set_yticks([-4, -2, 0], ["0.0001", "0.01", "1"])
    axes["accuracy"].bar(places, run.accuracy, color=colours)
    axes["accuracy"].axhline(0.5, **plotting.REFERENCE)
    axes["accuracy"].set(title="Test accuracy after training", xlabel="direction", ylim=(0.4, 1))
    axes["accuracy"].set_xticks(places, map(str, DIRECTIONS))
    axes["accuracy"].set_yticks([0.5, 0.75, 1], ["guessing", "75%", "100%"])
