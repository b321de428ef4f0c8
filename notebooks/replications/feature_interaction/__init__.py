"""Which features do models share; does agreement predict accuracy? After Jiang et al. (2024)."""

from replications.feature_interaction.base import study
from replications.feature_interaction.voting import agreement, shift
from replications.feature_interaction.frequencies import interaction, checkpoints
from replications.feature_interaction.difficulty import examples, confidence
from replications.feature_interaction.theory import closed_form
from replications.feature_interaction.mistakes import shared_errors, mixed
from replications.feature_interaction.sensitivity import thresholds, one_feature, other_thresholds
from replications.feature_interaction.changed_data import (
    merging,
    repartition,
    rare_codes,
    label_noise,
)
from replications.feature_interaction.unlabelled import estimation
from replications.feature_interaction.wider_theory import extensions, zipf, simulation, assumptions

__all__ = [
    "agreement",
    "assumptions",
    "checkpoints",
    "closed_form",
    "confidence",
    "estimation",
    "examples",
    "extensions",
    "interaction",
    "label_noise",
    "merging",
    "mixed",
    "one_feature",
    "other_thresholds",
    "rare_codes",
    "repartition",
    "shared_errors",
    "shift",
    "simulation",
    "study",
    "thresholds",
    "zipf",
]
