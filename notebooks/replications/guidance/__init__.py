"""Can one architecture lend its bias to another? After Subramaniam et al. (NeurIPS 2025)."""

from replications.guidance.base import study
from replications.guidance.deep_fcn import guides, auxiliary, controls
from replications.guidance.alternatives import alternatives
from replications.guidance.layers import alignment_order, rank, pairings
from replications.guidance.other_targets import wide_fcn, deep_convnet
from replications.guidance.synthetic import copy_paste, parity
from replications.guidance.texts import language, large_language
from replications.guidance.penalties import (
    distillation,
    rsa,
    ridge,
    disconnect,
    weight_sweep,
    regulariser,
)
from replications.guidance.pairing import subsets, collisions
from replications.guidance.other_guides import partly_trained, vit_guide
from replications.guidance.scarce_data import overfitting, noise
from replications.guidance.inside_guides import probes, guide_similarity
from replications.guidance.inheritance import error_consistency, shift_invariance
from replications.guidance.requirements import check_parameters

__all__ = [
    "alignment_order",
    "alternatives",
    "auxiliary",
    "check_parameters",
    "collisions",
    "controls",
    "copy_paste",
    "deep_convnet",
    "disconnect",
    "distillation",
    "error_consistency",
    "guide_similarity",
    "guides",
    "language",
    "large_language",
    "noise",
    "overfitting",
    "pairings",
    "parity",
    "partly_trained",
    "probes",
    "rank",
    "regulariser",
    "ridge",
    "rsa",
    "shift_invariance",
    "study",
    "subsets",
    "vit_guide",
    "weight_sweep",
    "wide_fcn",
]
