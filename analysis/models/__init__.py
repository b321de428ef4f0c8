"""A small zoo. Each model is a trunk, then dense layers, and adapts to the data it is given."""

from analysis.models.blocks import ACTIVATIONS, POOLS, ResidualBlock
from analysis.models.zoo import ZOO, build, check

__all__ = ["ACTIVATIONS", "POOLS", "ZOO", "ResidualBlock", "build", "check"]
