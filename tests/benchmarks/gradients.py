"""The floor is the two forward and backward passes, and the gradients' three inner products."""

import copy
from functools import partial

import torch
from torch.nn.functional import cross_entropy

from analysis import gradients
from tests.benchmarks.timing import Case, build, examples


def peer_gram(model, samples):
    try:
        from torchjd.autogram import Engine
    except ImportError:
        return None
    twin = copy.deepcopy(model)  # The engine leaves its hooks in the model.
    engine = Engine(twin, batch_dim=None)
    return lambda: engine.compute_gramian(
        torch.stack([cross_entropy(twin(x), y) for x, y in samples])
    )


def measurement(name, model, samples):
    def floor():
        a, b = (
            torch.autograd.grad(cross_entropy(model(x), y), [*model.parameters()])
            for x, y in samples
        )
        return [
            sum(u.ravel() @ v.ravel() for u, v in zip(*pair, strict=True))
            for pair in [(a, a), (a, b), (b, b)]
        ]

    size = len(samples[0][0])
    ours = partial(gradients.gradient_bias, model.eval(), cross_entropy, *samples)
    peers = [*filter(None, [peer_gram(model, samples)])]
    return Case(f"Gradient bias, {name}, 2 × {size:,} examples", ours, floor, "torchjd", peers)


def cases(device):
    for name, usual in [("mlp", 500), ("cnn", 500), ("resnet18", 16)]:
        for n in (usual, 10 * usual):
            yield measurement(name, build(name, device), [examples(n, device) for _ in range(2)])
