"""Can one architecture lend its bias to another? After Subramaniam et al. (NeurIPS 2025)."""

from analysis.guidance.baselines import AuxiliaryLosses, Distillation
from analysis.guidance.guide import NOISES, Guidance, align_on_noise
from analysis.guidance.representations import (
    compare_layers,
    dimension_penalty,
    effective_rank,
    intrinsic_dimension,
    layer_dimensions,
    linear_probes,
)
from analysis.guidance.similarity import METRICS, cka, error_consistency, ridge_similarity, rsa
from analysis.guidance.taps import COLLISIONS, layer_pairs, spread_pairs, tapped_layers

__all__ = [
    "COLLISIONS",
    "METRICS",
    "NOISES",
    "AuxiliaryLosses",
    "Distillation",
    "Guidance",
    "align_on_noise",
    "cka",
    "compare_layers",
    "dimension_penalty",
    "effective_rank",
    "error_consistency",
    "intrinsic_dimension",
    "layer_dimensions",
    "layer_pairs",
    "linear_probes",
    "ridge_similarity",
    "rsa",
    "spread_pairs",
    "tapped_layers",
]
