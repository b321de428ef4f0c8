"""Which features do models share; does agreement predict accuracy? After Jiang et al. (2024)."""

# ruff: noqa: F401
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
