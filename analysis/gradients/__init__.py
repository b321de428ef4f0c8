"""Does the training gradient serve unseen combinations? The formulas are our reconstruction."""

from analysis.gradients.backward import adam_diagonal
from analysis.gradients.bias import from_products, from_vectors, gradient_bias, step_bias
from analysis.gradients.distributions import (
    COLOURS,
    SPLITS,
    Decomposed,
    ShiftedData,
    TwoFactorImages,
    TwoFactorText,
    TwoLabelData,
    diagonal_split,
    seen_pairs,
)

__all__ = [
    "COLOURS",
    "SPLITS",
    "Decomposed",
    "ShiftedData",
    "TwoFactorImages",
    "TwoFactorText",
    "TwoLabelData",
    "adam_diagonal",
    "diagonal_split",
    "from_products",
    "from_vectors",
    "gradient_bias",
    "seen_pairs",
    "step_bias",
]
