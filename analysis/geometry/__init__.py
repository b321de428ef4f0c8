"""Which input directions can an architecture learn from? After Movahedi et al. (ICLR 2025)."""

from analysis.geometry.average import average_geometry
from analysis.geometry.evolution import geometry_evolution
from analysis.geometry.features import (
    data_matrix,
    gsg_features,
    remove_directions,
    sample_scores,
    unseen_directions,
    variance_shares,
)
from analysis.geometry.matrices import (
    correlation,
    flip,
    participation_ratio,
    require_dense_fits,
    spectrum,
)
from analysis.geometry.silence import NoSignalError
from analysis.geometry.stacks import BATCH_NORM_MODES
from analysis.geometry.tasks import (
    LABEL_RULES,
    cosine_basis,
    donut,
    gaussian_inputs,
    labelled_along,
    with_coordinates,
)
from analysis.geometry.top import top_directions
from analysis.geometry.trained import (
    accumulated_delta,
    geometry_at,
    gradient_correlation,
    gradient_participation,
    input_gradients,
    velocity,
)
from analysis.geometry.visibility import class_visibility

__all__ = [
    "BATCH_NORM_MODES",
    "LABEL_RULES",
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
