"""Print the tables of docs/guidance.md: is default guidance ever clearly worse than none?

python -m tests.benchmarks.safeguard [depths] [forms] [--only TARGET ...]

It is clearly worse if its mean test score over the three seeds is lower by more than 0.05.
The safeguard's constants were chosen on seeds from 100, other widths and other test images.
"""

import argparse
import os
import time
from functools import cache, partial
from statistics import mean

import torch
from torch import nn
from torch.nn.functional import mse_loss

from analysis import data, guidance, models, training
from analysis.runtime import seeded

CLEARLY = 0.05
SEEDS = 0, 1, 2
RATES = {"adam": 2e-3, "sgd": 0.02}


def mlp(depth, outputs=10, bias=True):
    layers = [nn.Flatten()]
    for before in [196] + [48] * (depth - 1):
        layers += [nn.Linear(before, 48, bias), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(48, outputs))


def cnn(depth):
    layers = [nn.Conv2d(1, 16, 5, stride=3), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


class Transformer(nn.Module):
    """Torch's own post-norm layers, on the four quarters of an image."""

    def __init__(self, depth):
        super().__init__()
        self.patches = nn.Conv2d(1, 24, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(4, 24))
        layer = partial(nn.TransformerEncoderLayer, 24, 2, 48, dropout=0, batch_first=True)
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.layers(self.patches(x).flatten(2).mT + self.positions).mean(1))


def zoo(name, **design):
    return models.build(name, (1, 14, 14), 10, device="cpu", **design)


TARGETS = {f"MLP {depth}": partial(mlp, depth) for depth in (2, 6, 12, 24)}
TARGETS |= {f"CNN {depth}": partial(cnn, depth) for depth in (2, 8, 24)}
TARGETS |= {f"Transformer {depth}": partial(Transformer, depth) for depth in (2, 6, 24)}
TARGETS["MLP 12, no biases"] = partial(mlp, 12, bias=False)
TARGETS["MLP 4, regression"] = partial(mlp, 4, outputs=1)
TARGETS["deep_fcn"] = partial(zoo, "deep_fcn")


def gram_error(ours, theirs):
    """A user's metric that follows the scale of both layers, and has no lower bound."""
    return -mse_loss(ours @ ours.T, theirs @ theirs.T)


FORMS = {name: {"metric": name} for name in guidance.METRICS if name != "cka"}
FORMS["A function"] = {"metric": gram_error}
FORMS["Untrained guide"] = {"guide": "untrained"}
FORMS["Large guide"] = {"guide": "large"}
FORMS["Large guide, SGD"] = {"guide": "large", "optimizer": "sgd"}
FORM_TARGETS = ["MLP 2", "MLP 12", "CNN 8", "Transformer 2"]


@cache
def images(is_regression=False):
    loaded = data.load("fashion-mnist-14").standardised()
    splits = loaded.train[:20000], loaded.test[1000:3000]
    if is_regression:  # Small targets, so that the loss is far below the penalty.
        return [
            (s.x, 0.05 * s.x[:, 0, :7].mean((1, 2)) * s.x[:, 0, 7:].mean((1, 2))) for s in splits
        ]
    return splits


@cache
def guide_of(kind):
    with seeded(7):
        network = zoo("deep_fcn", depth=30) if kind == "large" else zoo("cnn")
    if kind == "trained":
        training.train(network, images()[0], steps=300, lr=3e-3)
    return network


@cache
def score(name, seed, optimizer="adam", guide=None, kaiming=False, **options):
    with seeded(seed):
        target = TARGETS[name]()
        for layer in target.modules():
            if kaiming and isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    train, test = images(is_regression := "regression" in name)
    guided = guide and guidance.Guidance(target, guide_of(guide), **options)
    budget = {"steps": 300, "lr": RATES[optimizer], "schedule": "trapezoid"}
    training.train(target, train, optimizer=optimizer, guided=guided, seed=seed, **budget)
    return training.evaluate(target, test)["r2" if is_regression else "accuracy"]


def mean_score(name, **arm):
    return mean(score(name, seed, **arm) for seed in SEEDS)


def against_none(name, optimizer="adam", guide="trained", **options):
    """The guided score, in bold if it is clearly worse."""
    guided = mean_score(name, optimizer=optimizer, guide=guide, **options)
    is_safe = guided >= mean_score(name, optimizer=optimizer) - CLEARLY
    return f"{guided:.2f}" if is_safe else f"**{guided:.2f}**"


def print_row(*cells):
    texts = [cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def depths(only):
    arms = [
        "None",
        "Kaiming",
        "The paper's",
        "Default",
        "SGD: none",
        "SGD: Kaiming",
        "SGD: default",
    ]
    print_row("Target", *arms)
    print_row(*["---"] * (1 + len(arms)))
    for name in only or TARGETS:
        adam, sgd = (
            [mean_score(name, optimizer=rule), mean_score(name, optimizer=rule, kaiming=True)]
            for rule in RATES
        )
        adam += [against_none(name, safeguard=False), against_none(name)]
        print_row(name, *adam, *sgd, against_none(name, "sgd"))


def forms(only):
    print_row("Target", *FORMS)
    print_row(*["---"] * (1 + len(FORMS)))
    for name in only or FORM_TARGETS:
        print_row(name, *(against_none(name, **form) for form in FORMS.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["depths", "forms"])
    parser.add_argument("--only", nargs="+", choices=TARGETS)
    given = parser.parse_args()
    os.environ["ANALYSIS_PROGRESS"] = "0"
    torch.set_num_threads(1)
    for table in given.tables:
        {"depths": depths, "forms": forms}[table](given.only)
        print()
    print(f"{time.process_time() / 60:.1f} minutes of CPU time, torch {torch.__version__}")
