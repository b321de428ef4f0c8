"""Which features do models share; does agreement predict accuracy? After Jiang et al. (2024)."""

from analysis.features.combinatorial import (
    feature_model,
    simulate_feature_model,
    simulate_spectrum_model,
    spectrum_model,
    zipf_model,
    zipf_spectrum,
)
from analysis.features.components import principal_components, read_out, soft_overlap
from analysis.features.ensembles import SUBSETS, agreement, train_ensemble
from analysis.features.interaction import (
    expand,
    interaction_tensor,
    tensor_of_components,
    tensor_of_models,
    top_examples,
)

__all__ = [
    "SUBSETS",
    "agreement",
    "expand",
    "feature_model",
    "interaction_tensor",
    "principal_components",
    "read_out",
    "simulate_feature_model",
    "simulate_spectrum_model",
    "soft_overlap",
    "spectrum_model",
    "tensor_of_components",
    "tensor_of_models",
    "top_examples",
    "train_ensemble",
    "zipf_model",
    "zipf_spectrum",
]
