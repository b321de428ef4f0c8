"""Which architecture should I train, and why does that one fail? The protocols are ours."""

from replications.compare_architectures.base import study
from replications.compare_architectures.choosing import decision, fit, what_to_train
from replications.compare_architectures.seeing import geometry_, partition_
from replications.compare_architectures.learning import guidance_, features_, gradients_
from replications.compare_architectures.handover import transfer
from replications.compare_architectures.diagnosis import side_by_side, each_repeat

__all__ = [
    "decision",
    "each_repeat",
    "features_",
    "fit",
    "geometry_",
    "gradients_",
    "guidance_",
    "partition_",
    "side_by_side",
    "study",
    "transfer",
    "what_to_train",
]
