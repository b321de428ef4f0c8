"""How `forecast.rank_architectures` orders the networks of NAS-Bench-201 (Dong and Yang 2020).

python -m tests.benchmarks.nasbench TABLE.csv CIFAR10 [--use report] [--sample 500] [--best 200]

The table has a row for each cell: its string `cell`, `use`, the trained `accuracy`, and the scores
of rivals, such as `params` and `jacov`. CIFAR10 is anything that `data.load` takes.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import nn

from analysis import data, forecast


def convolution(before, after, kernel, stride=1):
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), layer, nn.BatchNorm2d(after))


OPERATIONS = {
    "skip_connect": lambda width: nn.Identity(),
    "nor_conv_1x1": lambda width: convolution(width, width, 1),
    "nor_conv_3x3": lambda width: convolution(width, width, 3),
    "avg_pool_3x3": lambda width: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
}


class Cell(nn.Module):
    """Each of three nodes sums its edges from the earlier ones, and the last is the output."""

    def __init__(self, cell, width):
        super().__init__()
        self.nodes = nn.ModuleList()
        for node in cell.split("+"):
            edges = (edge.split("~") for edge in node.strip("|").split("|"))
            made = {source: OPERATIONS[op](width) for op, source in edges if op != "none"}
            self.nodes.append(nn.ModuleDict(made))

    def forward(self, x):
        states = [x]
        for node in self.nodes:
            terms = [edge(states[int(source)]) for source, edge in node.items()]
            states.append(sum(terms[1:], terms[0]) if terms else x * 0)
        return states[-1]


class Reduction(nn.Module):
    def __init__(self, width):
        super().__init__()
        wider = 2 * width
        self.branch = nn.Sequential(convolution(width, wider, 3, 2), convolution(wider, wider, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(width, wider, 1, bias=False))

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def network(cell):
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)]
    for width in (16, 32, 64):
        layers += [Cell(cell, width) for _ in range(5)] + [Reduction(width)] * (width < 64)
    head = nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*layers, *head)


def scored(cells, examples):
    for cell in cells:
        started = time.perf_counter()
        found = forecast.rank_architectures({cell: partial(network, cell)}, examples, device="cpu")
        yield found.to_dataframe().assign(seconds=time.perf_counter() - started)


def compared(rows, rivals):
    """Spearman's ρ with the accuracy, and 95% intervals from resampling the cells for all alike."""
    names = ["score", *rivals]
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
    parser.add_argument("table")
    parser.add_argument("cifar10")
    parser.add_argument("--use", default="report")
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--best", type=int, default=200)
    parser.add_argument("--out", help="a CSV file for the scores")
    asked = parser.parse_args()
    table = pd.read_csv(asked.table, index_col="cell")
    table, rivals = table[table.use == asked.use], table.columns.drop(["use", "accuracy"])
    sets = {
        "A random sample": table.sample(asked.sample, random_state=0),
        "The most accurate": table.nlargest(asked.best, "accuracy"),
    }
    cells = pd.concat(sets.values()).index.unique()
    ours = pd.concat(scored(cells, data.load(asked.cifar10).standardised().train))
    if asked.out:
        ours.to_csv(asked.out)
    assert np.allclose(ours.parameters / 1e6, table.params[cells], atol=1e-5), "Other networks."
    for title, rows in sets.items():
        print(f"{title}, {len(rows)} cells\n{compared(rows.join(ours), rivals).round(3)}\n")
    print(
        f"On {torch.get_num_threads()} threads, a cell takes {ours.seconds.mean():.2f} s on "
        f"average, and at most {ours.seconds.max():.2f} s."
    )
