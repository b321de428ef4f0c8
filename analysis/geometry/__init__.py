"""Which input directions can an architecture learn from? After Movahedi et al. (ICLR 2025)."""

from analysis.geometry.average import average_geometry, class_visibility, top_directions
from analysis.geometry.evolution import (
    accumulated_delta,
    geometry_at,
    geometry_evolution,
    gradient_correlation,
    gradient_participation,
    input_gradients,
    velocity,
)
from analysis.geometry.matrices import (
    correlation,
    data_matrix,
    flip,
    gsg_features,
    participation_ratio,
    remove_directions,
    require_dense_fits,
    sample_scores,
    spectrum,
    unseen_directions,
    variance_shares,
)
from analysis.geometry.population import BATCH_NORM_MODES
from analysis.geometry.probes import NoSignalError
from analysis.geometry.synthetic import (
    cosine_basis,
    donut,
    gaussian_inputs,
    labelled_along,
    with_coordinates,
)

__all__ = [
    "BATCH_NORM_MODES",
    "NoSignalError",
    "accumulated_delta",
    "average_geometry",
    "class_visibility",
    "correlation",
    "cosine_basis",
    "data_matrix",
    "donut",
    "flip",
    "gaussian_inputs",
    "geometry_at",
    "geometry_evolution",
    "gradient_correlation",
    "gradient_participation",
    "gsg_features",
    "input_gradients",
    "labelled_along",
    "participation_ratio",
    "remove_directions",
    "require_dense_fits",
    "sample_scores",
    "spectrum",
    "top_directions",
    "unseen_directions",
    "variance_shares",
    "velocity",
    "with_coordinates",
]
