"""A small zoo of models that adapt to their data, and the way in for your own."""

# ruff: noqa: F401
from analysis.models.building import build, check
from analysis.models.factories import is_own
from analysis.models.families import family
from analysis.models.modules import ACTIVATIONS, LSTM, POOLS, Recurrent, ResidualBlock, Transformer
from analysis.models.normalisation import stated_normalisation
from analysis.models.weights import load_weights, reinitialise, untrained
from analysis.models.zoo import READERS, ZOO
