"""A small zoo of models that adapt to the data they are given, and three models of sequences."""

from analysis.models.blocks import ACTIVATIONS, POOLS, ResidualBlock
from analysis.models.sequences import LSTM, Recurrent, Transformer
from analysis.models.zoo import ZOO, build, check

__all__ = [
    "ACTIVATIONS",
    "LSTM",
    "POOLS",
    "ZOO",
    "Recurrent",
    "ResidualBlock",
    "Transformer",
    "build",
    "check",
]
