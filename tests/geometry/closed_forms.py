"""Models whose geometry is known, shared by the tests and the benchmark."""

import numpy as np
from torch import nn


def relative_error(estimate, exact):
    return np.linalg.norm(np.asarray(estimate) - np.asarray(exact)) / np.linalg.norm(exact)


def lenet(activation=nn.ReLU):
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), activation(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), activation(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), activation(), nn.Linear(120, 84), activation(), nn.Linear(84, 2)),
    )


def lenet_geometry():
    """G of the ReLU LeNet on 1×32×32 as σ → 0, walking from the head back to the input."""
    b = np.eye(5)
    for _ in range(2):
        b = np.kron(b, np.ones((2, 2)) / 4)
        b = sum(np.pad(b, (shift, 4 - shift)) for shift in range(5))
    return np.kron(b, b) / (3 * 400 * 36) * 16 / (2 * 3 * 150) * 6 / (2 * 3 * 25)


def fixed_features(features, variance=1.0):
    """A factory for f = wᵀAx with A frozen, whose G is variance × AᵀA."""

    def make():
        frozen = nn.Linear(*features.T.shape, bias=False)
        frozen.weight = nn.Parameter(features, requires_grad=False)
        return nn.Sequential(frozen, gaussian_layer(len(features), 1, variance))

    return make


def gaussian_layer(before, after, variance):
    layer = nn.Linear(before, after, bias=False)
    nn.init.normal_(layer.weight, std=variance**0.5)
    return layer
