"""Does the training gradient serve unseen combinations? The formulas are our reconstruction."""

from analysis.gradients.bias import gradient_bias
from analysis.gradients.tasks import COLOURS, Decomposed, TwoFactorImages, diagonal_split
from analysis.gradients.theory import from_products

__all__ = [
    "COLOURS",
    "Decomposed",
    "TwoFactorImages",
    "diagonal_split",
    "from_products",
    "gradient_bias",
]
