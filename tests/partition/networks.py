"""Small piecewise-linear networks on inputs of shape (1, 5, 6), and a plain way to read them."""

import torch
from torch import nn
from torch.nn import functional

from analysis import models
from analysis.models.modules import PreActivationBlock

NETWORKS = {
    "mlp": lambda: models.build("mlp", (1, 5, 6), 3, width=12, depth=3, device="cpu"),
    "leaky with batch norm": lambda: nn.Sequential(
        *(nn.Flatten(), nn.Linear(30, 9), nn.BatchNorm1d(9), nn.LeakyReLU(0.1, inplace=True)),
        *(nn.Linear(9, 9), nn.LeakyReLU(), nn.Linear(9, 3)),
    ),
    "average pool": lambda: nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4, 5), nn.ReLU())
    ),
    "residual": lambda: nn.Sequential(nn.Conv2d(1, 2, 3, 2), models.ResidualBlock(2, 2, 1)),
    "residual with max pool": lambda: nn.Sequential(
        *(nn.Conv2d(1, 2, 2), nn.MaxPool2d(2), PreActivationBlock(2, 3, 1), nn.Flatten())
    ),
    "max pool": lambda: nn.Sequential(
        *(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 5), nn.ReLU())
    ),
    "padded max pool": lambda: nn.Sequential(
        nn.Conv2d(1, 1, 2), nn.MaxPool2d((3, 2), 2, padding=1, dilation=(1, 2), ceil_mode=True)
    ),
}


def random_network(name, seed):
    """The network in float64 with used batch statistics, and a random square."""
    torch.manual_seed(seed)
    model, square = NETWORKS[name]().double(), torch.randn(3, 1, 5, 6).double()
    model(torch.randn(8, 1, 5, 6).double())
    return model.eval().requires_grad_(False), square


def inputs_at(points, origin, u, v):
    return origin + torch.tensordot(torch.as_tensor(points), torch.stack([u, v]), dims=1)


def patterns(model, x):
    """Which units are on and which pool inputs win, read by plain hooks."""
    parts, hooks = [], []

    def read(layer, args):
        if isinstance(layer, nn.MaxPool2d):
            settings = (
                layer.kernel_size,
                layer.stride,
                layer.padding,
                layer.dilation,
                layer.ceil_mode,
            )
            parts.append(functional.max_pool2d_with_indices(args[0], *settings)[1].flatten(1))
        else:
            parts.append((args[0] > 0).flatten(1).long())

    for layer in model.modules():
        if isinstance(layer, nn.ReLU | nn.LeakyReLU | nn.MaxPool2d):
            hooks.append(layer.register_forward_pre_hook(read))
    model(x)
    for hook in hooks:
        hook.remove()
    return parts
