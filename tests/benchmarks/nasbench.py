"""How `forecast.rank_architectures` orders the networks of a published search space.

python -m tests.benchmarks.nasbench SPACE TABLE.csv CIFAR10 [--use report] [--sample 500]

SPACE is nasbench201, macro or darts. The table's first column is each network's code. It also has
the trained `accuracy`, and `use`, which says "choose" or "report". CIFAR10 is anything that
`data.load` takes. The rivals are written from their papers.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import nn

from analysis import data, forecast, runtime
from tests.benchmarks.spaces import SPACES


@torch.no_grad()
def swap(network, images):
    """The number of different on-off patterns that units have over 16 images (Peng et al. 2024)."""
    patterns, bits = [], 2.0 ** torch.arange(16)

    def note(module, inputs, output):
        patterns.append(bits @ output.flatten(1).sign())

    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight)
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(note)
    network(images[:16])
    return len(torch.cat(patterns).unique())


@torch.no_grad()
def meco(network):
    """The sum of each module's smallest eigenvalue of its channels' correlations, on one picture of
    noise (Jiang et al. 2023)."""
    smallest = []

    def note(module, inputs, output):
        # With no more places than channels, that eigenvalue is 0.
        if isinstance(output, torch.Tensor) and output[0, 0].numel() > output.shape[1]:
            correlations = output[0].flatten(1).corrcoef().nan_to_num(0, 0, 0)
            smallest.append(torch.linalg.eigvalsh(correlations.double())[0].item())

    for module in network.modules():
        module.register_forward_hook(note)
    network(torch.randn(1, 3, 64, 64))
    return sum(smallest)


def scored(make, examples):
    ours = forecast.rank_architectures({"": make}, examples, device="cpu").to_pandas().iloc[0]
    with runtime.seeded(0):
        return {**ours, "SWAP": swap(make(), examples.sample(16, 0).x), "MeCo": meco(make())}


def compared(rows, names):
    """Spearman's ρ with the accuracy, and 95% intervals from resampling the rows for all alike."""
    values = rows[[*names, "accuracy"]].to_numpy()

    def correlations(chosen):
        return np.corrcoef(rankdata(values[chosen], axis=0).T)[-1, :-1]

    draws = np.random.default_rng(0).integers(len(rows), size=(2000, len(rows)))
    resampled, whole = np.array([*map(correlations, draws)]), correlations(slice(None))
    ends = np.quantile(resampled, [0.025, 0.975], axis=0)
    leads = np.quantile(resampled[:, :1] - resampled, [0.025, 0.975], axis=0)
    columns = ["ρ", "low", "high", "our lead", "lead low", "lead high"]
    return pd.DataFrame(np.vstack([whole, ends, whole[0] - whole, leads]).T, names, columns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", choices=SPACES)
    parser.add_argument("table")
    parser.add_argument("cifar10")
    parser.add_argument("--use", default="report")
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--out", help="a CSV file for the scores")
    asked = parser.parse_args()
    table = pd.read_csv(asked.table, converters={0: str})
    table = table[table.use == asked.use].sample(asked.sample, random_state=0)
    examples = data.load(asked.cifar10).standardised().train
    found = [scored(partial(SPACES[asked.space], code), examples) for code in table.iloc[:, 0]]
    rows = pd.DataFrame(found).assign(accuracy=table.accuracy.values)
    if asked.out:
        rows.to_csv(asked.out)
    names = ["score", "parameters", "operations", "SWAP", "MeCo"]
    print(compared(rows, names).round(3))
    best = rows[rows.accuracy >= rows.accuracy.quantile(0.8)]
    print(f"Among the most accurate fifth:\n{compared(best, names).round(3)}")
