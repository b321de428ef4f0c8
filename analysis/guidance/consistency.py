"""Do two models fail on the same examples?"""

import math
import warnings
from typing import Any

import numpy as np

from analysis.probing import as_tensor
from analysis.runtime import to_numpy


def error_consistency(correct_a: Any, correct_b: Any) -> float:
    """Cohen's κ between two right-or-wrong vectors (Geirhos et al. 2020).

    0 is what independent errors give at these accuracies, and 1 needs equal accuracies.
    """
    a, b = to_numpy(as_tensor(correct_a, "correct_a")), to_numpy(as_tensor(correct_b, "correct_b"))
    if a.ndim != 1 or a.shape != b.shape or not a.size:
        raise ValueError(f"Give one entry per example in both, not shapes {a.shape} and {b.shape}.")
    if not np.isin([a, b], (0, 1)).all():
        raise ValueError("The entries must be true or false. Pass `predictions == labels`.")
    accuracy_a, accuracy_b = a.mean(dtype=float), b.mean(dtype=float)
    expected = accuracy_a * accuracy_b + (1 - accuracy_a) * (1 - accuracy_b)
    if expected == 1:
        warnings.warn("Both are always right, or always wrong, so κ is undefined.", stacklevel=2)
        return math.nan
    return float(((a == b).mean() - expected) / (1 - expected))
