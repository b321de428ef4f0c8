"""Can one architecture lend its bias to another? After Subramaniam et al. (NeurIPS 2025)."""

from analysis.guidance.comparison import compare_layers
from analysis.guidance.consistency import error_consistency
from analysis.guidance.guide import METRICS, Guidance
from analysis.guidance.similarity import cka, ridge_similarity, rsa
from analysis.guidance.taps import spread_pairs

__all__ = [
    "METRICS",
    "Guidance",
    "cka",
    "compare_layers",
    "error_consistency",
    "ridge_similarity",
    "rsa",
    "spread_pairs",
]
