"""Speed and memory of the feature instruments, against a loop or a floor in the same run.

python -m tests.benchmarks.features [THREADS]
"""

import multiprocessing
from functools import partial

import torch

from analysis import features, models
from analysis.runtime import seeded
from tests.benchmarks.timing import peak_gigabytes, race, set_up


def ensemble(width):
    members = [models.build("mlp", (196,), 10, width=width, device="cpu") for _ in range(20)]
    data = torch.randn(40_000, 196), torch.randint(10, (40_000,))
    train = partial(features.train_ensemble, members, data, steps=100, optimizer="sgd", lr=0.01)
    times = race({way: partial(train, stacked=way) for way in (True, False)}, rounds=3)
    print(
        f"20 MLPs of width {width}, 100 steps: loop {times[False]:.2f} s, stacked "
        f"{times[True]:.2f} s, {times[False] / times[True]:.1f} times as fast"
    )


def products(activations, axes):
    """Each model's covariance and scores, and the correlations of all scores."""
    scores = torch.cat([(h.T @ h, h @ axes)[1] for h in activations], dim=1)
    return scores.T @ scores


def tensor(n_examples, rounds):
    set_up()
    with seeded(0):
        features.interaction_tensor(torch.randn(3, 200, 60))  # Loads the libraries.
        common = torch.randn(n_examples, 64)
        activations = [(common @ torch.randn(64, 512)).relu_() for _ in range(20)]
    before = peak_gigabytes()
    ours = partial(features.interaction_tensor, activations)
    ours()
    extra = peak_gigabytes() - before
    times = race(
        {"ours": ours, "floor": partial(products, activations, torch.randn(512, 50))}, rounds
    )
    print(
        f"Tensor of 20 x {n_examples:,} x 512: its products {times['floor']:.2f} s, ours "
        f"{times['ours']:.2f} s, {times['ours'] / times['floor']:.2f} times that; "
        f"{extra:.2f} GB beyond the input"
    )


if __name__ == "__main__":
    for size in [(10_000, 3), (30_000, 1), (100_000, 1)]:  # Each with a peak memory of its own.
        process = multiprocessing.get_context("spawn").Process(target=tensor, args=size)
        process.start()
        process.join()
    set_up()
    with seeded(0):
        ensemble(32)
        ensemble(128)
        ensemble(512)
