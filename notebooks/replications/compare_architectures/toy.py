"""The playground: three small architectures learn three tasks on pictures of 8 × 8 pixels."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from analysis import geometry, plotting, training
from analysis.runtime import seeded

TASKS = ["left or right", "checkerboard", "wandering bar"]
STEPS = [0, 5, 10, 20, 40, 70, 100, 150]
BLIND_BELOW = 0.25


def dense() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2))


def pooled() -> nn.Module:
    head = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), *head)


def convolutional() -> nn.Module:
    filters = nn.Conv2d(1, 8, 3), nn.MaxPool2d(6), nn.ReLU()
    return nn.Sequential(*filters, nn.Flatten(), nn.Linear(8, 2))


ARCHITECTURES = {make.__name__: make for make in (dense, pooled, convolutional)}


class Run(NamedTuple):
    train_accuracy: list[float]
    test_accuracy: list[float]


class Race(NamedTuple):
    x: Tensor
    runs: dict[str, Run]
    responses: dict[str, float]


def clean_picture(task: str, label: int) -> Tensor:
    picture = torch.zeros(1, 8, 8)
    if task == "left or right":
        picture[:, 2:6, 4 * label : 4 * label + 4] = 0.3
    elif task == "checkerboard":
        picture += 0.15 * (-1) ** (torch.arange(8)[:, None] + torch.arange(8) + label)
    else:
        picture[:, 0, :4] = 1.2
        picture = picture.roll(torch.randint(8, (2,)).tolist(), (1, 2))
        picture = picture.mT if label else picture
    return picture


@cache
def pictures_of(task: str, noise: float, seed: int = 0) -> tuple[Tensor, Tensor]:
    """2,000 examples, whose classes alternate. The second half is kept for testing."""
    y = torch.arange(2000) % 2
    with seeded(seed):
        x = torch.stack([clean_picture(task, label) for label in y.tolist()])
        return x + noise * torch.randn_like(x), y


@cache
def fit(name: str, task: str, noise: float, examples: int, seed: int = 0) -> Run:
    x, y = pictures_of(task, noise, seed)
    seen, unseen = (x[:examples], y[:examples]), (x[1000:], y[1000:])
    with seeded(seed + 1):
        network = ARCHITECTURES[name]()
        batches = torch.randint(examples, (STEPS[-1] + 1, 64))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02, fused=True)
    run = Run([], [])
    for step, rows in enumerate(batches):
        if step in STEPS:
            run.train_accuracy.append(training.evaluate(network, seen)["accuracy"])
            run.test_accuracy.append(training.evaluate(network, unseen)["accuracy"])
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimizer.step()
    return run


def response(make: Callable[[], nn.Module], x: Tensor, y: Tensor) -> float:
    # So few networks leave the top directions rough. It warns of that, but they are not used here.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found = geometry.class_visibility(make, x, y, k=1, n_models=200, device="cpu")
    return found.response.item()


def train(task: str, noise: float, examples: int) -> Race:
    x, y = pictures_of(task, noise)
    runs = {name: fit(name, task, noise, examples) for name in ARCHITECTURES}
    return Race(x, runs, {name: response(make, x, y) for name, make in ARCHITECTURES.items()})


def diagnosis(race: Race, name: str) -> str:
    on_train, on_test = (curve[-1] for curve in race.runs[name])
    scores = f"{on_train:.0%} right in training and {on_test:.0%} in the test"
    if race.responses[name] < BLIND_BELOW:
        return f"{name} is blind to the difference between the classes: {scores}."
    if on_train < 0.75:
        return f"{name} does not fit its training set: {scores}."
    if on_train - on_test > 0.2:
        return f"{name} memorises: {scores}."
    return f"{name} learns the task: {scores}."


def draw_examples(ax: Axes, x: Tensor, rows: int) -> None:
    """The two classes side by side, with `rows` examples of each."""
    framed = nn.functional.pad(x[: 2 * rows, 0], (1, 1, 1, 1), value=np.nan)
    sheet = framed.reshape(rows, 2, 10, 10).transpose(1, 2).reshape(10 * rows, 20)
    ax.imshow(sheet, "gray", vmin=-0.8, vmax=1.2)
    ax.set_axis_off()


def draw(figure: Figure, race: Race, explain: str) -> None:
    examples, curves, bars = figure.subplots(1, 3, width_ratios=[1, 2.4, 1.6])
    figure.suptitle(diagnosis(race, explain), size=10.5, weight="bold")
    draw_examples(examples, race.x, rows=3)
    examples.set_title("class 0    class 1")

    colours = dict(zip(ARCHITECTURES, plotting.COLOURS, strict=False))
    for name, run in race.runs.items():
        thickness = 2.6 if name == explain else 1.2
        curves.plot(STEPS, run.test_accuracy, color=colours[name], lw=thickness)
    curves.plot(STEPS, race.runs[explain].train_accuracy, "--", color=colours[explain])
    curves.set(xlabel="training step", ylim=(0.42, 1.02), yticks=[0.5, 0.75, 1])
    curves.set_title("test accuracy (dashed: training)")

    responses = np.array([*race.responses.values()]).clip(0)
    words = ["no reading" if np.isnan(value) else f"{value:.1f}" for value in responses]
    drawn = bars.barh([*colours], np.nan_to_num(responses), color=[*colours.values()])
    bars.bar_label(drawn, words, padding=3)
    bars.set(title="response, before training", xlim=(0, 6), xticks=[], ylim=(2.5, -0.5))
    bars.spines["bottom"].set_visible(False)
    for label, colour in zip(bars.get_yticklabels(), colours.values(), strict=True):
        label.set_color(colour)
