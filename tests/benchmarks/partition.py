"""The floor of local complexity is a forward pass of every vertex, in chunks of the best size."""

from functools import partial
from itertools import chain, pairwise

import torch
from torch import nn

from analysis import models, partition
from analysis.runtime import seeded
from tests.benchmarks.timing import Case, build, examples


def mlp():
    with seeded(0):
        return models.build("mlp", (784,), 10, width=200, depth=3, device="cpu")


def cnn():
    with seeded(0):
        stages = [
            (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))
            for before, after in pairwise([3, 16, 32, 64])
        ]
        return nn.Sequential(*chain(*stages), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


@torch.no_grad()
def over_vertices(model, x, frame, batch_size, store):
    """Run the model on every vertex. With `store`, keep each ReLU's input and compare signs."""
    steps, stored, counts = 0.05 * torch.cat([frame, -frame]).reshape(-1, *x.shape[1:]), [], []
    relus = [module for module in model.modules() if store and isinstance(module, nn.ReLU)]
    hooks = [relu.register_forward_pre_hook(lambda _, z: stored.append(z[0])) for relu in relus]
    for points in x.split(batch_size):
        model((points[:, None] + steps).flatten(0, 1))
        signs = [z.reshape(len(points), len(steps), -1).sign() for z in stored]
        counts += [(s[:, 1:] != s[:, :1]).any(1).sum() for s in signs]
        stored.clear()
    for hook in hooks:
        hook.remove()
    return sum(counts)


def complexity(name, model, x, batch_size):
    frame = partition.random_frame(25, x[0].numel()).float().to(x.device)
    ours = partial(partition.local_complexity, model.eval(), radius=0.05, directions=frame)
    plain = partial(
        over_vertices, model, frame=frame, batch_size=batch_size * (1 if x.is_cpu else 64)
    )
    found, expected = ours(x[:2]).crossings.sum().item(), plain(x[:2], store=True).item()
    assert abs(found - expected) <= 2 + expected / 100  # A unit may all but touch a vertex.
    return Case(
        f"Local complexity, {name}, {len(x):,} points",
        partial(ours, x),
        partial(plain, x, store=False),
        "Stored signs",
        [partial(plain, x, store=True)],
    )


def cases(device):
    for name, usual, best_batch in [("mlp", 1000, 32), ("cnn", 200, 8), ("resnet18", 2, 1)]:
        for n in (usual, 10 * usual):
            yield complexity(name, build(name, device), examples(n, device)[0], best_batch)
    x = torch.rand(64, 3, 32, 32, device=device)
    yield complexity("three convolutions at 3×32×32", cnn().to(device), x, 2)
    with seeded(0):
        square = partition.plane_through(torch.rand(3, 784))[:3]
    cut = partial(partition.slice_partition, mlp().to(device), *square)
    yield Case(f"Exact slice, a 3 × 200 MLP, {cut().sizes['region']:,} regions", cut)
