"""Speed of one gradient measurement, against its bare passes and a peer in the same run.

python -m tests.benchmarks.gradients [THREADS]

The Gram matrix is compared with torchjd's if that is installed: pip install torchjd
"""

import copy
from functools import partial

import torch
from torch.nn.functional import cross_entropy

from analysis import gradients, models
from analysis.runtime import seeded
from tests.benchmarks.timing import race, set_up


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


def measurement(name, model, draw, sizes, rounds):
    samples, parameters = [(draw(n), torch.randint(5, (n,))) for n in sizes], [*model.parameters()]
    model.eval()

    def bare():
        return [torch.autograd.grad(cross_entropy(model(x), y), parameters) for x, y in samples]

    ours = partial(gradients.gradient_bias, model, cross_entropy, *samples, batch_size=max(sizes))
    peer = peer_gram(model, samples)
    times = race({"ours": ours, "bare": bare} | ({"peer": peer} if peer else {}), rounds)
    line = (
        f"{name}, {sizes[0]} + {sizes[1]} examples: bare passes {1e3 * times['bare']:.1f} ms, "
        f"ours {1e3 * times['ours']:.1f} ms, {times['ours'] / times['bare']:.2f} times that"
    )
    if peer:
        theirs = peer().double()[[0, 0, 1], [0, 1, 1]]
        error = abs(ours().products.sum("layer").values / theirs.numpy() - 1).max()
        line += (
            f"; {times['peer'] / times['ours']:.2f} times as fast as torchjd, within {error:.0e}"
        )
    print(line)


if __name__ == "__main__":
    set_up()
    with seeded(0):
        for name in ("mlp", "cnn", "resnet", "small_vit"):
            model = models.build(name, (3, 16, 16), 5, width=64, depth=3, device="cpu")
            measurement(name, model, lambda n: torch.randn(n, 3, 16, 16), (300, 200), rounds=15)
        for make in (models.LSTM, models.Transformer):
            model = make(101, 5, depth=1, padding=0)
            measurement(
                make.__name__, model, lambda n: torch.randint(1, 101, (n, 12)), (300, 200), 15
            )
        model = models.build("mlp", (3, 32, 32), 5, width=256, depth=7, device="cpu")
        measurement("mlp of 7 x 256", model, lambda n: torch.randn(n, 3, 32, 32), (1024, 1024), 7)
        model = models.build("resnet18", (3, 32, 32), 5, device="cpu")
        measurement("resnet18", model, lambda n: torch.randn(n, 3, 32, 32), (16, 16), rounds=2)
