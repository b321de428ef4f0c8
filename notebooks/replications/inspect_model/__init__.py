"""What has my trained model learned, and where will it break? The readings are ours."""

from replications.inspect_model.base import study
from replications.inspect_model.readings import (
    findings,
    performance,
    shortcuts,
    duplicates,
    labels_,
    groups,
    examples,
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
    "duplicates",
    "estimate",
    "examples",
    "features",
    "findings",
    "groups",
    "health",
    "labels_",
    "layers",
    "nonlinearity",
    "performance",
    "shift",
    "shortcuts",
    "study",
]
