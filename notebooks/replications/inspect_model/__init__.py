"""What has my trained model learned, and where will it break? The readings are ours."""

from replications.inspect_model.base import study
from replications.inspect_model.readings import (
    findings,
    performance,
    health,
    directions,
    nonlinearity,
    layers,
    features,
    shift,
    estimate,
)

__all__ = [
    "directions",
    "estimate",
    "features",
    "findings",
    "health",
    "layers",
    "nonlinearity",
    "performance",
    "shift",
    "study",
]
