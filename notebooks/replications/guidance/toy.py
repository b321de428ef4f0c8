"""The playground: a plain network learns pictures of clothes, alone and under a shallow guide."""

from functools import cache
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import data, guidance, training
from analysis.data import Split
from analysis.runtime import seeded
from replications.guidance.figures import ARM_COLOURS

STEPS = list(range(0, 301, 25))
GUIDE_LAYERS = 3


class Run(NamedTuple):
    network: nn.Sequential
    accuracy: list[float]
    grams: list[Tensor]


class Comparison(NamedTuple):
    alone: Run
    guided: Run
    guide_gram: Tensor
    colour: str


@cache
def clothes() -> tuple[Split, Split, Tensor]:
    """Training and test examples, and ten pictures each of trousers, pullovers, bags and boots."""
    images = data.load("fashion-mnist-14").standardised()
    shown = [images.test.x[images.test.y == label][:10] for label in (1, 2, 8, 9)]
    return images.train[:3200], images.test[:500], torch.cat(shown)


def plain(layers: int, seed: int) -> nn.Sequential:
    with seeded(seed):
        network = nn.Sequential(nn.Flatten())
        for inputs in [196] + [32] * (layers - 1):
            network.extend([nn.Linear(inputs, 32), nn.ReLU()])
        return network.append(nn.Linear(32, 10))


@torch.no_grad()
def last_gram(network: nn.Sequential) -> Tensor:
    """Relative to the layer's size, so that it is blank if all pictures get the same values."""
    layer = network[:-2](clothes()[2])
    centred = layer - layer.mean(0)
    return centred @ centred.T / layer.square().sum(1).mean()


def fit(network: nn.Sequential, guided: guidance.Guidance | None = None) -> Run:
    train, test, _ = clothes()
    batches, run = list(train.batches(64)), Run(network, [], [])
    optimizer = torch.optim.Adam(network.parameters(), lr=0.005, fused=True)
    for step in range(STEPS[-1] + 1):
        if step in STEPS:
            run.accuracy.append(training.evaluate(network, test)["accuracy"])
            run.grams.append(last_gram(network))
        x, y = batches[step % len(batches)]
        output, penalty = guided(x) if guided else (network(x), 0)
        optimizer.zero_grad()
        (nn.functional.cross_entropy(output, y) + penalty).backward()
        optimizer.step()
    return run


@cache
def alone(layers: int, seed: int) -> Run:
    return fit(plain(layers, seed))


def train(layers: int, guide: str, weight: float, safeguard: str, seed: int = 0) -> Comparison:
    frozen = alone(GUIDE_LAYERS, 100).network if guide == "trained" else plain(GUIDE_LAYERS, 100)
    target = plain(layers, seed)
    guided = guidance.Guidance(target, frozen, weight=weight, safeguard=safeguard == "on")
    runs = alone(layers, seed), fit(target, guided)
    return Comparison(*runs, last_gram(frozen), ARM_COLOURS[guide])


def draw(figure: Figure, found: Comparison, step: int) -> None:
    curves, *squares = figure.subplots(1, 4, width_ratios=[1.7, 1, 1, 1])
    runs, now = {"alone": found.alone, "guided": found.guided}, STEPS.index(step)
    for (name, run), colour in zip(runs.items(), [ARM_COLOURS["none"], found.colour], strict=True):
        curves.plot(STEPS, run.accuracy, color=colour, label=f"{name}: {run.accuracy[now]:.0%}")
        curves.plot(step, run.accuracy[now], "o", color=colour)
    curves.set(xlabel="training step", ylabel="test accuracy", ylim=(0, 1), yticks=[0, 0.5, 1])
    curves.yaxis.set_major_formatter("{x:.0%}")
    curves.legend()

    grams = {f"target, {name}": run.grams[now] for name, run in runs.items()}
    for ax, (name, gram) in zip(
        squares, (grams | {"guide": found.guide_gram}).items(), strict=True
    ):
        ax.imshow(gram, "RdBu_r", vmin=-0.6, vmax=0.6)
        ax.set(title=name, xticks=[], yticks=[])
        ax.spines[:].set_visible(True)
