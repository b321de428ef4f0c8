"""Speed of the partition instruments, against a plain baseline in the same run.

python -m tests.benchmarks.partition [THREADS]
"""

from functools import partial
from itertools import chain, pairwise

import torch
from torch import nn

from analysis import models, partition
from analysis.runtime import seeded
from tests.benchmarks.timing import peak_gigabytes, race, set_up, timed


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
def by_storing_signs(model, x, radius, frame, batch_size):
    """Run every vertex through the model, keep all pre-activations, then compare their signs."""
    steps, counts = radius * torch.cat([frame, -frame]).reshape(-1, *x.shape[1:]), []
    for points in x.split(batch_size):
        z, stored = (points[:, None] + steps).flatten(0, 1), []
        for layer in model:
            stored += [z] * isinstance(layer, nn.ReLU)
            z = layer(z)
        signs = [z.reshape(len(points), len(steps), -1).sign() for z in stored]
        counts.append(torch.stack([(s[:, 1:] != s[:, :1]).any(1).sum(1) for s in signs], dim=1))
    return torch.cat(counts).numpy()


def memory():
    model, peaks = mlp(), {}
    for n in (1_000, 10_000, 100_000):
        stream = (torch.rand(250, 784) for _ in range(n // 250))
        partition.local_complexity(model, stream, radius=0.05)
        peaks[n] = peak_gigabytes()
    print("Peak memory:", ", ".join(f"{gb:.3f} GB after {n:,} points" for n, gb in peaks.items()))


def complexity(name, model, shape, batch_sizes):
    with seeded(0):
        x = torch.rand(shape)
    frame = partition.random_frame(25, x[0].numel()).float()
    baseline = partial(by_storing_signs, model, radius=0.05, frame=frame)
    ours = partial(partition.local_complexity, model, radius=0.05, directions=frame)
    rivals = {n: partial(baseline, x, batch_size=n) for n in batch_sizes}
    times = race({"ours": partial(ours, x), **rivals}, rounds=5)
    best = min(batch_sizes, key=times.get)
    slow, fast, counted = times[best], times["ours"], ours(x)
    # Float32 rounds the two differently, so a unit that all but touches a vertex may go either way.
    rounded = abs(counted.crossings - baseline(x, batch_size=best)).sum().item()
    model.double()
    exact = baseline(x.double(), frame=frame.double(), batch_size=best)
    assert (ours(x.double(), directions=frame.double()).crossings == exact).all()
    print(
        f"Local complexity, {name}, {len(x):,} points: stored signs {slow:.3f} s (batch {best}), "
        f"ours {fast:.3f} s, {slow / fast:.2f} times as fast; counts equal in float64, and "
        f"{rounded} of {exact.sum():,} apart in float32"
    )


def exact_slice():
    with seeded(0):
        square = partition.plane_through(torch.rand(3, 784))[:3]
    model = mlp()
    regions, seconds = timed(lambda: partition.slice_partition(model, *square), 5)
    count = regions.sizes["region"]
    print(f"Slice of a 3 x 200 MLP: {count:,} regions, {count / seconds:,.0f} a second")


if __name__ == "__main__":
    set_up()
    memory()  # First, so that the process's peak memory is its own.
    complexity("784-200-200-200-10", mlp(), (1000, 784), [8, 16, 32, 64, 128, 256])
    complexity("3-layer CNN", cnn(), (64, 3, 32, 32), [1, 2, 4, 8])
    exact_slice()
