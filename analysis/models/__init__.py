"""A small zoo of models that adapt to their data, and the way in for your own."""

from analysis.models.building import build, check
from analysis.models.factories import is_own
from analysis.models.modules import ACTIVATIONS, LSTM, POOLS, Recurrent, ResidualBlock, Transformer
from analysis.models.normalisation import stated_normalisation
from analysis.models.weights import load_weights, reinitialise, untrained
from analysis.models.zoo import READERS, ZOO, family

__all__ = [
    "ACTIVATIONS",
    "LSTM",
    "POOLS",
    "READERS",
    "ZOO",
    "Recurrent",
    "ResidualBlock",
    "Transformer",
    "build",
    "check",
    "family",
    "is_own",
    "load_weights",
    "reinitialise",
    "stated_normalisation",
    "untrained",
]
