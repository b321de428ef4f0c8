"""Does the training gradient serve unseen combinations? The formulas are our reconstruction."""

from analysis.gradients.bias import gradient_bias
from analysis.gradients.labelled import TwoLabelData
from analysis.gradients.shifted import ShiftedData
from analysis.gradients.splits import SPLITS, diagonal_split, seen_pairs
from analysis.gradients.steps import adam_diagonal, step_bias
from analysis.gradients.tasks import COLOURS, Decomposed, TwoFactorImages, TwoFactorText
from analysis.gradients.theory import from_products, from_vectors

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
