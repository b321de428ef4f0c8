"""Which features do models share; does agreement predict accuracy? After Jiang et al. (2024)."""

from analysis.features.combinatorial import feature_model
from analysis.features.interaction import interaction_tensor
from analysis.features.readout import read_out
from analysis.features.voting import agreement

__all__ = ["agreement", "feature_model", "interaction_tensor", "read_out"]
