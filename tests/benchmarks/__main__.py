"""Print the table of docs/measurements.md.

python -m tests.benchmarks [--device cuda] [--threads 1] [--only WORD]

Two baselines are other packages, and are left out unless installed: torch-cka and torchjd.
"""

import argparse
import os
import warnings

import torch

from analysis.runtime import resolve_device, seeded
from tests.benchmarks import (
    data,
    features,
    geometry,
    gradients,
    guidance,
    inspection,
    partition,
    training,
)
from tests.benchmarks.timing import measure

INSTRUMENTS = [training, geometry, partition, guidance, features, gradients]


def measured(module, device, only=""):
    with seeded(0, device), warnings.catch_warnings(action="ignore"):
        for case in module.cases(device):
            if only in case.label:
                yield case, *measure(case, device)


def table(device, only=""):
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} thread(s)\n")
    print("| Task | Ours, s | Times its floor | Baseline | Times as fast | Peak memory, MB |")
    print("| --- " * 6 + "|")
    for module in [*INSTRUMENTS, inspection, data]:
        for case, ours, floor, baseline, peak in measured(module, device, only):
            cells = [case.label, f"{ours:.3g}", floor and f"{ours / floor:.2f}"]
            cells += [baseline and case.baseline, baseline and f"{baseline / ours:.1f}"]
            cells.append(peak is not None and f"{peak / 1e6:,.0f}")
            print("|", " | ".join(cell or "" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", default="", help="the rows whose task contains this")
    given = parser.parse_args()
    os.environ["ANALYSIS_PROGRESS"] = "0"
    torch.set_num_threads(given.threads)
    table(resolve_device(given.device), given.only)
