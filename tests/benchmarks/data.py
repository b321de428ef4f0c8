"""Loading a table, whose floor is the bare pandas read.

`python -m tests.benchmarks.data [WORD]` compares their CPU time and peak memory in fresh processes,
and each memory guard with the peak of the step that it guards, if that is over 30 MB.
It needs Linux.
"""

import ctypes
import multiprocessing
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from analysis import data
from analysis.data import containers
from tests.benchmarks.timing import Case, _high_water

READERS = {
    "csv": pd.read_csv,
    "tsv": partial(pd.read_csv, sep="\t", decimal=","),
    "parquet": pd.read_parquet,
    "feather": pd.read_feather,
    "xlsx": partial(pd.read_excel, engine="calamine"),
}


def table(kind, n):
    random = np.random.default_rng(0)
    words = np.array([f"word{i}" for i in range(900)])
    label = random.choice(["cat", "dog", "bird"], n)
    if kind == "texts":
        return pd.DataFrame({"text": map(" ".join, random.choice(words, (n, 40))), "label": label})
    frame = pd.DataFrame(random.normal(size=(n, 10))).add_prefix("x").assign(label=label)
    if kind == "mixed":
        frame = frame.round(3).mask(random.random(frame.shape) < [0.05] * 3 + [0] * 8)
        frame = frame.assign(id=np.arange(n), site=random.choice(words[:4], n))
    if kind == "categories":
        frame["site"] = random.choice(words, n)
    return frame.assign(label=random.normal(size=n)) if kind == "regression" else frame


def written(folder, kind, n, suffix):
    path, random = Path(folder, f"{kind}{n}.{suffix}"), np.random.default_rng(0)
    if kind == "images":
        pixels, y = random.integers(256, size=(n, 48, 48, 3), dtype=np.uint8), np.arange(n) % 2
        if suffix == "npz":
            np.savez(path, x=pixels, y=y)
        for i in range(n * (suffix != "npz")):
            (path / str(y[i])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[i]).save(path / str(y[i]) / f"{i}.bmp")
    elif suffix == "txt":
        path.write_text("\n".join(table(kind, n).text))
    elif suffix in ("csv", "tsv"):
        style = {"sep": "\t", "decimal": ","} if suffix == "tsv" else {}
        table(kind, n).to_csv(path, index=False, **style)
    elif suffix == "xlsx":
        table(kind, n).to_excel(path, index=False)
    else:
        getattr(table(kind, n), f"to_{suffix}")(path)
    return path


def load(path):
    return data.load(path, missing="impute", image_size="auto")


def cases(device):
    with tempfile.TemporaryDirectory() as folder:
        for n in (100_000, 1_000_000):
            path = written(folder, "numbers", n, "csv")
            label = f"Loading a CSV file, {n:,} rows of 10 numbers"
            yield Case(label, partial(load, path), partial(pd.read_csv, path))


def measured(function, small, path):
    """CPU seconds, peak bytes, and each guard's (request, estimate, peak until the next guard)."""
    warnings.simplefilter("ignore")
    function(small)  # Imports are not counted.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    steps = []

    def step(estimate, device, what, fix):
        if steps:
            steps[-1].append(_high_water())
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        steps.append([what.split()[0], estimate, _high_water()])

    containers.require_memory, started = step, time.process_time()
    step(0, None, "Start", "")
    function(path)
    seconds = time.process_time() - started
    step(0, None, "End", "")
    guards = [(what, estimate, peak - before) for what, estimate, before, peak in steps[1:-1]]
    return seconds, max(s[3] for s in steps[:-1]) - steps[0][2], guards


if __name__ == "__main__":
    runs = [(k, n, "csv") for k in ("numbers", "mixed") for n in (100_000, 1_000_000)]
    runs += [("numbers", 1_000_000, suffix) for suffix in ("tsv", "parquet", "feather")]
    runs += [("regression", 1_000_000, "csv"), ("numbers", 100_000, "xlsx")]
    runs += [("categories", 100_000, "csv"), ("texts", 100_000, "csv"), ("texts", 100_000, "txt")]
    runs += [("images", 10_000, "npz"), ("images", 10_000, "folder")]
    print("| Source | Seconds | Times pandas | Peak, MB | Times pandas | Guards over their peaks |")
    print("| --- " * 6 + "|")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["analysis.data", "analysis.models"])
    with processes.Pool(1, maxtasksperchild=1) as pool, tempfile.TemporaryDirectory() as folder:
        for kind, n, suffix in runs:
            if (sys.argv[1:] or [""])[0] in (label := f"{n:,} {kind}, {suffix}"):
                paths = [written(folder, kind, count, suffix) for count in (100, n)]
                functions = [load, *filter(None, [READERS.get(suffix)])]
                turns = [[pool.apply(measured, (f, *paths)) for f in functions] for _ in range(3)]
                (seconds, peak, guards), *others = map(min, zip(*turns, strict=True))
                bare = others and others[0]
                cells = [label, f"{seconds:.2f}", bare and f"{seconds / bare[0]:.1f}"]
                cells += [f"{peak / 1e6:,.0f}", bare and f"{peak / bare[1]:.1f}"]
                large = [(what, estimate / p) for what, estimate, p in guards if p > 3e7]
                cells.append(", ".join(f"{what} {ratio:.2f}" for what, ratio in large))
                print("|", " | ".join(cell or "" for cell in cells), "|", flush=True)
