"""Each memory guard's estimate beside the real peak, on Linux and a CPU.

python -m tests.benchmarks.guards [--only WORD]

The peak is the growth of the resident set from the guard's check to the end of the call, in a
fresh process. The exit status is 1 if an estimate is below it.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import features, guidance, models, partition, runtime
from analysis.cache.store import Store
from analysis.notebook.setting import Setting
from tests.benchmarks.timing import _high_water


def mlp(*widths):
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def compared(depth_a, depth_b, n, batches, width=16):
    a, b = (mlp(16, width, *[16] * (depth - 1)) for depth in (depth_a, depth_b))
    return partial(guidance.compare_layers, a, b, torch.randn(batches * n, 16), batch_size=n)


def compared_on_images(name, size, n):
    a, b = (models.build(name, (3, size, size), 10, device="cpu") for _ in range(2))
    return partial(guidance.compare_layers, a, b, torch.randn(2 * n, 3, size, size), batch_size=n)


def compared_on_sequences(length, n):
    layer = partial(nn.TransformerEncoderLayer, 256, 4, 1024, batch_first=True)
    a, b = (nn.Sequential(layer(), layer()) for _ in range(2))
    return partial(guidance.compare_layers, a, b, torch.randn(2 * n, length, 256), batch_size=n)


def layers_read(function, depth, width, n):
    pair = torch.randn(n, 8), torch.arange(n) % 3
    data = [pair] * (2 if function is guidance.linear_probes else 1)
    return partial(function, mlp(8, *[width] * depth), *data, n_examples=n)


def read_out(n_models, width, n):
    networks = [mlp(4, width, 3) for _ in range(n_models)]
    return partial(features.components.read_out_all, networks, torch.randn(n, 4), 1024)


def interaction(n_models, k, n):
    return partial(features.interaction_tensor, [*torch.randn(n_models, n, k + 5)], k=k)


def expanded(n_models, n, n_features):
    cluster = ("model", "component"), np.tile(np.arange(n_features), (n_models, 1))
    active = ("model", "example", "component"), np.ones((n_models, n, n_features), bool)
    tensor = xr.Dataset({"cluster": cluster, "active": active}, {"feature": range(n_features)})
    return partial(features.expand, tensor)


def maps(width, outputs):
    plane = 5 * torch.eye(3)
    return partial(partition.slice_partition, mlp(3, width, outputs), *plane, maps=True)


def from_a_layer(at):
    values = dict.fromkeys(["labels", "image_size", "text_length", "tokenizer", "weights", "task"])
    values |= {"series": False, "input_scale": "auto"}
    values |= {"dataset": "fashion-mnist-14", "model": "cnn", "device": "cpu", "seed": 0, "at": at}
    p = Setting(values, Store(None), {}, [])
    return lambda: p.data


CASES = {
    "compare_layers, 2 and 2 layers, one batch of 2,048": (compared, 2, 2, 2048, 1),
    "compare_layers, 20 and 20 layers, batches of 1,024": (compared, 20, 20, 1024, 3),
    "compare_layers, 40 and 2 layers, batches of 768": (compared, 40, 2, 768, 2),
    "compare_layers, 2 and 40 layers, batches of 768": (compared, 2, 40, 768, 2),
    "compare_layers, cnn on 64 × 64": (compared_on_images, "cnn", 64, 256),
    "compare_layers, resnet18 on 48 × 48": (compared_on_images, "resnet18", 48, 128),
    "compare_layers, small_vit on 64 × 64": (compared_on_images, "small_vit", 64, 512),
    "compare_layers, transformers on 128 positions": (compared_on_sequences, 128, 128),
    "compare_layers, wide MLPs": (compared, 3, 3, 256, 2, 60_000),
    "layer_dimensions, 1 wide layer": (layers_read, guidance.layer_dimensions, 1, 40_000, 300),
    "layer_dimensions, 12 layers": (layers_read, guidance.layer_dimensions, 12, 128, 30_000),
    "linear_probes, 1 wide layer": (layers_read, guidance.linear_probes, 1, 20_000, 300),
    "linear_probes, 1 square layer": (layers_read, guidance.linear_probes, 1, 2000, 2000),
    "linear_probes, 12 layers": (layers_read, guidance.linear_probes, 12, 128, 20_000),
    "read_out, 1 model": (read_out, 1, 512, 100_000),
    "read_out, 8 models": (read_out, 8, 256, 40_000),
    "read_out, 4 wide models": (read_out, 4, 10_000, 4000),
    "interaction_tensor, many components": (interaction, 100, 50, 500),
    "interaction_tensor, many examples": (interaction, 20, 20, 50_000),
    "expand": (expanded, 10, 50_000, 400),
    "slice_partition with maps": (maps, 100, 4000),
    "the outputs of a layer as data": (from_a_layer, "conv1"),
}


def measured(label):
    """The first estimate that the call makes, and the peak that follows it."""
    make, *sizes = CASES[label]
    seen = []

    def note(n_bytes, *others):
        if not seen:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            seen.extend([n_bytes, _high_water()])

    with runtime.seeded(0), warnings.catch_warnings(action="ignore"):
        call = make(*sizes)
        for name, module in list(sys.modules.items()):
            if "require_memory" in vars(module) and not name.startswith("analysis.data"):
                module.require_memory = note
        call()
    return seen[0], _high_water() - seen[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose task contains this")
    labels = [label for label in CASES if parser.parse_args().only in label]
    os.environ["ANALYSIS_PROGRESS"] = "0"
    torch.set_num_threads(1)
    print("| Task | Estimate, MB | Peak, MB | Ratio |\n" + "| --- " * 4 + "|")
    ratios = []
    for label in labels:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            estimate, peak = fresh.submit(measured, label).result()
        ratios.append(estimate / peak)
        print(
            f"| {label} | {estimate / 1e6:,.0f} | {peak / 1e6:,.0f} | {ratios[-1]:.2f} |",
            flush=True,
        )
    raise SystemExit(min(ratios) < 1)
