"""Which architecture should I train, and why does that one fail? The protocols are ours."""

from replications.compare_architectures.base import study
from replications.compare_architectures.choosing import decision, fit
from replications.compare_architectures.seeing import geometry_, partition_
from replications.compare_architectures.learning import guidance_, features_, gradients_
from replications.compare_architectures.handover import transfer

__all__ = [
    "decision",
    "features_",
    "fit",
    "geometry_",
    "gradients_",
    "guidance_",
    "partition_",
    "study",
    "transfer",
]
