"""What the benchmarks share."""

import os
import resource
import sys
import time

import torch


def set_up():
    """No progress bars, and as many threads as the command line says."""
    os.environ["ANALYSIS_PROGRESS"] = "0"
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")


def timed(function, repeats=1):
    """The last result and the best time."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
    return result, min(times)


def race(functions, rounds):
    """The best time of each. They take turns, so that a busy spell slows all of them alike."""
    times = [[timed(function)[1] for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(min, zip(*times, strict=True)), strict=True))


def peak_gigabytes():
    """Of this process, since it began."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
