"""Print the table of docs/inspecting.md: how often is a model's score found without help?

python -m tests.benchmarks.feeding [FIRST_SEED [CASES]]

The search was designed on seeds below 2000.
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.nn.functional import interpolate
from torchvision import transforms

from analysis import data, inspect
from analysis.inspection import inspecting
from tests.inspection import folders

OUTCOMES = "Exact", "Within a point", "Refused", "Further off"


def clothes(n, n_classes, size):
    images = data.load("fashion-mnist-14").train
    images = images[torch.isin(images.y, torch.randperm(10)[:n_classes])][:n]
    tinted = interpolate(images.x, size, mode="bilinear") * (0.5 + torch.rand(n, 3, 1, 1) / 2)
    return tinted, images.y.unique(return_inverse=True)[1]


def error(root, is_usual):
    """Of one random case, against a plain loop. None if it is refused."""
    kind, size = random.choice(["mlp", "conv", "norm", "pooled"]), random.sample(range(8, 48), 2)
    names = folders.NAMINGS[random.choice([*folders.NAMINGS])](random.choice([2, 5, 10]))
    images = random.choice([folders.patterns, clothes])(800, len(names), size)
    folders.save_splits(root, *images, names, 600)
    steps = [transforms.Resize([random.randrange(8, 30)] * 2)] if kind == "mlp" else []
    order = None if names[0].isdecimal() else random.sample(range(len(names)), len(names))
    normalisation = random.choice([*folders.NORMALISATIONS])
    if not is_usual:
        normalisation = tuple(tuple(random.uniform(0.1, 0.7) for _ in "rgb") for _ in "ms")
    model, right = folders.trained_on(root, kind, normalisation, steps, order, n_steps=400)
    try:
        return abs(inspect(model, root, n_points=8)["performance"].test_accuracy.item() - right)
    except ValueError:
        return None


def main(first=2000, n=100):
    inspecting.READINGS = {"performance": inspecting.READINGS["performance"]}
    print("| Normalisation |", " | ".join(OUTCOMES), "| Worst, in points |")
    print("| --- " * 6 + "|")
    for name, seeds in {"Usual": range(n), "Random": range(n, n + n // 2)}.items():
        errors = []
        for seed in seeds:
            random.seed(first + seed)
            torch.manual_seed(first + seed)
            with tempfile.TemporaryDirectory() as root:
                errors.append(error(Path(root), name == "Usual"))
        counts = Counter(
            2 if e is None else 0 if e < 1e-9 else 1 if e < 0.011 else 3 for e in errors
        )
        cells = [name, *(counts[i] for i in range(4)), f"{100 * max(e or 0 for e in errors):.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
