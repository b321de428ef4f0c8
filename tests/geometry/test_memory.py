import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from analysis import geometry, runtime
from analysis.geometry import matrices
from analysis.runtime import CPU
from tests.benchmarks.timing import _with_peak

# Below 32 MB, glibc keeps freed matrices, and the peak varies from run to run.
SIZE, LARGE = 3072, 3 * 224 * 224
SMALL_MODEL, LARGE_MODEL = partial(nn.Linear, SIZE, 2), partial(nn.Linear, LARGE, 2)
X = torch.eye(64, SIZE)
REQUESTS = {
    "G": lambda: geometry.average_geometry(SMALL_MODEL, (SIZE,), n_models=600, device="cpu"),
    "Δ": lambda: geometry.geometry_evolution(SMALL_MODEL, X, n_models=20, device="cpu"),
    "Gᵗ": lambda: geometry.geometry_at(SMALL_MODEL(), (SIZE,)),
    "S": lambda: geometry.data_matrix(X),
    "top": lambda: geometry.top_directions(LARGE_MODEL, (LARGE,), 2, n_models=130, device="cpu"),
}


def estimate_and_peak(name):
    estimates = []
    matrices.require_memory = runtime.require_memory = lambda n, *_: estimates.append(n)
    peak, _ = _with_peak(REQUESTS[name], CPU)
    return estimates[0], peak


@pytest.mark.parametrize("name", REQUESTS)
def test_the_estimate_lies_just_above_the_peak(name):
    """In a new process, since the peak depends on the heap that earlier tests left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        estimate, peak = fresh.submit(estimate_and_peak, name).result()
    if not peak:
        pytest.skip("The peak is known only on Linux.")
    assert peak <= estimate <= 1.5 * peak
