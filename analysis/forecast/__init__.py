"""The instruments as predictions: which architecture to train, and the accuracy on new data."""

from analysis.forecast.accuracy import estimate_accuracy
from analysis.forecast.ranking import rank_architectures

__all__ = ["estimate_accuracy", "rank_architectures"]
