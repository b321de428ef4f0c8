"""The instruments as predictions: which architecture to train, and the accuracy on new data."""

# ruff: noqa: F401
from analysis.forecast.accuracy import estimate_accuracy
from analysis.forecast.ranking import rank_architectures
