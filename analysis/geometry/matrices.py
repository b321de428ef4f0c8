"""Summaries of D × D matrices."""

import math
from typing import Any

from analysis.probing import as_tensor
from analysis.runtime import to_float64


def correlation(a: Any, b: Any) -> float:
    """Corr(A, B) = ⟨A, B⟩ / (‖A‖ ‖B‖), uncentred. NaN if either matrix is zero."""
    a, b = to_float64(as_tensor(a, "a")), to_float64(as_tensor(b, "b"))
    if a.shape != b.shape:
        raise ValueError(f"The matrices must have one shape, not {[*a.shape]} and {[*b.shape]}.")
    return float(a.flatten() @ b.to(a.device).flatten() / (a.norm() * b.norm()))


def participation_ratio(g: Any) -> float:
    """(tr G)² / ‖G‖²: the number of directions over which G is, in effect, spread."""
    g = to_float64(as_tensor(g, "g"))
    return float((g.trace() / g.norm()) ** 2) if g.any() else math.nan
