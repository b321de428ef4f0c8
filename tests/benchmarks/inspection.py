"""The floor is a plain forward pass of the test examples."""

from functools import partial

import torch
import torchvision
from torch import nn

import analysis
from analysis import forecast
from tests.benchmarks.timing import Case


@torch.no_grad()
def forward(members, x):
    for model in members:
        for batch in x.split(32):
            model(batch.to(next(model.parameters()).device))


def inspection(device, n=500, side=96):
    """`n_points` is what ResNet-18 gets at 224 pixels, so that the work is shared out as there."""
    model = torchvision.models.resnet18(num_classes=10).to(device).eval()
    test, train = ((torch.rand(n, 3, side, side), torch.arange(n) % 10) for _ in range(2))
    for label, given in [("", None), (f" and {n} for training", train)]:
        yield Case(
            f"inspect, ResNet-18, {n} test images of {side} × {side}{label}",
            partial(analysis.inspect, model, test, train=given, n_points=55),
            partial(forward, [model], test[0]),
        )


def estimates(device, n=10_000, n_classes=1000):
    """Each model names the nearest of its own noisy copies of the classes' centres."""
    centres, y = torch.randn(n_classes, 64), torch.arange(n) % n_classes
    known, new = (centres[y] + noise * torch.randn(n, 64) for noise in (1.6, 1.9))
    members = [nn.Linear(64, n_classes) for _ in range(5)]
    for model in members:
        own = centres + 0.3 * torch.randn_like(centres)
        model.weight.data, model.bias.data = own / 3, -own.square().sum(1) / 6
        model.to(device)
    for name, some in [("one model", members[:1]), ("five models", members)]:
        yield Case(
            f"Accuracy without labels, {name}, {n:,} examples of {n_classes:,} classes",
            partial(forecast.estimate_accuracy, some, (known, y), new),
            partial(forward, some, torch.cat([known, new])),
        )


def cases(device):
    yield from inspection(device)
    yield from estimates(device)
